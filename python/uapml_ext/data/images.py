"""Turning images as people save them into square arrays of bytes."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import IO

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError

from uapml_ext.data.image_set import Pixels
from uapml_ext.errors import UapmlError
from uapml_ext.progress import bars

# Pillow's other readers are off: some start outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM")
MAX_BYTES = 32 * 2**30

_CHUNK = 64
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


def gather(name: str, read: Callable[[int], Pixels], count: int, size: int, show: bool) -> Pixels:
    """Read `count` images in parallel into one array, of one channel if all are grey."""
    check_fits(name, count * size * size * 3)
    pixels = np.empty((count, size, size, 3), np.uint8)
    failures: dict[int, str] = {}

    def fill(start: int) -> bool:
        for index in range(start, min(start + _CHUNK, count)):
            try:
                pixels[index] = read(index)
            except UapmlError as error:
                failures[index] = str(error)
        chunk = pixels[start : start + _CHUNK]
        return bool((chunk == chunk[..., :1]).all())

    starts = range(0, count, _CHUNK)
    pool = ThreadPoolExecutor(torch.get_num_threads())
    try:
        with bars(show) as progress:
            grey = list(progress.track(pool.map(fill, starts), len(starts), description="Reading"))
    finally:
        pool.shutdown(cancel_futures=True)
    if failures:
        named = [failures[index] for index in sorted(failures)[:_NAMED_FAILURES]]
        raise UapmlError(
            f"{name}: cannot read {len(failures)} of {count} images; remove or convert them:\n  "
            + "\n  ".join(named)
        )
    return pixels[..., :1].copy() if all(grey) else pixels


def resized(name: str, pixels: Pixels, size: int, show: bool) -> Pixels:
    """Images [n, H, W, 1 to 4] at `size` and without alpha, as their files would have loaded."""
    if pixels.shape[1:] in ((size, size, 1), (size, size, 3)):
        return pixels
    planes = pixels[..., 0] if pixels.shape[3] == 1 else pixels
    return gather(
        name, lambda i: to_pixels(Image.fromarray(planes[i]), size), len(pixels), size, show
    )


def check_fits(name: str, size: int) -> None:
    if size > MAX_BYTES:
        raise UapmlError(
            f"{name} needs {size / 2**30:.0f} GiB of memory, over the limit of "
            f"{MAX_BYTES // 2**30} GiB; use fewer or smaller images"
        )
