"""Data sets that are image files, in a folder or a zip."""

import os
import statistics
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from uapml_ext.data.image_set import ImageSet, Pixels
from uapml_ext.data.images import gather, opened, to_pixels
from uapml_ext.data.layout import is_junk, read_layout
from uapml_ext.errors import UapmlError

_SIZE_SAMPLE = 32
_UTF8_FLAG = 0x800


class ImageFiles:
    """A folder or zip whose files are listed, but not yet decoded. Nothing is ever extracted."""

    def __init__(self, path: Path, resources: ExitStack) -> None:
        self.path = path
        self._openers: dict[str, Callable[[], IO[bytes]]]
        if path.is_dir():
            self.name = path.name
            self._openers = {
                file.relative_to(path).as_posix(): partial(_open_bytes, file)
                for file in _walk(path)
            }
        else:
            self.name = path.stem
            archive = resources.enter_context(open_zip(path))
            self._openers = {
                _member_name(info): partial(archive.open, info)
                for info in archive.infolist()
                if not info.is_dir()
            }
        self._layout = read_layout(str(path), self._openers)

    def own_size(self) -> int:
        """The median longer side of a sample of the images."""
        files, sides = self._layout.files, []
        for file in files[:: max(1, len(files) // _SIZE_SAMPLE)]:
            # `load` names every unreadable file at once.
            with suppress(UapmlError), opened(file, self._openers[file]) as image:
                sides.append(max(image.size))
        return statistics.median_high(sides or [1])

    def load(self, size: int, show: bool) -> ImageSet:
        files, labels, class_names, class_split = self._layout

        def read(index: int) -> Pixels:
            with opened(files[index], self._openers[files[index]]) as image:
                return to_pixels(image, size)

        images = gather(str(self.path), read, len(files), size, show, self._identity)
        return ImageSet(self.name, images, np.array(labels), class_names, class_split, self.path)

    def _identity(self) -> object:
        if not self.path.is_dir():
            return stamp(self.path)
        return [stamp(self.path / file) for file in self._layout.files]


def stamp(path: Path) -> object:
    """What changes when a file does, found without reading it."""
    status = path.stat()
    return [str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def open_zip(path: Path) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(path)
    except zipfile.BadZipFile:
        raise UapmlError(
            f"{path} is not a folder, a zip or an .npz file, or it is cut short; "
            "unpack it or fetch it again"
        ) from None


def _open_bytes(path: Path) -> IO[bytes]:
    return path.open("rb")


def _member_name(info: zipfile.ZipInfo) -> str:
    name = info.filename.replace("\\", "/")
    if not info.flag_bits & _UTF8_FLAG:
        # macOS writes UTF-8 names without saying so.
        with suppress(UnicodeError):
            return name.encode("cp437").decode()
    return name


def _walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Every file, through links too, since splits are often made of them."""
    real = folder.resolve()
    if real in above:
        return
    with os.scandir(folder) as scan:
        entries = [entry for entry in scan if not is_junk(entry.name)]
    for entry in entries:
        if entry.is_dir():
            yield from _walk(folder / entry.name, (*above, real))
        else:
            yield folder / entry.name
