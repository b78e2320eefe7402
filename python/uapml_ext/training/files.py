"""Files that are written whole or not at all, and carry a format version."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from uapml_ext.atomic import replacing
from uapml_ext.errors import UapmlError

FORMAT = 1


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_atomically(path, (json.dumps({"format": FORMAT, **content}, indent=2) + "\n").encode())


def read_json(path: Path) -> dict[str, Any]:
    return _parse(path, path.read_bytes())


def packed(tensors: Mapping[str, Tensor], notes: Mapping[str, Any] | None = None) -> bytes:
    """The content of a safetensors file."""
    on_host = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    metadata = {"uapml": json.dumps({"format": FORMAT, **(notes or {})})}
    return safetensors.torch.save(on_host, metadata)


def write_tensors(path: Path, tensors: Mapping[str, Tensor], notes: Mapping[str, Any]) -> None:
    write_atomically(path, packed(tensors, notes))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        with safe_open(path, "pt") as file:
            notes = _parse(path, (file.metadata() or {}).get("uapml", ""))
            return {name: file.get_tensor(name) for name in file.keys()}, notes  # noqa: SIM118
    except SafetensorError as error:
        raise damaged(path, error) from error


def damaged(path: Path, cause: object) -> UapmlError:
    return UapmlError(f"{path} is damaged ({cause}); restore it from a copy, or train again")


def _parse(path: Path, text: str | bytes) -> dict[str, Any]:
    try:
        content = json.loads(text)
        version = int(content["format"])
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(path, "it has no readable format version") from error
    if version > FORMAT:
        raise UapmlError(
            f"{path} has format {version} but this release reads up to {FORMAT}; upgrade uapml_ext"
        )
    return content
