"""The four-block network of Vinyals et al., "Matching Networks for One Shot Learning"."""

import torch
from torch import Tensor, nn
from torch.nn.functional import max_pool2d, relu

from uapml_ext.errors import UapmlError

_BLOCKS = 4
_SMALLEST = 2**_BLOCKS


class Block(nn.Module):
    """A 3x3 convolution, batch norm, ReLU and 2x2 max-pooling."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        # Batch norm would cancel a bias.
        self.conv = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(out_channels)

    def forward(self, images: Tensor) -> Tensor:
        # ReLU commutes with the maximum, so pooling first leaves it a quarter of the work.
        return relu(max_pool2d(self.norm(self.conv(images)), 2))


class Conv4(nn.Module):
    """Maps images [n, in_channels, H, W] to features [n, width * (H // 16) * (W // 16)]."""

    def __init__(self, in_channels: int, width: int = 64) -> None:
        super().__init__()
        inputs = [in_channels] + [width] * (_BLOCKS - 1)
        self.blocks = nn.Sequential(*(Block(channels, width) for channels in inputs))
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        if images.dim() != 4:
            raise UapmlError(
                f"Conv4: images has shape {tuple(images.shape)}; expected [n, channels, H, W]"
            )
        if min(images.shape[2:]) < _SMALLEST:
            raise UapmlError(
                f"Conv4: images are {images.shape[2]} x {images.shape[3]} px; "
                f"set image_size to at least {_SMALLEST}"
            )
        return self.blocks(images.contiguous(memory_format=torch.channels_last)).flatten(1)
