"""The inner loop as fast as we can write it without our kernels, and as it is usually written.

`uapml_ext.reference` would be a weaker rival, since it checks its arguments and handles padding.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear, softplus

Inputs = dict[str, Tensor]
State = tuple[Tensor, Tensor, Tensor]  # the prompt, and the head's weight and bias


def sample(mu: Tensor, rho: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    sigma = softplus(rho)
    s = torch.addcmul(mu, sigma, noise)
    square = s * s
    log_p = torch.logaddexp(square * -0.5 + math.log(0.5), square * (-1 / 18) + math.log(0.5 / 3))
    return s, (-0.5 * noise * noise - sigma.log() - log_p).sum(1)


class ClosedForm:
    """All tasks at once, with each gradient written out. `fold` moves the gate into the head."""

    def __init__(self, merge: str | None, lr: float, prompt_lr: float, fold: bool) -> None:
        self.merge, self.lr, self.prompt_lr, self.fold = merge, lr, prompt_lr, fold

    def start(self, x: Inputs, noise: Tensor, ways: int) -> tuple[State, Tensor, Tensor]:
        tasks = len(noise)
        targets = (x["labels"][:, None] == torch.arange(ways, device=noise.device)[:, None]).float()
        s, kl = sample(x["mu"], x["rho"], noise) if self.merge else (noise, noise.new_zeros(tasks))
        if "log_mean_scale" not in x:
            head = (
                x["head_weight"].expand(tasks, -1, -1),
                x["head_bias"].expand(tasks, -1)[..., None],
            )
            return (s, *head), targets, kl
        z, gain = self.merged(x, x["support"], s)
        means = (targets / targets.sum(2, keepdim=True)) @ z
        means = means if gain is None else means * gain
        scale = x["log_mean_scale"].exp()
        return (s, 2 * scale * means, -scale * means.square().sum(2, keepdim=True)), targets, kl

    def merged(self, x: Inputs, features: Tensor, s: Tensor) -> tuple[Tensor, Tensor | None]:
        if self.merge is None:
            return features, None
        u = linear(s, x["prompt_weight"])[:, None]
        if self.merge == "shift":
            return (features + u).relu_(), None
        return (features, 1 + u) if self.fold else (features * (1 + u), None)

    def step(self, x: Inputs, state: State, targets: Tensor) -> State:
        s, weight, bias = state
        z, gain = self.merged(x, x["support"], s)
        logits = torch.baddbmm(bias, weight if gain is None else weight * gain, z.mT)
        d = (logits.softmax(1) - targets) / targets.shape[2]
        bias = bias.sub(d.sum(2, keepdim=True), alpha=self.lr)
        if gain is not None:
            moment = d @ z
            gu, weight = (weight * moment).sum(1), weight.addcmul(moment, gain, value=-self.lr)
        else:
            old, weight = weight, weight.baddbmm(d, z, alpha=-self.lr)
            if self.merge is None:
                return s, weight, bias
            gu = ((z > 0 if self.merge == "shift" else x["support"]) * (d.mT @ old)).sum(1)
        return s.addmm(gu, x["prompt_weight"], alpha=-self.prompt_lr), weight, bias

    def logits(self, x: Inputs, state: State) -> Tensor:
        s, weight, bias = state
        z, gain = self.merged(x, x["query"], s)
        return torch.baddbmm(bias.mT, z, (weight if gain is None else weight * gain).mT)

    def run(
        self, x: Inputs, noise: Tensor, ways: int, steps: int, step: Callable[..., State]
    ) -> tuple[Tensor, Tensor]:
        state, targets, kl = self.start(x, noise, ways)
        for _ in range(steps):
            state = step(x, state, targets)
        return self.logits(x, state), kl


class _Learner(nn.Module):
    """What adapts, in the form that higher and TorchOpt take."""

    def __init__(self, merge: str) -> None:
        super().__init__()
        self.merge = merge
        self.prompt, self.weight, self.bias = (nn.Parameter(torch.empty(0)) for _ in range(3))

    def forward(self, features: Tensor, prompt_weight: Tensor) -> Tensor:
        return _logits(self.merge, (self.prompt, self.weight, self.bias), features, prompt_weight)


def _logits(merge: str, state: State, features: Tensor, prompt_weight: Tensor) -> Tensor:
    u = prompt_weight @ state[0]
    return linear((features + u).relu() if merge == "shift" else features * (1 + u), *state[1:])


def with_higher(
    x: Inputs, noise: Tensor, merge: str, steps: int, lr: float, prompt_lr: float
) -> tuple[Tensor, Tensor]:
    import higher

    learner = _Learner(merge)
    groups: list[dict[str, Any]] = [
        {"params": [learner.prompt], "lr": prompt_lr},
        {"params": [learner.weight, learner.bias]},
    ]
    optimiser = torch.optim.SGD(groups, lr=lr)
    prompts, kl = sample(x["mu"], x["rho"], noise)
    logits = []
    for s, a, y, q in zip(prompts, x["support"], x["labels"], x["query"], strict=True):
        with higher.innerloop_ctx(learner, optimiser, copy_initial_weights=False) as (net, inner):
            net.update_params([s, x["head_weight"], x["head_bias"]])
            for _ in range(steps):
                inner.step(cross_entropy(net(a, x["prompt_weight"]), y))
            logits.append(net(q, x["prompt_weight"]))
    return torch.stack(logits), kl


def with_torchopt(
    x: Inputs, noise: Tensor, merge: str, steps: int, lr: float, prompt_lr: float
) -> tuple[Tensor, Tensor]:
    import torchopt

    # Its functional interface, which is lighter than MetaSGD on a module.
    optimisers = torchopt.sgd(prompt_lr), torchopt.sgd(lr)
    prompts, kl = sample(x["mu"], x["rho"], noise)
    logits = []
    for s, a, y, q in zip(prompts, x["support"], x["labels"], x["query"], strict=True):
        state = s, x["head_weight"], x["head_bias"]
        memory = optimisers[0].init(state[:1]), optimisers[1].init(state[1:])
        for _ in range(steps):
            loss = cross_entropy(_logits(merge, state, a, x["prompt_weight"]), y)
            grads = torch.autograd.grad(loss, state, create_graph=True)
            for_prompt, _ = optimisers[0].update(grads[:1], memory[0], inplace=False)
            for_head, _ = optimisers[1].update(grads[1:], memory[1], inplace=False)
            state = torchopt.apply_updates(state, (*for_prompt, *for_head), inplace=False)
        logits.append(_logits(merge, state, q, x["prompt_weight"]))
    return torch.stack(logits), kl
