"""The scale of features that the methods' default rates expect."""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize


def unit_scaled(features: Tensor) -> Tensor:
    """Features [..., width] with a root mean square of 1."""
    features = features.to(torch.promote_types(features.dtype, torch.float32))
    return normalize(features, dim=-1, eps=1e-4) * math.sqrt(features.shape[-1])
