"""Data sets that are image files, in a folder or a zip."""

import hashlib
import json
import os
import statistics
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from uapml_ext.data.gather import gather
from uapml_ext.data.image_set import ImageSet, Pixels
from uapml_ext.data.images import (
    LARGEST_FILE,
    Opener,
    check_file_size,
    in_order,
    open_path,
    opened,
    read_file,
)
from uapml_ext.data.layout import is_image, is_junk, read_layout, unread_images
from uapml_ext.data.pixels import DECODING
from uapml_ext.errors import UapmlError
from uapml_ext.progress import bars

_SIZE_SAMPLE = 32
_UTF8_FLAG = 0x800


class ImageFiles:
    """A folder or zip whose files are listed, but not yet decoded. Nothing is ever extracted."""

    def __init__(self, path: Path, resources: ExitStack) -> None:
        self.path, self.name = path, path.name if path.is_dir() else path.stem
        self._openers = files_in(path, resources, LARGEST_FILE)
        self.layout = read_layout(str(path), self._openers)

    def own_size(self) -> int:
        """The median longer side of a sample of the images."""
        files, sides = self.layout.files, []
        for file in files[:: max(1, len(files) // _SIZE_SAMPLE)]:
            # `load` names every unreadable file at once.
            with suppress(UapmlError), opened(file, self._openers[file]) as image:
                sides.append(max(image.size))
        return statistics.median_high(sides or [1])

    def read(
        self, index: int, size: int, *, crop: bool = False, decoding: int = DECODING
    ) -> Pixels:
        """The image `layout.files[index]`."""
        file = self.layout.files[index]
        return read_file(file, self._openers[file], size, crop=crop, decoding=decoding)

    def pixels(
        self, size: int, indices: Iterable[int], *, crop: bool = False
    ) -> Iterator[Pixels | UapmlError]:
        """`read` of each index, or its error, in order: on threads, in flat memory."""
        return in_order(partial(self.read, index, size, crop=crop) for index in indices)

    def load(self, size: int, show: bool, decoding: int = DECODING) -> ImageSet:
        files, labels, class_names, class_split = self.layout
        note_surprises(self.path, self._openers, show)
        read = partial(self.read, size=size, decoding=decoding)
        images = gather(
            str(self.path), read, len(files), size, show, lambda: [self._identity(), decoding]
        )
        return ImageSet(self.name, images, np.array(labels), class_names, class_split, self.path)

    def _identity(self) -> object:
        if not self.path.is_dir():
            return [stamp(self.path), self.layout.files]
        return [stamp(self.path / file) for file in self.layout.files]


def files_in(path: Path, resources: ExitStack, largest: int) -> dict[str, Opener]:
    """What opens each file of a folder or zip, by its path there, with forward slashes."""
    if path.is_dir():
        return {
            file.relative_to(path).as_posix(): partial(open_path, file, largest)
            for file in _walk(path)
        }
    archive = resources.enter_context(open_zip(path))
    members = (info for info in archive.infolist() if not info.is_dir())
    return {_member_name(info): partial(_open_member, archive, info, largest) for info in members}


def note_surprises(path: Path, files: Iterable[str], show: bool) -> None:
    """Say which of `files_in(path)` are passed over, or may be misnamed."""
    console = bars(show).console
    if unread := unread_images(files):
        console.print(
            f"{path}: passing over {len(unread)} images in formats that are not read, "
            f"such as {unread[0]!r}; save them as JPEG or PNG to use them"
        )
    if not path.is_dir():
        with open_zip(path) as archive:
            guessed = [info.filename for info in archive.infolist() if _utf8_name(info) is None]
        if guessed:
            console.print(
                f"{path}: {len(guessed)} names are in a code page that the zip does not state, and "
                f"are read like {guessed[0]!r}; if that is garbled, unpack the zip on the computer "
                "that made it, and name the folder"
            )


def image_files(folder: Path) -> Iterator[Path | UapmlError]:
    """The images under a folder, by name, as they are needed. Errors name what is out of reach."""
    for found in _entries(folder):
        if isinstance(found, OSError):
            yield UapmlError(f"{found.filename} ({found.strerror})")
        elif is_image(found.name):
            yield found
        elif unread_images([found.name]) and not _has_jpeg(found):
            yield UapmlError(f"{found} (its format is not read; save it as JPEG or PNG)")


def _has_jpeg(raw: Path) -> bool:
    """Cameras often save each picture in both forms."""
    return any(raw.with_suffix(suffix).exists() for suffix in (".jpg", ".JPG"))


def stamp(path: Path) -> object:
    """What changes when a file does, found without reading it."""
    try:
        status = path.stat()
    except OSError:  # Reading it says why.
        return [str(path)]
    return [str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def stamps(path: Path) -> object:
    """What changes when a file, or anything in a folder, does."""
    files = _walk(path) if path.is_dir() else [path]
    return hashlib.sha256(json.dumps([stamp(file) for file in files]).encode()).hexdigest()


def open_zip(path: Path) -> zipfile.ZipFile:
    try:
        if path.is_file():
            return zipfile.ZipFile(path)
    except OSError as error:
        raise UapmlError(f"cannot read {path}: {error.strerror or error}") from error
    except (zipfile.BadZipFile, NotImplementedError, UnicodeError):
        pass
    raise UapmlError(
        f"{path} is not a folder, a zip or an .npz file, or it is cut short; "
        "unpack it or fetch it again"
    )


def _open_member(archive: zipfile.ZipFile, info: zipfile.ZipInfo, largest: int) -> IO[bytes]:
    check_file_size(info.file_size, largest)
    return archive.open(info)


def _member_name(info: zipfile.ZipInfo) -> str:
    return (_utf8_name(info) or info.filename).replace("\\", "/")


def _utf8_name(info: zipfile.ZipInfo) -> str | None:
    """None for a name in a Windows code page, which zipfile takes for the American one."""
    if info.flag_bits & _UTF8_FLAG:
        return info.filename
    try:  # macOS writes UTF-8 names without saying so.
        return info.filename.encode("cp437").decode()
    except UnicodeEncodeError:  # From Python 3.12, zipfile reads the Unicode that some tools add.
        return info.filename
    except UnicodeDecodeError:
        return None


def _walk(folder: Path) -> Iterator[Path]:
    for found in _entries(folder):
        if isinstance(found, OSError):
            raise UapmlError(f"cannot read {found.filename}: {found.strerror}") from found
        yield found


def _entries(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path | OSError]:
    """Every file, through links too, since splits are often made of them."""
    real = folder.resolve()
    if real in above:
        return
    try:
        with os.scandir(folder) as scan:
            entries = sorted((e.name, e.is_dir()) for e in scan if not is_junk(e.name))
    except OSError as error:
        yield error
        return
    for name, is_folder in entries:
        if is_folder:
            yield from _entries(folder / name, (*above, real))
        else:
            yield folder / name
