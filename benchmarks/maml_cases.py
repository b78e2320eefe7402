"""MAML on Conv4: a meta-gradient, and a prediction, against higher and plain PyTorch.

All contenders take five steps, and normalise the queries by their own statistics, as published
MAML code does. vmap cannot take channels last; the other rivals are timed in both layouts.
"""

from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import cross_entropy

from conv_cases import PlainConv4
from harness import OURS, Case, Contender, Contest
from uapml_ext.backbones import Conv4
from uapml_ext.data import Batch
from uapml_ext.methods.maml import Maml, MamlSettings

_WAYS = 5
# Small, so that rounding cannot grow through ReLUs and pooling into a different result.
_RATE = 0.001

Adapt = Callable[[nn.Module, MamlSettings, Tensor, Tensor, Tensor, bool], Tensor]


def _with_higher(
    network: nn.Module, settings: MamlSettings, x: Tensor, y: Tensor, query: Tensor, training: bool
) -> Tensor:
    import higher

    optimizer = torch.optim.SGD(network.parameters(), _RATE)
    with higher.innerloop_ctx(
        network, optimizer, copy_initial_weights=not training, track_higher_grads=training
    ) as (adapted, inner):
        for _ in range(settings.inner_steps):
            inner.step(cross_entropy(adapted(x), y))
        with torch.set_grad_enabled(training):
            return adapted(query)


def _with_autograd(
    network: nn.Module, settings: MamlSettings, x: Tensor, y: Tensor, query: Tensor, training: bool
) -> Tensor:
    weights: dict[str, Tensor] = dict(network.named_parameters())
    for _ in range(settings.inner_steps):
        loss = cross_entropy(functional_call(network, weights, x), y)
        exact = training and not settings.first_order
        gradients = torch.autograd.grad(loss, list(weights.values()), create_graph=exact)
        pairs = zip(weights.items(), gradients, strict=True)
        weights = {name: w.sub(g, alpha=_RATE) for (name, w), g in pairs}
    with torch.set_grad_enabled(training):
        return functional_call(network, weights, query)


def _results(logits: Tensor, loss: Tensor | None, network: nn.Module) -> Sequence[Tensor]:
    if loss is None:
        return [logits]
    gradients = torch.autograd.grad(loss, list(network.parameters()))
    return [logits, torch.cat([gradient.flatten() for gradient in gradients])]


def _ours(model: Maml, batch: Batch) -> Sequence[Tensor]:
    if model.training:
        loss, logits, _ = model(batch)
        return _results(logits, loss, model)
    with torch.no_grad():
        return [model.predict(batch.support, batch.labels, batch.query, _WAYS)]


def _task_by_task(adapt: Adapt, network: nn.Module, model: Maml, batch: Batch) -> Sequence[Tensor]:
    tasks = []
    for x, y, query, query_labels in zip(*batch, strict=True):
        logits = adapt(network, model.settings, x, y, query, model.training)
        loss = cross_entropy(logits, query_labels) if model.training else None
        tasks.append([one.detach() for one in _results(logits, loss, network)])
    logits, *gradients = map(torch.stack, zip(*tasks, strict=True))
    return [logits, *(gradient.mean(0) for gradient in gradients)]


def _vmapped(network: nn.Module, model: Maml, batch: Batch) -> Sequence[Tensor]:
    def loss(weights: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
        return cross_entropy(functional_call(network, weights, x), y)

    def task(x: Tensor, y: Tensor, query: Tensor) -> Tensor:
        weights: dict[str, Tensor] = dict(network.named_parameters())
        for _ in range(model.settings.inner_steps):
            with torch.set_grad_enabled(model.training and not model.settings.first_order):
                gradients = torch.func.grad(loss)(weights, x, y)
            weights = {name: w.sub(gradients[name], alpha=_RATE) for name, w in weights.items()}
        return functional_call(network, weights, query)

    with torch.set_grad_enabled(model.training):
        logits = torch.func.vmap(task)(batch.support, batch.labels, batch.query)
        error = cross_entropy(logits.mT, batch.query_labels) if model.training else None
    return _results(logits, error, network)


def _contest(
    shape: tuple[int, int, int, int], training: bool, given: dict[str, Any], device: torch.device
) -> Contest:
    tasks, shots, channels, size = shape
    settings = MamlSettings(
        inner_steps=5, inner_lr=_RATE, batch_norm="query", normalize=False, **given
    )
    model = Maml(Conv4(channels), 64 * (size // 16) ** 2, _WAYS, settings)
    model.to(device).train(training)

    def plain(usual: bool) -> nn.Module:
        backbone = PlainConv4(channels, usual)
        backbone.load_state_dict(model.backbone.state_dict())
        network = nn.Sequential(backbone, model.head).to(device)
        return torch.func.replace_all_batch_norm_modules_(network)

    contenders: dict[str, Contender] = {OURS: partial(_ours, model)}
    contenders["vmap"] = partial(_vmapped, plain(usual=True), model)
    rivals: dict[str, Adapt] = {"autograd": _with_autograd}
    # higher's first order does not reach the starting weights.
    if find_spec("higher") and not settings.first_order:
        rivals["higher"] = _with_higher
    for name, adapt in rivals.items():
        for usual, layout in ((True, ""), (False, ", channels-last")):
            contenders[name + layout] = partial(_task_by_task, adapt, plain(usual), model)

    def inputs() -> Batch:
        labels = [torch.arange(_WAYS, device=device).repeat(tasks, each) for each in (shots, 5)]
        images = torch.rand(tasks * _WAYS * (shots + 5), size, size, channels, device=device)
        return Batch.of(images.permute(0, 3, 1, 2), labels[0], labels[1], padded=False)

    # Rounding flips a few ReLUs and winners, which moves a gradient by 1%; first order, by 9%.
    return Contest(inputs, contenders, tolerance=0.05)


def _case(what: str, *shape: int, training: bool = True, quick: bool = False, **given: Any) -> Case:
    tasks, shots, channels, size = shape
    name = f"{what}, {tasks} tasks, {shots}-shot, {channels} x {size} x {size}"
    build = partial(_contest, (tasks, shots, channels, size), training, given)
    return Case("maml", name, build, quick, capturable=training)


CASES = [
    _case("second order", 4, 1, 1, 28, quick=True),
    _case("second order", 4, 5, 3, 32),
    _case("second order", 2, 1, 3, 84),
    _case("first order", 4, 5, 3, 32, first_order=True),
    _case("prediction", 8, 1, 3, 32, training=False),
]
