"""The pieces of a gradient step on a batch of support sets."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from uapml_ext.errors import UapmlError
from uapml_ext.reference.arguments import PADDING


def shares(labels: Tensor, dtype: torch.dtype) -> Tensor:
    """Each example's weight [B, N] in a mean over its support set. Padding has none."""
    real = (labels != PADDING).to(dtype)
    return real / real.sum(1, keepdim=True).clamp(min=1)


def without_padding(support: Tensor, labels: Tensor) -> Tensor:
    """Zeros in place of padding, since a weight of zero would not silence a NaN."""
    real = labels != PADDING
    return support.where(real.view(*real.shape, *[1] * (support.dim() - 2)), 0)


def support_gradient(
    logits_at: Callable[[Tensor], Tensor], point: Tensor, labels: Tensor, share: Tensor, exact: bool
) -> Tensor:
    """The gradient [B, ...] of each task's mean cross-entropy; a constant unless `exact`."""
    if not (exact and point.requires_grad):
        point = point.detach().requires_grad_()
    with torch.enable_grad():
        losses = cross_entropy(logits_at(point).flatten(0, 1), labels.flatten(), reduction="none")
        # Tasks share no part of `point`, so the gradient of their sum holds each one's own.
        return torch.autograd.grad(losses, point, share.flatten(), create_graph=exact)[0]


def query_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return cross_entropy(logits.flatten(0, 1), labels.flatten())


def check_ways(ways: int, learned: int) -> None:
    if ways != learned:
        raise UapmlError(
            f"ways is {ways} but the head was learned for {learned} classes; use {learned} ways, "
            "or a method that takes any number, such as uapml, protonet or leo"
        )
