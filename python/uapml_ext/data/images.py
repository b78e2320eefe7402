"""Turning images as people save them into square arrays of bytes."""

import hashlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import IO

import numpy as np
import PIL
import torch
from PIL import Image, ImageOps, UnidentifiedImageError

from uapml_ext.data.cache import Chunks, held
from uapml_ext.data.image_set import Pixels
from uapml_ext.errors import UapmlError
from uapml_ext.progress import bars

# Pillow's other readers are off: some start outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM")

_CHUNK = 64
# Bounds the decoded images that wait to be stored.
_CHUNKS_A_THREAD = 8
_NAMED_FAILURES = 5


@contextmanager
def opened(name: str, open_file: Callable[[], IO[bytes]]) -> Iterator[Image.Image]:
    """The image in a file. Any failure to read it, here or in the block, names the file."""
    try:
        with open_file() as file, Image.open(file, formats=FORMATS) as image:
            yield image
    except UnidentifiedImageError:
        raise UapmlError(f"{name} (not a {', '.join(FORMATS)} image)") from None
    except Exception as error:  # Decoders and archives raise many kinds on damaged bytes.
        raise UapmlError(f"{name} ({error})") from error


def to_pixels(image: Image.Image, size: int) -> Pixels:
    """An image upright, on white and resized: [size, size, 1 or 3]."""
    # A JPEG decodes far faster at a fraction of its size; twice the target keeps the quality.
    image.draft(None, (2 * size, 2 * size))
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I") or image.mode == "F":
        # Pillow's own conversion would clip these at 255.
        values, top = np.asarray(image), 1 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= top:
            raise ValueError(f"its values are outside 0 to {top}")
        image = Image.fromarray(np.rint(values * (255 / top)).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    image = image.convert("L" if image.mode in ("1", "L") else "RGB")
    return np.atleast_3d(np.asarray(image.resize((size, size), Image.Resampling.LANCZOS)))


class _Colour(Exception):
    """A set that was being read as grey is not."""


def gather(
    name: str,
    read: Callable[[int], Pixels],
    count: int,
    size: int,
    show: bool,
    identity: Callable[[], object],
) -> Pixels:
    """Read `count` images in parallel into one array, of one channel if all are grey.

    `identity` returns a JSON value that changes when the images do, for a set that is cached.
    """

    def with_channels(channels: int) -> Pixels:
        chunks = _decoded(name, read, count, (size, size, channels), show)
        shape = (count, size, size, channels)
        return held(lambda: [identity(), size, PIL.__version__], shape, np.uint8, chunks)

    try:
        return with_channels(1)
    except _Colour:  # Nearly always in the first image.
        return with_channels(3)


def _decoded(
    name: str, read: Callable[[int], Pixels], count: int, shape: tuple[int, int, int], show: bool
) -> Chunks:
    failures: dict[int, str] = {}

    def decode(start: int) -> Pixels:
        chunk = np.empty((min(_CHUNK, count - start), *shape), np.uint8)
        for index, place in enumerate(chunk, start):
            try:
                pixels = read(index)
            except UapmlError as error:
                failures[index] = str(error)
                continue
            if pixels.shape[2] > shape[2] and (pixels != pixels[..., :1]).any():
                raise _Colour
            place[:] = pixels[..., : shape[2]]
        return chunk

    threads, starts = torch.get_num_threads(), range(0, count, _CHUNK)
    pool, at_once = ThreadPoolExecutor(threads), threads * _CHUNKS_A_THREAD
    try:
        with bars(show) as progress:
            task = progress.add_task("Reading", total=count)
            for first in range(0, len(starts), at_once):
                for chunk in pool.map(decode, starts[first : first + at_once]):
                    yield chunk
                    progress.advance(task, len(chunk))
    finally:
        pool.shutdown(cancel_futures=True)
    if failures:
        named = [failures[index] for index in sorted(failures)[:_NAMED_FAILURES]]
        raise UapmlError(
            f"{name}: cannot read {len(failures)} of {count} images; remove or convert them:\n  "
            + "\n  ".join(named)
        )


def resized(name: str, pixels: Pixels, size: int, show: bool) -> Pixels:
    """Images [n, H, W, 1 to 4] at `size` and without alpha, as their files would have loaded."""
    if pixels.shape[1:] in ((size, size, 1), (size, size, 3)):
        return pixels
    planes = pixels[..., 0] if pixels.shape[3] == 1 else pixels

    def read(index: int) -> Pixels:
        return to_pixels(Image.fromarray(planes[index]), size)

    def identity() -> object:
        return [pixels.shape, hashlib.sha256(np.ascontiguousarray(pixels).data).hexdigest()]

    return gather(name, read, len(pixels), size, show, identity)
