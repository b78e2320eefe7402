"""The search for the most similar stored task (PAML's Eq. 2 and 3)."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from uapml_ext.reference.arguments import MERGES, PADDING, Checker, without_autocast
from uapml_ext.reference.inner_loop import merged

# Where NaN ranks: below every cosine.
_NAN_RANK = -2.0


class CosineCall(NamedTuple):
    """The checked arguments of `cosine_search`, with the task dimension."""

    outputs: Tensor
    candidates: Tensor
    k: int


class TaskCall(NamedTuple):
    """The checked arguments of `task_search`, with the task dimension."""

    support: Tensor
    prompt: Tensor
    memory: Tensor
    prompt_weight: Tensor
    head_weight: Tensor
    head_bias: Tensor
    labels: Tensor | None
    merge: str
    k: int


def cosine_search(outputs: Tensor, candidates: Tensor, k: int = 1) -> tuple[Tensor, Tensor]:
    """The twin of `uapml_ext.cosine_search`."""
    return collect(search_cosines(*check_cosine(outputs, candidates, k)), outputs.dim() == 1)


def task_search(
    support: Tensor,
    prompt: Tensor,
    memory: Tensor,
    *,
    prompt_weight: Tensor,
    head_weight: Tensor,
    head_bias: Tensor,
    merge: str = "shift",
    labels: Tensor | None = None,
    k: int = 1,
) -> tuple[Tensor, Tensor]:
    """The twin of `uapml_ext.task_search`. It holds [B, T, N, H] numbers at once."""
    call = check_task(
        support, prompt, memory, prompt_weight, head_weight, head_bias, labels, merge, k
    )
    return collect(search_tasks(*call), support.dim() == 2)


def search_cosines(outputs: Tensor, candidates: Tensor, k: int) -> tuple[Tensor, Tensor]:
    outputs, candidates = outputs.detach()[:, None], candidates.detach()
    dots = (outputs * candidates).sum(2)
    norms = outputs.square().sum(2).sqrt() * candidates.square().sum(-1).sqrt()
    # A norm that overflows gives NaN, and not a wrong zero.
    cosines = (
        torch.where(norms == 0, 0, dots / norms + (norms - norms))
        .clamp(-1, 1)
        .nan_to_num(_NAN_RANK)
    )
    best, index = (x[:, :k] for x in cosines.sort(descending=True, stable=True))
    missing = (0, k - best.shape[1])
    best = best.masked_fill(best == _NAN_RANK, math.nan)
    return pad(best, missing, value=-math.inf), pad(index, missing, value=-1)


def search_tasks(*arguments: object) -> tuple[Tensor, Tensor]:
    call = TaskCall._make(arguments)

    def probabilities(prompts: Tensor) -> Tensor:
        """The support set's, [B, T, N * C], under prompts [B or 1, T, P]."""
        z = merged(call.support[:, None], prompts, call.prompt_weight, call.merge)
        logits = z @ call.head_weight.unsqueeze(-3).mT + call.head_bias[..., None, None, :]
        if call.labels is None:
            return logits.softmax(3).flatten(2)
        return logits.softmax(3).masked_fill(call.labels[:, None, :, None] == PADDING, 0).flatten(2)

    with torch.no_grad(), without_autocast(call.support.device):
        own, stored = probabilities(call.prompt[:, None]), probabilities(call.memory[None])
    return search_cosines(own[:, 0], stored, call.k)


def check_cosine(outputs: Tensor, candidates: Tensor, k: int) -> CosineCall:
    check = Checker("cosine_search", "outputs", outputs)
    shape = tuple(check.rank("outputs", outputs, (1, 2), "[B, M] or [M]"))
    stored = (check.rank("candidates", candidates, (2, 3), "[T, M] or [B, T, M]")[-2], shape[-1])
    outputs = check.floats("outputs", outputs, shape)
    return CosineCall(
        outputs if len(shape) == 2 else outputs[None],
        check.floats("candidates", candidates, stored, shape[:-1] + stored),
        check.count("k", k, 1),
    )


def check_task(
    support: Tensor,
    prompt: Tensor,
    memory: Tensor,
    prompt_weight: Tensor,
    head_weight: Tensor,
    head_bias: Tensor,
    labels: Tensor | None,
    merge: str,
    k: int,
) -> TaskCall:
    check = Checker("task_search", "support", support)
    shape = tuple(check.rank("support", support, (2, 3), "[B, N, H] or [N, H]"))
    tasks, features = shape[:-2], shape[-1]
    size = check.rank("prompt_weight", prompt_weight, (2,), "[H, P]")[1]
    stored = check.rank("memory", memory, (2,), "[T, P]")[0]
    support = check.floats("support", support, shape)
    prompt = check.floats("prompt", prompt, (*tasks, size))
    labels = None if labels is None else check.labels(labels, shape[:-1])
    if not tasks:
        support, prompt = support[None], prompt[None]
        labels = None if labels is None else labels[None]
    return TaskCall(
        support,
        prompt,
        check.floats("memory", memory, (stored, size)),
        check.floats("prompt_weight", prompt_weight, (features, size)),
        *check.head(head_weight, head_bias, tasks, features),
        labels,
        check.choice("merge", merge, MERGES),
        check.count("k", k, 1),
    )


def collect(found: Sequence[Tensor], single: bool) -> tuple[Tensor, Tensor]:
    similarity, index = found
    return (similarity[0], index[0]) if single else (similarity, index)
