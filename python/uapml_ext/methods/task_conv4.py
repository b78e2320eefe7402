"""Conv4 under many tasks' weights at once, with cheap second derivatives.

Tasks lie side by side in the channels, [n, B * channels, H, W]. A convolution then has a group for
each task, and batch norm has each task's own statistics.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, max_pool2d

from uapml_ext.backbones.conv4 import Conv4, _can_fuse
from uapml_ext.ops import norm_pool


def is_plain_conv4(backbone: nn.Module) -> bool:
    """Whether `features` computes what the backbone's own layers would."""
    return type(backbone) is Conv4 and all(
        _can_fuse(block.get_submodule("conv"), block.get_submodule("norm"))
        for block in backbone.blocks
    )


def features(
    backbone: nn.Module,
    weights: Mapping[str, Tensor],
    images: Tensor,
    share: Tensor | None,
    twice: bool,
) -> Tensor:
    """[B, n, features]. The arguments are those of `TaskNetwork.logits`."""
    tasks, count = images.shape[:2]
    x = images.permute(1, 3, 4, 0, 2).flatten(3).contiguous().permute(0, 3, 1, 2)
    if share is None and twice:
        share = x.new_full((tasks, count), 1 / count)
    for name, block in backbone.get_submodule("blocks").named_children():
        filters, scale, shift = (
            weights[f"blocks.{name}.{part}"] for part in ("conv.weight", "norm.weight", "norm.bias")
        )
        filters = filters.movedim(2, -1).flatten(0, 1).contiguous().movedim(-1, 1)
        x = _Convolution.apply(x, filters, None, tasks)
        eps = block.get_submodule("norm").eps
        assert isinstance(eps, float)
        x = _norm_pool(x, scale.flatten(), shift.flatten(), share, eps)
    return x.unflatten(1, (tasks, -1)).transpose(0, 1).flatten(2)


def _norm_pool(x: Tensor, scale: Tensor, shift: Tensor, share: Tensor | None, eps: float) -> Tensor:
    """The fused op where it can serve: it has no weighted statistics, and is first order."""
    if share is None:
        return norm_pool(x, None, None, scale, shift, True, eps=eps)
    # [N, 1, B * channels]: each value's weight in its channel's statistics.
    share = share.T[:, None, :, None].expand(-1, 1, -1, len(scale) // len(share))
    share = (share / (x.shape[2] * x.shape[3])).flatten(2)
    if not torch.is_grad_enabled():
        return norm_pool(x, *_moments(_rows(x), share), scale, shift, eps=eps)
    winners, mean, variance = _Summary.apply(_rows(x), share, scale.detach(), x.shape[3])
    y = torch.addcmul(shift, winners - mean, scale * (variance + eps).rsqrt()).relu_()
    return y.unflatten(1, (-1, x.shape[3] // 2)).permute(0, 3, 1, 2)


def _rows(x: Tensor) -> Tensor:
    """[n, channels, H, W] as [n, H * W, channels]."""
    return x.permute(0, 2, 3, 1).flatten(1, 2)


def _moments(rows: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's weighted mean and variance over the first images."""
    rows = rows[: len(share)]
    mean = (rows.sum(1, keepdim=True) * share).sum((0, 1))
    return mean, ((rows - mean).square_().sum(1, keepdim=True) * share).sum((0, 1))


class _Summary(torch.autograd.Function):
    """All that a block needs of its convolution's output: each window's winner, and the moments.

    Batch norm and ReLU keep or reverse a channel's order, so they can follow the pooling, on a
    quarter of the values. The backward pass is made of ops that autograd can differentiate again.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, share: Tensor, scale: Tensor, width: int) -> Any:
        mean, variance = _moments(rows, share)
        ranked = (rows * scale).unflatten(1, (-1, width)).permute(0, 3, 1, 2)
        places = _rows(max_pool2d(ranked, 2, return_indices=True)[1])
        ctx.save_for_backward(rows, share, mean, places)
        return rows.gather(1, places), mean, variance

    @staticmethod
    def backward(ctx: Any, of_winners: Tensor, of_mean: Tensor, of_variance: Tensor) -> Any:
        rows, share, mean, places = ctx.saved_tensors
        if len(share) < len(rows):
            share = nn.functional.pad(share, (0, 0, 0, 0, 0, len(rows) - len(share)))
        offset = torch.addcmul(of_mean, of_variance, mean, value=-2)
        of_rows = torch.addcmul(share * offset, 2 * share * of_variance, rows)
        return of_rows.scatter_add_(1, places, of_winners), None, None, None


class _Convolution(torch.autograd.Function):
    """The gradient of <conv(x, filters), y> with respect to whichever of the three is None.

    That form is linear in each, so every derivative is another such call. torch's own second
    derivative loops over the groups, and takes a slow route to the filters' gradient.
    """

    @staticmethod
    def forward(ctx: Any, x: Any, filters: Any, y: Any, groups: int) -> Tensor:
        ctx.save_for_backward(x, filters, y)
        ctx.groups = groups
        if y is None:
            return conv2d(x, filters, padding=1, groups=groups)
        wanted = [x is None, filters is None, False]
        # torch reads only the shape and the layout of the one that is wanted.
        if x is None:
            x = _blank(y, len(y), groups * filters.shape[1], *y.shape[2:])
        else:
            filters = _blank(y, y.shape[1], x.shape[1] // groups, 3, 3)
        return torch.ops.aten.convolution_backward(
            y, x, filters, None, [1, 1], [1, 1], [1, 1], False, [0, 0], groups, wanted
        )[wanted.index(True)]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        three = [gradient if one is None else one for one in ctx.saved_tensors]
        return *(
            _Convolution.apply(*three[:i], None, *three[i + 1 :], ctx.groups) if needed else None
            for i, needed in enumerate(ctx.needs_input_grad[:3])
        ), None


def _blank(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape[0], *shape[2:], shape[1]).permute(0, 3, 1, 2)
