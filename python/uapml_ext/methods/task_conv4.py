"""Conv4 under many tasks' weights at once.

Tasks lie side by side in the channels, [n, B * channels, H, W]. A convolution then has a group for
each task, and batch norm has each task's own statistics.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from uapml_ext.backbones.conv4 import Conv4, _can_fuse
from uapml_ext.ops import conv_norm_pool, norm_pool
from uapml_ext.ops.grouped_conv import grouped_conv3x3
from uapml_ext.ops.norm_pool_twice import norm_pool_twice
from uapml_ext.reference.conv_block import channels_first, channels_last


def is_plain_conv4(backbone: Any) -> bool:
    """Whether `features` computes what the backbone's own layers would."""
    return type(backbone) is Conv4 and all(
        _can_fuse(block.get_submodule("conv"), block.get_submodule("norm"))
        for block in backbone.blocks
    )


def features(
    backbone: nn.Module, weights: Mapping[str, Tensor], images: Tensor, counted: int, twice: bool
) -> Tensor:
    """[B, n, features]. The arguments are those of `TaskNetwork.logits`."""
    tasks = len(images)
    x = channels_first(images.permute(1, 3, 4, 0, 2).flatten(3).contiguous())
    block: Any
    for name, block in backbone.get_submodule("blocks").named_children():
        filters, scale, shift = (
            weights[f"blocks.{name}.{part}"].flatten(0, 1)
            for part in ("conv.weight", "norm.weight", "norm.bias")
        )
        filters, eps = channels_first(channels_last(filters).contiguous()), block.norm.eps
        if counted < len(x):
            x = _by_first(counted, grouped_conv3x3(x, filters, tasks), scale, shift, eps)
        elif twice:
            x = norm_pool_twice(grouped_conv3x3(x, filters, tasks), scale, shift, eps)
        elif tasks > 1:
            x = norm_pool(
                grouped_conv3x3(x, filters, tasks), None, None, scale, shift, True, 0, eps
            )
        else:
            x = conv_norm_pool(x, filters, None, None, scale, shift, True, 0, eps)
    return x.unflatten(1, (tasks, -1)).transpose(0, 1).flatten(2)


def _by_first(counted: int, x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
    """`norm_pool` with the statistics of the first images."""
    rows = channels_last(x)[:counted].flatten(0, 2)
    mean = rows.mean(0)
    variance = (rows - mean).square().mean(0)
    if torch.is_grad_enabled():
        # The op holds its statistics constant, so their gradient goes by its scale and shift.
        r = (variance + eps).rsqrt()
        scale, shift = scale * (r / r.detach()), shift - scale * r * (mean - mean.detach())
    return norm_pool(x, mean.detach(), variance.detach(), scale, shift, eps=eps)
