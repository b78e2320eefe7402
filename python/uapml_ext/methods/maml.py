"""MAML, from Finn et al., "Model-Agnostic Meta-Learning for Fast Adaptation of Deep Networks".

Each task takes gradient steps on its own copy of the whole network, and the outer loop learns
where they start. Its variants override `rates`, `gradient` or `objective`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn

from uapml_ext.data import Batch
from uapml_ext.methods.base import Method, Outcome
from uapml_ext.methods.descent import (
    check_ways,
    query_loss,
    shares,
    support_gradient,
    without_padding,
)
from uapml_ext.methods.task_network import TaskNetwork
from uapml_ext.reference.arguments import PADDING, without_autocast
from uapml_ext.settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class MamlSettings(Settings):
    inner_steps: int = setting(5, "Gradient steps on each support set.", least=0, at_test=True)
    extra_test_steps: int = setting(0, "Further steps at test.", least=0, at_test=True)
    inner_lr: float = setting(0.05, "The inner rate.", least=0, at_test=True)
    first_order: bool = setting(False, "Treat each inner gradient as a constant.")
    batch_norm: Literal["support", "query"] = setting(
        "support",
        "Whose statistics normalise the queries; with query, each prediction depends on the rest.",
        at_test=True,
    )
    tasks_at_once: int | None = setting(
        None,
        "Tasks to adapt together, which bounds memory; unset goes by their size.",
        least=1,
        at_test=True,
    )


class Support(NamedTuple):
    examples: Tensor  # [B, N, ...]
    labels: Tensor  # [B, N]
    share: Tensor  # [B, N]: the weights of a mean that leaves padding out
    padded: bool


class Maml(Method):
    settings_type: ClassVar[type[Settings]] = MamlSettings
    recipes: ClassVar[Mapping[str, Mapping[str, Any]]] = {"default": {}}

    def __init__(
        self, backbone: nn.Module, features: int, ways: int, settings: MamlSettings
    ) -> None:
        super().__init__(backbone, features, ways, settings)
        self.settings, self.head = settings, nn.Linear(features, ways)
        self.network = TaskNetwork(backbone, self.head)
        self.batch_norm = "running" if self.network.frozen else settings.batch_norm

    def rates(self) -> Tensor:
        """The inner rate: one number, or one for each weight."""
        return self.head.weight.new_full((), self.settings.inner_lr)

    def gradient(self, theta: Tensor, support: Support) -> Tensor:
        exact = torch.is_grad_enabled() and not self.settings.first_order
        share = support.share if support.padded else None
        logits_at = partial(self.network.logits, x=support.examples, share=share, twice=exact)
        return support_gradient(logits_at, theta, support.labels, support.share, exact)

    def adapt(self, start: Tensor, rates: Tensor, support: Support, query: Tensor) -> Tensor:
        """The queries' logits, after steps of theta -= rates * gradient."""
        settings, theta = self.settings, start.expand(len(query), -1)
        for _ in range(settings.inner_steps + (0 if self.training else settings.extra_test_steps)):
            theta = torch.addcmul(theta, rates, self.gradient(theta, support), value=-1)
        if self.batch_norm != "support":
            return self.network.logits(theta, query, None)
        both = torch.cat([support.examples, query], 1)
        return self.network.logits(theta, both, support.share)[:, support.labels.shape[1] :]

    def objective(self, start: Tensor, rates: Tensor, batch: Batch) -> Outcome:
        """The queries' mean cross-entropy after adapting."""
        parts = self._parts(batch.support, batch.labels, batch.query, batch.examples is None)
        losses, logits = [], []
        for tasks, support, query in parts:
            scores = self.adapt(start, rates, support, query)
            loss = query_loss(scores, batch.query_labels[tasks]) * (len(query) / len(batch.query))
            if len(parts) == 1:
                return Outcome(loss, scores)
            losses.append(_settled(loss, start, rates))
            logits.append(scores.detach())
        return Outcome(torch.stack(losses).sum(), torch.cat(logits))

    def forward(self, batch: Batch) -> Outcome:
        batch = self.embed_batch(batch)
        # A step is far smaller than the weights that it changes, and half precision would lose it.
        with without_autocast(batch.labels.device):
            return self.objective(self.network.flatten(), self.rates(), batch)

    def embed(self, images: Tensor) -> Tensor:
        return self.backbone(images) if self.network.frozen else images

    def predict(self, support: Tensor, labels: Tensor, query: Tensor, ways: int) -> Tensor:
        check_ways(ways, self.head.out_features)
        parts = self._parts(support, labels, query, bool((labels == PADDING).any()))
        with without_autocast(labels.device):
            start, rates = self.network.flatten(), self.rates()
            return torch.cat([self.adapt(start, rates, *part[1:]) for part in parts])

    def _parts(
        self, support: Tensor, labels: Tensor, query: Tensor, padded: bool
    ) -> list[tuple[slice, Support, Tensor]]:
        dtype = self.head.weight.dtype
        support, query, share = support.to(dtype), query.to(dtype), shares(labels, dtype)
        support = without_padding(support, labels) if padded else support
        size = self.settings.tasks_at_once or self.network.tasks_at_once(support, query)
        slices = (slice(first, first + size) for first in range(0, len(labels), size))
        return [(s, Support(support[s], labels[s], share[s], padded), query[s]) for s in slices]


def _settled(loss: Tensor, *inputs: Tensor) -> Tensor:
    """The same value and gradient, which is taken now to free the graph behind it."""
    if not loss.requires_grad:
        return loss
    learned = [x for x in inputs if x.requires_grad]
    gradients = torch.autograd.grad(loss, learned, materialize_grads=True)
    zeros = [(g * (x - x.detach())).sum() for x, g in zip(learned, gradients, strict=True)]
    return sum(zeros, loss.detach())
