"""UAPML's inner loop as one kernel, and its exact meta-gradient as another."""

import torch
from torch import Tensor

from uapml_ext.ops.fused import FusedOp
from uapml_ext.ops.known_calls import remembering
from uapml_ext.reference.arguments import DEFAULT_PRIOR, Prior
from uapml_ext.reference.inner_call import Adapted, InnerCall, check_call, collect
from uapml_ext.reference.inner_loop import adapt


def inner_step(
    support: Tensor,
    labels: Tensor,
    query: Tensor | None = None,
    *,
    head_weight: Tensor | None = None,
    head_bias: Tensor | None = None,
    ways: int | None = None,
    mean_scale: float | Tensor | None = None,
    mu: Tensor | None = None,
    rho: Tensor | None = None,
    prompt_weight: Tensor | None = None,
    prompt: Tensor | None = None,
    steps: int = 4,
    lr: float | Tensor = 0.01,
    prompt_lr: float | Tensor | None = None,
    merge: str = "shift",
    modulation: str = "none",
    gamma: float | None = None,
    noise: Tensor | None = None,
    generator: torch.Generator | None = None,
    prior: Prior = DEFAULT_PRIOR,
    first_order: bool = False,
) -> Adapted:
    """s -= rate * dL/ds and (W, b) -= lr * dL/d(W, b), `steps` times, then score the queries.

    L is the mean cross-entropy of `merge(support, prompt_weight @ s) @ W.T + b`, and s starts at
    `mu + softplus(rho) * noise`. Every floating input gets its exact gradient through all steps.
    The task dimension B may be left out. With no prompt arguments there is no merge, which is ANIL.

    Args:
        support: [B, N, H] features as they enter the merge.
        labels: [B, N] int64. -100 marks padding, whose features are never read. A label out of
            range raises on the CPU, and makes its task's outputs NaN on a GPU.
        query: [B, Q, H].
        head_weight: [C, H] or [B, C, H].
        head_bias: [C] or [B, C].
        ways, mean_scale: in place of the two above, start a head of `ways` classes at `W = 2 k c`
            and `b = -k |c|^2`, where k is `mean_scale` and c a class's mean merged features.
        mu, rho: [P], the posterior of the meta-prompt.
        prompt_weight: [H, P].
        prompt: [B, P] or [P], to start from instead of a sample.
        lr: the head's rate; a number, or a tensor that may require grad.
        prompt_lr: the prompt's rate, likewise, or [P]. Required with a prompt.
        merge: "shift" is `relu(A + u)` and "gate" is `A * (1 + u)`, for `u = prompt_weight @ s`.
        modulation: "none", "soft" (the rate times sigma, Eq. 9) or "hard" (the rate where
            `|mu| / sigma < gamma`, else zero, Eq. 10).
        gamma: None adapts the `P // 2` dimensions of lowest `|mu| / sigma`.
        noise: [B, P]. None draws it from `generator`; zeros give the posterior mean.
        prior: the weight of the first of two zero-mean Gaussians, and their deviations.
        first_order: treat each step's gradient as a constant.
    """
    call = _checked(
        support, labels, query, head_weight, head_bias, ways, mean_scale, mu, rho, prompt_weight,
        prompt, steps, lr, prompt_lr, merge, modulation, gamma, noise, generator, prior,
        first_order,
    )  # fmt: skip
    return collect(call, _OP(call), support.dim() == 2)


def _allocate(call: InnerCall, record: bool) -> tuple[Tensor, ...]:
    tasks, examples, features = call.support.shape
    queries = 0 if call.query is None else call.query.shape[1]
    size = 0 if call.prompt_weight is None else call.prompt_weight.shape[1]
    tape = 0
    if record:  # the size of Tape, in csrc/core/inner_step.h
        head = call.ways * features
        state = size + features + head
        step = state + call.ways * (examples + 1)
        if call.prompt_weight is not None and call.merge == "shift":
            step += head
        tape = tasks * (state + call.steps * (state + step))
    empty = call.support.new_empty
    return (
        empty(tasks, queries, call.ways),
        empty(tasks, size),
        empty(tasks, call.ways, features),
        empty(tasks, call.ways),
        empty(tasks),
        empty(tape),
    )


_checked = remembering(check_call)
_OP = FusedOp("inner_step", InnerCall, _allocate, adapt, tapes=1)
