"""The pieces of a convolutional block, fused. Results are in the channels-last memory format."""

import torch
from torch import Tensor

from uapml_ext.ops.fused import FusedOp
from uapml_ext.reference import conv_block as twins
from uapml_ext.reference.conv_block import (
    BlockCall,
    ConvCall,
    PoolCall,
    channels_first,
    channels_last,
    collect,
)

# The patches' covariance grows with the square of an image's channels.
_MOST_FUSED_CHANNELS = 4


def norm_pool(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """max_pool2d(relu(batch_norm(x, ...)), 2), for x of [n, channels, H, W].

    The arguments are those of `torch.nn.functional.batch_norm`, and as there, training updates the
    running statistics in place. x is copied unless its channels are last in memory.
    """
    call = twins.check_pool(x, running_mean, running_var, weight, bias, training, eps)
    return collect(_POOL(call), x, running_mean, running_var, training, momentum)


def conv_norm_pool(
    images: Tensor,
    filters: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """norm_pool(conv3x3(images, filters), ...).

    For images of up to four channels that need no gradient, as in a network's first block, the
    convolution's output is never stored.
    """
    call = twins.check_block(
        images, filters, running_mean, running_var, weight, bias, training, eps
    )
    if images.shape[1] <= _MOST_FUSED_CHANNELS and not images.requires_grad:
        outputs = _BLOCK(BlockCall(call.images.contiguous(), *call[1:]))
    else:
        x = _convolve(ConvCall(channels_last(call.images), call.filters))
        outputs = _POOL(PoolCall(x.to(call.weight.dtype), *call[2:]))
    return collect(outputs, images, running_mean, running_var, training, momentum)


def conv3x3(x: Tensor, filters: Tensor) -> Tensor:
    """conv2d(x, filters, padding=1), for filters of [out channels, channels, 3, 3].

    The CPU uses Winograd's F(2x2, 3x3). Other devices use torch's convolution, which on a GPU has
    tensor cores and follows autocast.
    """
    return channels_first(_convolve(twins.check_conv(x, filters)))


def _convolve(call: ConvCall) -> Tensor:
    if call.x.is_cpu:
        return _CONV(call)[0]
    x, filters = channels_first(call.x.contiguous()), channels_first(call.filters)
    return channels_last(torch.nn.functional.conv2d(x, filters, padding=1))


def _pooled(like: Tensor, shape: tuple[int, int, int, int], tape: int) -> tuple[Tensor, ...]:
    empty = like.new_empty
    return empty(*shape), empty(shape[3]), empty(shape[3]), empty(tape)


# csrc/ops/conv_block.h lays out both tapes.
def _allocate_pool(call: PoolCall, record: bool) -> tuple[Tensor, ...]:
    count, height, width, channels = call.x.shape
    cells = count * (height // 2) * (width // 2)
    tape = (2 + cells) * channels if record else 0
    return _pooled(call.x, (count, height // 2, width // 2, channels), tape)


def _allocate_block(call: BlockCall, record: bool) -> tuple[Tensor, ...]:
    count, planes, height, width = call.images.shape
    channels, taps = call.filters.shape[0], 9 * planes
    shape = (count, height // 2, width // 2, channels)
    tape = 2 * (1 + taps) * channels + taps if record else 0
    winners = call.images.new_empty(size=shape if record else (0,), dtype=torch.uint8)
    return *_pooled(call.images, shape, tape), winners


def _allocate_conv(call: ConvCall, record: bool) -> tuple[Tensor, ...]:
    return (call.x.new_empty(*call.x.shape[:3], call.filters.shape[0]),)


_POOL = FusedOp("norm_pool", PoolCall, _allocate_pool, twins.pool, tapes=1)
_BLOCK = FusedOp(
    "conv_norm_pool", BlockCall, _allocate_block, twins.block, tapes=2, data_first=True
)
_CONV = FusedOp("conv3x3", ConvCall, _allocate_conv, twins.convolve)
