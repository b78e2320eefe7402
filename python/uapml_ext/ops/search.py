"""PAML's search for the most similar stored task (Eq. 2 and 3), fused."""

from collections.abc import Callable
from operator import is_
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from uapml_ext.ops.fused import FusedOp
from uapml_ext.ops.native import describe
from uapml_ext.reference import search

# The type of the checked call, for arguments like some that the checks have passed unchanged.
_passed: dict[bytes, Any] = {}
_MOST_PASSED = 256  # a memory that grows never repeats


def cosine_search(outputs: Tensor, candidates: Tensor, k: int = 1) -> tuple[Tensor, Tensor]:
    """The k largest `<output, candidate> / (|output| |candidate|)` and their indices, each [B, k].

    The best comes first, and ties go to the lower index. A zero vector scores 0. NaN ranks below
    every number. Places beyond the T candidates hold -inf and -1. There is no gradient.

    Args:
        outputs: [B, M], or [M] for a single task.
        candidates: [T, M], or [B, T, M] if each task has its own.
    """
    call = _checked(search.check_cosine, outputs, candidates, k)
    return search.collect(_COSINE(call), outputs.dim() == 1)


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
    """`cosine_search` among the support set's probabilities under each stored prompt.

    They are `softmax(merge(support, prompt_weight @ s) @ head_weight.T + head_bias)`, flattened,
    and are compared with those under the task's own prompt. Working memory does not grow with T.

    Args:
        support: [B, N, H], or [N, H] for a single task.
        prompt: [B, P], each task's own.
        memory: [T, P], the stored prompts.
        prompt_weight: [H, P].
        head_weight: [C, H] or [B, C, H].
        head_bias: [C] or [B, C].
        labels: [B, N], read only to leave out the padding, which is -100.
    """
    tensors = support, prompt, memory, prompt_weight, head_weight, head_bias, labels
    call = _checked(search.check_task, *tensors, merge, k)
    return search.collect(_TASK(call), support.dim() == 2)


def _checked(check: Callable[..., Any], *arguments: Any) -> Any:
    """The same as `check(*arguments)`, which takes a quarter of a small search."""
    key = None if is_compiling() else describe(arguments)
    if key is None:
        return check(*arguments)
    if call_type := _passed.get(key):
        return call_type._make(arguments)
    call = check(*arguments)
    if all(map(is_, call, arguments)):
        if len(_passed) >= _MOST_PASSED:
            _passed.clear()
        _passed[key] = type(call)
    return call


def _allocate(call: search.CosineCall | search.TaskCall, record: bool) -> tuple[Tensor, ...]:
    tasks, empty = call[0].shape[0], call[0].new_empty
    return empty(tasks, call.k), empty(tasks, call.k, dtype=torch.int64)


_COSINE = FusedOp(
    "cosine_search", search.CosineCall, _allocate, search.search_cosines, differentiable=False
)
_TASK = FusedOp(
    "task_search", search.TaskCall, _allocate, search.search_tasks, differentiable=False
)
