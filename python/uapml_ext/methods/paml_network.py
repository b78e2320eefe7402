"""The task-specific part of PAML's Table 3, as functions of many tasks' parameters at once."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import elu, softplus

# The trunk's noise starts small: a deviation of about 0.05.
_RHO_INIT = -3.0


class Theta(NamedTuple):
    """Each task's own parameters. A layer is its weights [inputs, outputs], then a row of bias."""

    trunk: Tensor  # [B, size]: the layers flattened, as the memory stores them
    head: Tensor  # [B, width + 1, ways]: the softmax layer


class Network:
    """Two ELU layers, a linear one each for `mu` and `rho`, and a softmax layer on the sample."""

    def __init__(self, features: int, width: int) -> None:
        self.width = width
        self._inputs = (features, width, width, width)
        self._sizes = [(inputs + 1) * width for inputs in self._inputs]

    def fresh(self, ways: int) -> Theta:
        """A starting point, without the task dimension."""
        layers = [_fresh_layer(inputs, self.width) for inputs in self._inputs]
        layers[-1][-1] = _RHO_INIT
        # From a zero softmax layer, one step already gives each class its examples' direction.
        return Theta(torch.cat([x.flatten() for x in layers]), torch.zeros(self.width + 1, ways))

    def codes(self, trunk: Tensor, features: Tensor, sample: bool = False) -> Tensor:
        """Trunks [B, size] on features [B, N, F]: `mu` or a sample around it, [B, N, width]."""
        first, second, mu, rho = (
            flat.unflatten(1, (-1, self.width)) for flat in trunk.split(self._sizes, 1)
        )
        hidden = elu(affine(second, elu(affine(first, features))))
        mean = affine(mu, hidden)
        return mean + softplus(affine(rho, hidden)) * torch.randn_like(mean) if sample else mean

    def logits(self, theta: Theta, features: Tensor, sample: bool = False) -> Tensor:
        return affine(theta.head, self.codes(theta.trunk, features, sample))


def affine(layers: Tensor, inputs: Tensor) -> Tensor:
    """Layers [B, I + 1, O] on inputs [B, N, I]."""
    weight, bias = layers.split([inputs.shape[2], 1], 1)
    return torch.baddbmm(bias, inputs, weight)


def _fresh_layer(inputs: int, outputs: int) -> Tensor:
    bound = math.sqrt(3 / inputs)  # keeps the variance of the inputs
    return torch.empty(inputs + 1, outputs).uniform_(-bound, bound)
