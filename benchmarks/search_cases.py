"""task_search and cosine_search, for the best match. The stored tasks stay; the new ones change."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor
from torch.nn.functional import normalize

from harness import OURS, Case, Contender, Contest
from inner_rivals import Inputs
from uapml_ext.ops import cosine_search, task_search

# A rival works in chunks whose largest tensor has about this many numbers. On a CPU that keeps them
# in cache, and is several times faster than no chunks.
CHUNK = {"cpu": 2**20, "cuda": 2**28}


def _best(scores: Callable[[Tensor], Tensor], stored: Tensor, width: int) -> Tensor:
    """The largest of `scores` over `stored`, each row of which needs `width` numbers."""
    rows = max(CHUNK[stored.device.type] // width, 16)
    if rows >= len(stored):
        return scores(stored).max(1, keepdim=True).values
    # Equal chunks, so that a compiled `scores` sees one shape; the last overlaps the one before.
    starts = [*range(0, len(stored) - rows, rows), len(stored) - rows]
    found = [scores(stored[start : start + rows]).max(1).values for start in starts]
    return torch.stack(found, 1).max(1, keepdim=True).values


def _shift_probabilities(a: Tensor, w: Tensor, b: Tensor, ws: Tensor, prompts: Tensor) -> Tensor:
    """[B, N * C, T]. With T last, the softmax runs across whole vectors."""
    z = (a[..., None] + (ws @ prompts.mT).unsqueeze(-3)).relu_()
    return (w[:, None] @ z).add_(b[:, None, :, None]).softmax(2).flatten(1, 2)


def _summed_probabilities(a: Tensor, w: Tensor, b: Tensor, ws: Tensor, prompts: Tensor) -> Tensor:
    """The same as a sum for each class. The compiler fuses them, and so never stores z."""
    z = (a[..., None] + (ws @ prompts.mT).unsqueeze(-3)).relu()
    logits = torch.stack([(z * row[:, None, :, None]).sum(2) for row in w.unbind(1)], 2)
    return (logits + b[:, None, :, None]).softmax(2).flatten(1, 2)


def _gate_probabilities(factors: Tensor, offsets: Tensor, prompts: Tensor) -> Tensor:
    logits = (factors @ prompts.mT).unflatten(1, offsets.shape[1:3])
    return logits.add_(offsets).softmax(2).flatten(1, 2)


def _cosines(probabilities: Callable[..., Tensor], own: Tensor, *arguments: Tensor) -> Tensor:
    p = probabilities(*arguments)
    return (own * p).sum(1) * (p * p).sum(1).rsqrt()


def _task_contest(merge: str, sizes: tuple[int, ...], device: torch.device) -> Contest:
    tasks, ways, examples, features, size, stored = sizes
    normal = partial(torch.randn, device=device)
    memory, prompt_weight = normal(stored, size), normal(features, size) / size**0.5

    def inputs() -> Inputs:
        return {
            "support": normal(tasks, examples, features),
            "prompt": normal(tasks, size),
            "head_weight": normal(tasks, ways, features) / features**0.5,
            "head_bias": normal(tasks, ways),
        }

    def ours(x: Inputs) -> Sequence[Tensor]:
        support, prompt, weight, bias = x.values()
        return task_search(
            support, prompt, memory, prompt_weight=prompt_weight, head_weight=weight,
            head_bias=bias, merge=merge,
        )[:1]  # fmt: skip

    def theirs(
        probabilities: Callable[..., Tensor], cosines: Callable[..., Tensor], width: int, x: Inputs
    ) -> Sequence[Tensor]:
        a, prompt, w, b = x.values()
        fixed: tuple[Tensor, ...] = (a, w, b, prompt_weight)
        if merge == "gate":
            scaled = a[:, :, None] * w[:, None]
            fixed = (scaled.flatten(1, 2) @ prompt_weight, (scaled.sum(3) + b[:, None])[..., None])
        own = normalize(probabilities(*fixed, prompt[:, None]))
        return [_best(partial(cosines, probabilities, own, *fixed), memory, width)]

    plain: Callable[..., Tensor]
    name, plain, width = ("chunked", _shift_probabilities, tasks * examples * features)
    if merge == "gate":
        name, plain, width = ("folded", _gate_probabilities, tasks * examples * ways)
    compiled = partial(torch.compile, dynamic=False)
    contenders: dict[str, Contender] = {OURS: ours, name: partial(theirs, plain, _cosines, width)}
    if device.type == "cpu":
        contenders[f"{name}, compiled"] = partial(theirs, plain, compiled(_cosines), width)
    else:  # Launches count on a GPU, so the compiler gets the whole search, in one piece.
        contenders["whole, compiled"] = partial(compiled(theirs), plain, _cosines, 1)
        if merge == "shift":
            summed = partial(compiled(theirs), _summed_probabilities, _cosines, 1)
            contenders["summed, compiled"] = summed
    per_prompt = tasks * examples * (ways - 1) * (size if merge == "gate" else features)
    flops = 2.0 * stored * (per_prompt + features * size * (merge == "shift"))
    return Contest(inputs, contenders, flops, tolerance=1e-5)


def _plain_cosines(outputs: Tensor, candidates: Tensor) -> Tensor:
    return (outputs @ candidates.T).div_(torch.linalg.vector_norm(candidates, dim=1))


def _summed_cosines(outputs: Tensor, candidates: Tensor) -> Tensor:
    """A sum for each task. The compiler fuses them, and so reads the candidates once."""
    scale = candidates.square().sum(1).rsqrt()
    return torch.stack([(candidates * row).sum(1) * scale for row in outputs])


def _cosine_contest(tasks: int, stored: int, size: int, device: torch.device) -> Contest:
    candidates = torch.randn(stored, size, device=device)

    def whole(cosines: Callable[..., Tensor], x: Tensor) -> Sequence[Tensor]:
        return cosines(normalize(x), candidates).max(1, keepdim=True)[:1]

    contenders: dict[str, Contender] = {
        OURS: lambda x: cosine_search(x, candidates)[:1],
        "whole": partial(whole, _plain_cosines),
        "whole, compiled": partial(whole, torch.compile(_plain_cosines, dynamic=False)),
        "chunked": lambda x: [_best(partial(_plain_cosines, normalize(x)), candidates, size)],
    }
    if device.type == "cuda":
        compiled = partial(torch.compile, dynamic=False)
        contenders["whole, compiled"] = partial(compiled(whole), _plain_cosines)
        if tasks <= 16:
            contenders["summed, compiled"] = partial(compiled(whole), _summed_cosines)
    # These two are spared the candidates' norms, which are divided out once, beforehand.
    units = normalize(candidates)
    contenders["prenormalised"] = lambda x: (normalize(x) @ units.T).max(1, keepdim=True)[:1]
    if device.type == "cpu" and find_spec("faiss"):
        import faiss

        index = faiss.IndexFlatIP(size)
        index.add(units.numpy())
        contenders["faiss"] = lambda x: [torch.from_numpy(index.search(normalize(x).numpy(), 1)[0])]
    inputs = partial(torch.randn, tasks, size, device=device)
    return Contest(inputs, contenders, 2.0 * (tasks + 1) * stored * size, tolerance=1e-5)


_TASK_SIZES = [
    (4, 5, 25, 128, 64, 10_000),
    (4, 5, 25, 128, 64, 100),
    (4, 5, 25, 128, 64, 100_000),
    (3, 7, 14, 77, 37, 100_000),
    (1, 5, 5, 64, 64, 1_000_000),
]
_COSINE_SIZES = [
    (4, 100_000, 125),
    (4, 100, 125),
    (1, 10_000, 25),
    (32, 10_000, 125),
    (9, 100_000, 77),
    (1, 1_000_000, 125),
    (4, 1_000_000, 125),
    (4, 1_000_000, 128),
    (4, 1_000_000, 25),
    (32, 1_000_000, 25),
    (16, 10_000, 1000),
]

CASES = [
    *(
        Case(
            "task_search",
            "B{} C{} N{} H{} P{} T{:,} {}".format(*sizes, merge),
            partial(_task_contest, merge, sizes),
            quick=sizes is _TASK_SIZES[0],
        )
        for merge in ("shift", "gate")
        for sizes in _TASK_SIZES
    ),
    *(
        Case(
            "cosine_search",
            "B{} T{:,} M{}".format(*sizes),
            partial(_cosine_contest, *sizes),
            quick=sizes is _COSINE_SIZES[0],
        )
        for sizes in _COSINE_SIZES
    ),
]
