"""The shared part of PAML's Table 3."""

import torch
from torch import Tensor, nn

# The paper gives no rate.
_DROPOUT = 0.1


class PamlConv(nn.Module):
    """Maps images [n, in_channels, H, W] to features [n, width * ceil(H / 16) * ceil(W / 16)].

    Unlike `Conv4` it has dropout in place of batch norm, and its pooling keeps an odd last row.
    """

    def __init__(self, in_channels: int, width: int = 64) -> None:
        super().__init__()
        self.blocks = nn.Sequential(*(_block(c, width) for c in (in_channels, width, width, width)))
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        return self.blocks(images.contiguous(memory_format=torch.channels_last)).flatten(1)


def _block(in_channels: int, width: int) -> nn.Sequential:
    conv = nn.Conv2d(in_channels, width, 3, padding=1)
    # With no batch norm, torch's default would shrink the signal in every block.
    nn.init.kaiming_normal_(conv.weight)
    # ReLU commutes with dropout and the maximum, so it goes where there is least to do.
    return nn.Sequential(conv, nn.Dropout(_DROPOUT), nn.MaxPool2d(2, ceil_mode=True), nn.ReLU())
