"""`norm_pool` on a batch's own statistics, with a second derivative in closed form.

`norm_pool` itself leaves second derivatives to its twin, which takes several times as long.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import max_pool2d

from uapml_ext.ops.conv_block import norm_pool
from uapml_ext.reference.conv_block import channels_first, channels_last


def norm_pool_twice(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """max_pool2d(relu(batch_norm(x, None, None, weight, bias, True)), 2). No third derivative."""
    return _Forward.apply(x, weight, bias, eps)


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps, ctx.moments = eps, x.new_zeros(2, x.shape[1]).unbind()
        # A graph of its own, whose backward pass is the kernel even when ours is being recorded.
        ctx.inputs = [one.detach().requires_grad_() for one in (x, weight, bias)]
        with torch.enable_grad():
            (x, weight, bias), (mean, variance) = ctx.inputs, ctx.moments
            ctx.y = norm_pool(x, mean, variance, weight, bias, True, 1.0, eps)
        return ctx.y.detach()

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        return *_Backward.apply(g, *ctx.saved_tensors, ctx), None


class _Backward(torch.autograd.Function):
    """With z = (x - mean) * r, G the gradient of weight * z + bias, and means over a channel:

    dx = weight * r * (G - mean(G) - z * mean(G z)),   dweight = sum(G z),   dbias = sum(G).
    """

    @staticmethod
    def forward(ctx: Any, g: Tensor, x: Tensor, weight: Tensor, first: Any) -> Any:
        gradients = torch.autograd.grad(first.y, first.inputs, g, retain_graph=True)
        ctx.save_for_backward(g, x, weight, first.y, *first.moments, *gradients[1:])
        ctx.eps = first.eps
        return gradients

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, u: Tensor, of_dweight: Tensor, of_dbias: Tensor) -> Any:
        g, x, weight, y, mean, unbiased, dweight, dbias = ctx.saved_tensors
        count = x.numel() // x.shape[1]
        r = (unbiased * (1 - 1 / count) + ctx.eps).rsqrt()
        # Batch norm's Jacobian is symmetric, so its backward pass gives z's change along u.
        change, sum_uz, _ = torch.ops.aten.native_batch_norm_backward(
            u, x, torch.ones_like(r), None, None, mean, r, True, ctx.eps, [True, True, False]
        )
        places = max_pool2d(x * weight[:, None, None], 2, return_indices=True)[1]
        places, change, rows, g, y = map(_rows, (places, change, x, g, y))

        passed = torch.ops.aten.threshold_backward(g, y, 0)
        won_change, won_z = change.gather(1, places), (rows.gather(1, places) - mean).mul_(r)
        of_g = torch.addcmul(of_dbias, won_z, of_dweight).addcmul_(won_change, weight)
        of_g = torch.ops.aten.threshold_backward(of_g, y, 0)
        of_weight = (passed * won_change).sum((0, 1))

        s = weight * r / -count
        k = torch.addcmul(of_dweight, s, sum_uz).mul_(r)
        slope = torch.addcmul(s * of_weight, k, dweight, value=-1 / count).mul_(r)
        offset = (k * dbias).div_(-count).addcmul_(slope, mean, value=-1)
        of_x = torch.addcmul(offset, rows, slope).addcmul_(change, s * dweight)
        of_x.scatter_add_(1, places, passed.mul_(k))
        return _images(of_g, x.shape[3] // 2), _images(of_x, x.shape[3]), of_weight, None


def _rows(x: Tensor) -> Tensor:
    """[n, channels, H, W] as [n, H * W, channels]."""
    return channels_last(x).flatten(1, 2)


def _images(rows: Tensor, width: int) -> Tensor:
    return channels_first(rows.unflatten(1, (-1, width)))
