"""Pretrained networks from timm, which is imported only when one is asked for."""

import math
import os
from difflib import get_close_matches
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from uapml_ext.errors import UapmlError

_FOLDER = "local-dir:"
_EXAMPLE = "resnet18.a1_in1k"
# A few models were last trained at twice this side or more, which costs far more than it gains.
_LARGEST_DEFAULT_SIZE = 224


class Pretrained(nn.Module):
    """Maps images [n, 1 or 3, H, W] from 0 to 1 to a timm model's pooled features.

    The features have a root mean square of 1, the scale that the methods' defaults expect.

    Args:
        name: A timm model such as "resnet18.a1_in1k", "hf-hub:OWNER/REPO" or "local-dir:FOLDER".
        image_size: The side of the images.
        weights: Whether to fetch the pretrained weights. A saved run has its own copy.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(self, name: str, image_size: int, weights: bool = True) -> None:
        super().__init__()
        self.name, config = name, _config(name)
        sized = {"img_size": image_size} if config.get("fixed_input_size") else {}
        self.model = _create(name, pretrained=weights, **sized)
        self.register_buffer("mean", torch.tensor(config["mean"]).view(-1, 1, 1))
        self.register_buffer("deviation", torch.tensor(config["std"]).view(-1, 1, 1))
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        # Broadcasting repeats a grey image over the model's channels.
        images = (images - self.mean) / self.deviation
        features = self.model(images.contiguous(memory_format=torch.channels_last))
        return normalize(features.to(self.mean.dtype)) * math.sqrt(features.shape[1])


def default_size(name: str) -> int:
    """The side of the images that a model was trained on, or 224 if that is less."""
    return min(_config(name)["input_size"][-1], _LARGEST_DEFAULT_SIZE)


def portable(name: str) -> str:
    """A backbone's name that means the same from any working directory."""
    if not name.startswith(_FOLDER):
        return name
    return _FOLDER + os.path.abspath(os.path.expanduser(name.removeprefix(_FOLDER)))


def check_name(name: str, built_in: list[str]) -> None:
    """Refuse a name that is not timm's, without the network."""
    try:
        import timm
    except ImportError as error:
        raise UapmlError(
            f"there is no backbone named {name!r} without timm; choose from {', '.join(built_in)}, "
            "or for pretrained ones run: pip install 'uapml_ext[vision]'"
        ) from error
    known, name = timm.list_pretrained(), _timm_name(name)
    if ":" in name or name in known or timm.is_model_pretrained(name):
        return
    nearest = get_close_matches(name, [*built_in, *known], n=1, cutoff=0.5)
    choices = f"choose from {', '.join(built_in)}, or a pretrained timm model such as {_EXAMPLE}"
    raise UapmlError(
        f"there is no backbone named {name!r}; "
        + (f"did you mean {nearest[0]}?" if nearest else choices)
    )


def _timm_name(name: str) -> str:
    """On the Hugging Face Hub, timm's own models appear as timm/NAME."""
    return name.removeprefix("timm/")


@cache
def _config(name: str) -> dict[str, Any]:
    # The result is cached, so building this model must not move the caller's generator.
    with torch.random.fork_rng([]):
        return _create(name, pretrained=False).pretrained_cfg


def _create(name: str, **options: Any) -> Any:
    import timm

    try:
        return timm.create_model(_timm_name(name), num_classes=0, **options)
    except Exception as error:  # timm, the Hub's client and the network raise many kinds.
        cause = (str(error).strip() or repr(error)).splitlines()[0]
        raise UapmlError(
            f"cannot load the backbone {name!r} ({cause}); its first use needs huggingface.co, so "
            "check the name and the network, or put the model's config.json and "
            f"model.safetensors in a folder and name it as {_FOLDER}FOLDER"
        ) from error
