"""All that training and evaluation know of a method."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from uapml_ext.data import Batch
from uapml_ext.settings import Settings


class Outcome(NamedTuple):
    """The result of a batch of training tasks."""

    loss: Tensor  # the scalar that the outer loop minimises
    logits: Tensor  # [B, Q, ways]


class Method(nn.Module, ABC):
    """A few-shot learner.

    Whatever it needs to resume belongs in its state dict. It draws noise from torch's default
    generator, which training and evaluation seed.
    """

    settings_type: ClassVar[type[Settings]]
    # Each recipe changes defaults of `settings_type` or of `TrainSettings`.
    recipes: ClassVar[Mapping[str, Mapping[str, Any]]] = {"default": {}}
    # Whose statistics batch norm uses at test. Every result records it.
    batch_norm: str = "running"

    def __init__(self, backbone: nn.Module, features: int, ways: int, settings: Any) -> None:
        super().__init__()
        self.backbone = backbone

    @abstractmethod
    def forward(self, batch: Batch) -> Outcome:
        """Meta-training: adapt to a batch of tasks of images, and score their queries."""

    def embed(self, images: Tensor) -> Tensor:
        """The part of `predict` that depends on one image alone, and so is computed once.

        A method that adapts its backbone returns the images as they are.
        """
        return self.backbone(images)

    @abstractmethod
    def predict(self, support: Tensor, labels: Tensor, query: Tensor, ways: int) -> Tensor:
        """Meta-testing: logits [B, Q, ways] for embedded examples. It runs under `no_grad`."""
