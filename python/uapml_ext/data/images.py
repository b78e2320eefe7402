"""Opening image files, and reading them one after another."""

import io
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

import torch
from PIL import Image, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile
from pillow_heif import register_heif_opener

from uapml_ext.data.image_set import Pixels
from uapml_ext.data.pixels import DECODING, to_pixels
from uapml_ext.errors import UapmlError

register_heif_opener()

# Pillow's other readers are off: some start outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF", "HEIF")
# Some decoders hold the whole file, which in a zip may be a thousand times its packed size.
LARGEST_FILE = 2**30
# Above the 200 million of today's phones, which Pillow's own limit would refuse.
_LARGEST_JPEG = 250_000_000
_JPEG_START = b"\xff\xd8\xff"
# Enough for the next batch to be ready when a network has finished the last.
_READ_AHEAD = 64

ImageSource = str | os.PathLike[str] | Image.Image
Opener = Callable[[], IO[bytes]]


def read_image(source: ImageSource, size: int, *, crop: bool = False) -> Pixels:
    """A file or a PIL image, which is left as it was, as [size, size, 1 or 3] bytes."""
    return _job(source, size, crop)()


def read_images(
    sources: Iterable[ImageSource], size: int, *, crop: bool = False
) -> Iterator[Pixels | UapmlError]:
    """`read_image` of each source, or its error, in order: on threads, in flat memory."""
    return in_order(_job(source, size, crop) for source in sources)


def in_order(jobs: Iterable[Callable[[], Pixels]]) -> Iterator[Pixels | UapmlError]:
    """What each job returns or raises. Threads run a bounded number ahead."""

    def outcome(job: Callable[[], Pixels]) -> Pixels | UapmlError:
        try:
            return job()
        except UapmlError as error:
            return UapmlError(str(error))  # Its traceback would keep the decoded image.

    threads = torch.get_num_threads()
    pool = ThreadPoolExecutor(threads)
    waiting: deque[Future[Pixels | UapmlError]] = deque()
    try:
        for job in jobs:
            waiting.append(pool.submit(outcome, job))
            if len(waiting) > max(_READ_AHEAD, 2 * threads):
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def read_file(
    name: str, open_file: Opener, size: int, *, crop: bool = False, decoding: int = DECODING
) -> Pixels:
    with opened(name, open_file) as image:
        return to_pixels(image, size, crop=crop, decoding=decoding)


@contextmanager
def opened(name: str, open_file: Opener) -> Iterator[Image.Image]:
    """The image in a file. Any failure to read it, here or in the block, names the file."""
    with _naming(name), open_file() as file, _image_in(file) as image:
        yield image


def open_path(path: Path, largest: int = LARGEST_FILE) -> IO[bytes]:
    check_file_size(path.stat().st_size, largest)
    if not path.is_file():  # Opening a pipe would wait for ever.
        raise ValueError("not a file")
    return path.open("rb")


def check_file_size(size: int, largest: int) -> None:
    if size > largest:
        raise ValueError(f"it has {size:,} bytes, and the limit is {largest:,}")


def _image_in(file: IO[bytes]) -> Image.Image:
    start = file.read(len(_JPEG_START))
    file.seek(0)
    if start != _JPEG_START:
        return Image.open(file, formats=FORMATS)
    image = JpegImageFile(file)
    if image.width * image.height > _LARGEST_JPEG:
        raise ValueError(f"it has {image.size} pixels, and the limit is {_LARGEST_JPEG:,} in all")
    return image


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise UapmlError(f"{name} (not a {', '.join(FORMATS)} image)") from None
    except Exception as error:  # Decoders and archives raise many kinds on damaged bytes.
        cause = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
        raise UapmlError(f"{name} ({cause})") from error


def _job(source: ImageSource, size: int, crop: bool) -> Callable[[], Pixels]:
    """What reads a source on any thread. A PIL image's file is touched only on this one."""
    if not isinstance(source, Image.Image):
        path = Path(source)
        return partial(read_file, str(path), partial(open_path, path), size, crop=crop)
    name = str(getattr(source, "filename", "") or "a PIL image")
    try:
        with _naming(name):
            if (file := _undecoded(source)) is not None:
                file.seek(0)
                return partial(read_file, name, partial(io.BytesIO, file.read()), size, crop=crop)
            source.load()
    except UapmlError as error:
        return partial(_fail, error)

    def read() -> Pixels:
        with _naming(name):
            return to_pixels(source, size, crop=crop)

    return read


def _undecoded(image: Image.Image) -> IO[bytes] | None:
    """The file of an image that has only been opened, which reads faster than the image loads."""
    untouched = getattr(image, "tile", None) and not getattr(image, "decoderconfig", None)
    if untouched and image.format in (*FORMATS, "MPO") and image.tell() == 0:
        return getattr(image, "fp", None)
    return None


def _fail(error: UapmlError) -> Pixels:
    raise error
