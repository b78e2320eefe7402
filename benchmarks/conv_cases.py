"""Conv4: forward and backward in training, and forward alone in evaluation."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import max_pool2d
from torch.nn.utils import fuse_conv_bn_eval

from harness import OURS, Case, Contest
from uapml_ext.backbones import Conv4


class PlainConv4(nn.Module):
    """Takes Conv4's state dict. Unless `usual`, it has channels last and pools before the ReLU."""

    def __init__(self, in_channels: int, usual: bool) -> None:
        super().__init__()
        self.usual = usual
        self.layout = torch.contiguous_format if usual else torch.channels_last
        self.blocks = nn.ModuleList(
            nn.ModuleDict(
                {
                    "conv": nn.Conv2d(inputs, 64, 3, padding=1, bias=False),
                    "norm": nn.BatchNorm2d(64),
                }
            )
            for inputs in (in_channels, 64, 64, 64)
        )
        self.to(memory_format=self.layout)

    def forward(self, images: Tensor) -> Tensor:
        x = images.contiguous(memory_format=self.layout)
        block: Any
        for block in self.blocks:
            x = block.norm(block.conv(x))
            x = max_pool2d(x.relu_(), 2) if self.usual else max_pool2d(x, 2).relu_()
        return x.flatten(1).float()


def _contest(
    count: int, channels: int, size: int, training: bool, narrow: bool, device: torch.device
) -> Contest:
    ours = Conv4(channels)
    networks: dict[str, Any] = {OURS: ours, "channels-last": PlainConv4(channels, usual=False)}
    networks["channels-last"].load_state_dict(ours.state_dict())
    for network in networks.values():
        network.to(device).train(training)
    if not training:
        for block in networks["channels-last"].blocks:
            block.conv, block.norm = fuse_conv_bn_eval(block.conv, block.norm), nn.Identity()
    networks["channels-last, compiled"] = torch.compile(networks["channels-last"], dynamic=False)

    def inputs() -> tuple[Tensor, Tensor]:
        upstream = torch.randn(count, 64 * (size // 16) ** 2, device=device)
        return torch.rand(count, channels, size, size, device=device), upstream

    def call(network: nn.Module, given: tuple[Tensor, Tensor]) -> Sequence[Tensor]:
        autocast = torch.autocast(device.type, torch.bfloat16, narrow, cache_enabled=False)
        with torch.set_grad_enabled(training), autocast:
            features = network(given[0])
        if not training:
            return [features]
        return features, *torch.autograd.grad(features, list(network.parameters()), given[1])

    contenders = {name: partial(call, network) for name, network in networks.items()}
    # Rounding flips a few ReLUs and pooling winners, each worth up to 1% of a gradient. On a GPU,
    # TF32 flips more, and bfloat16 more again.
    tolerance = 0.5 if narrow else 5e-2 if device.type == "cpu" else 0.2
    return Contest(inputs, dict(contenders), tolerance=tolerance)


_SIZES = [
    (320, 1, 28, True),
    (320, 3, 32, True),
    (100, 3, 84, True),
    (57, 3, 45, True),
    (10, 1, 28, True),
    (256, 3, 84, False),
    (1, 1, 28, False),
]

# The steps of the paper's protocols, which are too long to time on a CPU.
_GPU_SIZES = [(400, 3, 84, True), (120, 1, 28, True), (800, 3, 32, True)]


def _case(sizes: tuple[int, int, int, bool], narrow: bool) -> Case:
    name = "{0} x {1} x {2} x {2}".format(*sizes) + ("" if sizes[3] else " eval")
    build = partial(_contest, *sizes, narrow)
    return Case("Conv4", name + " bfloat16" * narrow, build, quick=sizes is _SIZES[0])


CASES = [_case(sizes, False) for sizes in _SIZES]
GPU_CASES = [_case(sizes, False) for sizes in _GPU_SIZES]
GPU_CASES += [_case(sizes, True) for sizes in (_SIZES[2], *_GPU_SIZES, _SIZES[5])]
