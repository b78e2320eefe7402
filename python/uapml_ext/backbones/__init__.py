"""Networks that map images [n, channels, H, W] to features [n, features]."""

from collections.abc import Callable

import torch
from torch import nn

from uapml_ext.backbones.conv4 import Conv4
from uapml_ext.backbones.paml_conv import PamlConv
from uapml_ext.settings import check_known

BACKBONES: dict[str, Callable[[int], nn.Module]] = {
    "conv4": Conv4,
    "paml-conv": PamlConv,
}

__all__ = ["BACKBONES", "Conv4", "PamlConv", "build_backbone"]


def build_backbone(name: str, channels: int, image_size: int) -> tuple[nn.Module, int]:
    """A fresh backbone, and the number of features that it gives for such images."""
    check_known("backbone", [name], BACKBONES)
    backbone = BACKBONES[name](channels).eval()
    with torch.no_grad():
        features = backbone(torch.zeros(1, channels, image_size, image_size)).shape[1]
    return backbone.train(), features
