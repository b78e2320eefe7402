"""A backbone that training leaves as it is."""

from typing import Self

from torch import Tensor, nn


class Frozen(nn.Module):
    """Holds a network's weights and batch-norm statistics fixed, and its dropout off.

    An image's features then never change, so they can be computed once. Given such features
    [n, features] in place of images, it returns them, and no method has to know the difference.
    """

    def __init__(self, network: nn.Module, features: int) -> None:
        super().__init__()
        self.network, self.features = network.requires_grad_(False).eval(), features

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, examples: Tensor) -> Tensor:
        return examples if examples.dim() == 2 else self.network(examples)
