"""Data sets that are arrays in an .npz file."""

import math
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from uapml_ext.data.cache import Chunks, held
from uapml_ext.data.folders import open_zip, stamp
from uapml_ext.data.gather import resized
from uapml_ext.data.image_set import SPLIT_NAMES, ImageSet, Indices, Pixels
from uapml_ext.data.pixels import DECODING
from uapml_ext.errors import UapmlError

_REQUIRED, _OPTIONAL = ("images", "labels"), ("class_names", "class_split")
_CHANNELS = (1, 2, 3, 4)
_VALUES_AT_ONCE = 2**24
_MOST_LABELS, _MOST_LABEL_BYTES = 50_000_000, 2**32
_MOST_PIXELS = 250_000_000


class ImageArrays:
    """The arrays of an .npz file, read without pickle and not yet resized."""

    def __init__(self, path: Path) -> None:
        self.path = path
        arrays = self._read()
        images = self._channels_last(arrays["images"])
        if math.prod(images.shape[1:3]) > _MOST_PIXELS:
            raise self._error(
                f"images has shape {images.shape}; the limit is {_MOST_PIXELS:,} pixels each"
            )
        self._images = self._as_bytes(images)
        self._labels, self._names = self._classes(arrays["labels"], arrays.get("class_names"))
        self._split = None
        if "class_split" in arrays:
            self._split = tuple(SPLIT_NAMES.get(s.lower(), s) for s in _text(arrays["class_split"]))

    def own_size(self) -> int:
        return max(self._images.shape[1:3])

    def load(self, size: int, show: bool, decoding: int = DECODING) -> ImageSet:
        images = self._images
        # The first image nearly always settles it, without a pass over the rest.
        if decoding > 1 and images[0].max() <= 1 and images.max() == 1:
            images = self._as_bytes(images.view(bool))
        images = resized(str(self.path), images, size, show, decoding)
        return ImageSet(self.path.stem, images, self._labels, self._names, self._split, self.path)

    def _read(self) -> dict[str, NDArray[Any]]:
        arrays = {}
        with open_zip(self.path) as archive:
            members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
            if not members.keys() >= set(_REQUIRED):
                raise self._error(f"it holds {sorted(members)}; expected images and labels")
            for key in members.keys() & {*_REQUIRED, *_OPTIONAL}:
                try:
                    with archive.open(members[key]) as file:
                        arrays[key] = self._member(key, file, members[key].file_size)
                except UapmlError:
                    raise
                except Exception as error:  # Damaged bytes raise many kinds.
                    raise self._error(
                        f"cannot read {key} ({error}); save it again as plain numbers or text"
                    ) from error
        return arrays

    def _member(self, key: str, file: IO[bytes], stored: int) -> NDArray[Any]:
        """An array. A large one goes to the cache piece by piece, since a zip cannot be mapped."""
        npy = np.lib.format
        short = npy.read_magic(file) == (1, 0)
        header = npy.read_array_header_1_0 if short else npy.read_array_header_2_0
        shape, transposed, dtype = header(file)
        count = math.prod(shape)
        if dtype.hasobject:
            raise ValueError("it holds Python objects, which could run code")
        if count * max(dtype.itemsize, 1) > stored:
            raise ValueError(f"it is too short for its shape, {shape}")
        if key != "images" and (count > _MOST_LABELS or stored > _MOST_LABEL_BYTES):
            raise self._error(
                f"{key} has {count:,} values in {stored:,} bytes, and the limits are "
                f"{_MOST_LABELS:,} and {_MOST_LABEL_BYTES:,}; use fewer images"
            )

        def chunks() -> Chunks:
            for start in range(0, count, _VALUES_AT_ONCE):
                size = min(_VALUES_AT_ONCE, count - start)
                yield np.frombuffer(file.read(size * dtype.itemsize), dtype, size)

        values = held(lambda: [stamp(self.path), key], (count,), dtype, chunks())
        return values.reshape(shape, order="F" if transposed else "C")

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
        if images.dtype == np.uint8 and images.flags.c_contiguous:
            return images
        low, high = float(images.min()), float(images.max())
        fractions = images.dtype != np.uint8 and low >= 0 and high <= 1
        deep = images.dtype.str[1:] == "u2" and high > 255

        def chunks() -> Chunks:
            size = max(_VALUES_AT_ONCE // images[0].size, 1)
            for start in range(0, len(images), size):
                chunk = images[start : start + size]
                if fractions:
                    yield np.rint(chunk * np.float32(255))
                elif deep:
                    yield np.rint(chunk / np.float32(257))
                elif low >= 0 and high <= 255 and (chunk == np.rint(chunk)).all():
                    yield chunk
                else:
                    raise self._error(
                        f"images runs from {low:g} to {high:g}; expected fractions from 0 to 1 or "
                        "whole numbers from 0 to 255, so undo any normalisation"
                    )

        return held(
            lambda: [stamp(self.path), "as bytes", fractions], images.shape, np.uint8, chunks()
        )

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
