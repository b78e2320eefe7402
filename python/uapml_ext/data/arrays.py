"""Data sets that are arrays in an .npz file."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from uapml_ext.data.folders import open_zip
from uapml_ext.data.image_set import SPLIT_NAMES, ImageSet, Indices, Pixels
from uapml_ext.data.images import check_fits, resized
from uapml_ext.errors import UapmlError

_REQUIRED, _OPTIONAL = ("images", "labels"), ("class_names", "class_split")
_CHANNELS = (1, 2, 3, 4)


class ImageArrays:
    """The arrays of an .npz file, read without pickle and not yet resized."""

    def __init__(self, path: Path) -> None:
        self.path = path
        arrays = self._read()
        self._images = self._as_bytes(self._channels_last(arrays["images"]))
        self._labels, self._names = self._classes(arrays["labels"], arrays.get("class_names"))
        self._split = None
        if "class_split" in arrays:
            self._split = tuple(SPLIT_NAMES.get(s.lower(), s) for s in _text(arrays["class_split"]))

    def own_size(self) -> int:
        return max(self._images.shape[1:3])

    def load(self, size: int, show: bool) -> ImageSet:
        images = resized(str(self.path), self._images, size, show)
        return ImageSet(self.path.stem, images, self._labels, self._names, self._split, self.path)

    def _read(self) -> dict[str, NDArray[Any]]:
        arrays = {}
        with open_zip(self.path) as archive:
            members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
            if not members.keys() >= set(_REQUIRED):
                raise self._error(f"it holds {sorted(members)}; expected images and labels")
            for key in members.keys() & {*_REQUIRED, *_OPTIONAL}:
                check_fits(str(self.path), members[key].file_size)
                try:
                    with archive.open(members[key]) as file:
                        arrays[key] = np.lib.format.read_array(file, allow_pickle=False)
                except Exception as error:  # Damaged bytes raise many kinds.
                    raise self._error(
                        f"cannot read {key} ({error}); save it again as plain numbers or text"
                    ) from error
        return arrays

    def _channels_last(self, images: NDArray[Any]) -> NDArray[Any]:
        if images.size and images.ndim == 3:
            return images[..., None]
        if images.size and images.ndim == 4 and images.shape[3] in _CHANNELS:
            return images
        if images.size and images.ndim == 4 and images.shape[1] in _CHANNELS:
            return images.transpose(0, 2, 3, 1)
        raise self._error(
            f"images has shape {images.shape}; expected [n, H, W], [n, H, W, channels] or "
            "[n, channels, H, W], with at most 4 channels"
        )

    def _as_bytes(self, images: NDArray[Any]) -> Pixels:
        if images.dtype.kind not in "buif":
            raise self._error(f"images is {images.dtype}; expected numbers")
        if images.dtype != np.uint8:
            low, high = float(images.min()), float(images.max())
            if low >= 0 and high <= 1:
                images = np.rint(images * np.float32(255))
            elif images.dtype == np.uint16 and high > 255:
                images = np.rint(images / np.float32(257))
            elif not (low >= 0 and high <= 255 and (images == np.rint(images)).all()):
                raise self._error(
                    f"images runs from {low:g} to {high:g}; expected fractions from 0 to 1 or "
                    "whole numbers from 0 to 255, so undo any normalisation"
                )
        return np.ascontiguousarray(images, np.uint8)

    def _classes(
        self, labels: NDArray[Any], names: NDArray[Any] | None
    ) -> tuple[Indices, tuple[str, ...]]:
        if labels.ndim == 2 and labels.shape[1] == 1:
            labels = labels[:, 0]
        if labels.dtype.kind == "f" and np.isfinite(labels).all() and not (labels % 1).any():
            labels = labels.astype(np.int64)
        if labels.ndim != 1 or labels.dtype.kind not in "iuSU":
            raise self._error(
                f"labels is {labels.dtype} {labels.shape}; expected one whole number or one name "
                "for each image"
            )
        values, inverse = np.unique(labels, return_inverse=True)
        if names is None:
            return inverse, _text(values)
        if labels.dtype.kind in "iu":
            return labels.astype(np.int64), _text(names)
        position = {name: index for index, name in enumerate(_text(names))}
        if unknown := sorted(set(_text(values)) - position.keys()):
            raise self._error(f"labels holds {unknown[0]!r}, which is not in class_names")
        return np.array([position[name] for name in _text(values)])[inverse], _text(names)

    def _error(self, message: str) -> UapmlError:
        return UapmlError(f"{self.path}: {message}")


def _text(values: NDArray[Any]) -> tuple[str, ...]:
    return tuple(
        value.decode(errors="replace") if isinstance(value, bytes) else str(value)
        for value in values.ravel().tolist()
    )
