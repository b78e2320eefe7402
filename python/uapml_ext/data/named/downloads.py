"""Fetching upstream's files into the cache, and unpacking them.

torchvision's own downloader is not used: it writes in place, keeps a file that fails its checksum,
and falls back from HTTPS to HTTP.
"""

import gzip
import hashlib
import shutil
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http.client import HTTPException, HTTPResponse
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.request import Request as HttpRequest
from urllib.request import urlopen

from filelock import FileLock

from uapml_ext.atomic import replacing
from uapml_ext.data.cache import cache_folder, make_room, writing_cache
from uapml_ext.data.named.listing import Request
from uapml_ext.errors import UapmlError
from uapml_ext.progress import bars

_PATIENCE_SECONDS = 60
_BLOCK = 2**20
# Aircraft, the largest, is under 3 GiB.
_LARGEST_UNPACKED = 2**34
_GZIP_START = b"\x1f\x8b"


class Remote(NamedTuple):
    url: str
    checksum: str | None  # such as "md5:d41d..."; None for a .tar.gz of which none is published

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    def fault(self, path: Path) -> str | None:
        """Why a file is not this one."""
        try:
            with path.open("rb") as file:
                if self.checksum is None:
                    return None if file.read(2) == _GZIP_START else "it is not an archive"
                kind, expected = self.checksum.split(":")
                found = hashlib.file_digest(file, kind).hexdigest()
        except OSError as error:
            return f"it cannot be read: {error.strerror}"
        return None if found == expected else f"its {kind} is {found}, not {expected}"


def downloads_of(name: str) -> Path:
    return cache_folder() / "downloads" / name


def own_copies(place: Path | None, remotes: Sequence[Remote], inside: str) -> dict[Remote, Path]:
    """The files that the user has. `place` is the first of them, or a folder that holds it.

    torchvision keeps a set's archives in the folder `inside` its root.
    """
    if place is None:
        return {}
    folders = (place, place / inside) if place.is_dir() else (place.parent,)
    found = {one: at / one.name for at in folders for one in remotes if (at / one.name).is_file()}
    if place.is_file():
        found[remotes[0]] = place
    if remotes[0] not in found:
        raise UapmlError(
            f"{place} holds no {remotes[0].name}; save {remotes[0].url} there, or give the name "
            "alone to download it"
        )
    return found


def fetch(request: Request, remotes: Sequence[Remote], own: dict[Remote, Path]) -> list[Path]:
    """Each file, checked: the user's own, or an earlier download, or a new one."""
    folder, found = downloads_of(request.name), {}
    for remote, path in own.items():
        if (fault := remote.fault(path)) is None:
            found[remote] = path
        # The user's folder may well hold an unrelated train.txt.
        elif not remote.name.endswith((".txt", ".json")):
            raise UapmlError(f"{path} is not {remote.url}: {fault}; fetch it again")
    if wanted := [remote for remote in remotes if remote not in found]:
        with exclusively(folder):
            missing = [remote for remote in wanted if remote.fault(folder / remote.name)]
            for number, remote in enumerate(missing):
                urls = "".join(f"\n  {one.url}" for one in missing[number:])
                with explained(remote.url, f"try again, or save these files in {folder}:{urls}"):
                    _download(remote, folder / remote.name, request.show)
    return [found.get(remote, folder / remote.name) for remote in remotes]


@contextmanager
def exclusively(folder: Path) -> Iterator[None]:
    """Other processes wait, and then find the files."""
    with writing_cache():
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):
            yield


@contextmanager
def explained(url: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except UapmlError:
        raise
    except (OSError, HTTPException, ValueError) as error:
        raise UapmlError(f"cannot download {url} ({error}); {remedy}") from error


def respond(url: str, first_bytes: int | None = None) -> HTTPResponse:
    headers = {"User-Agent": "uapml_ext"}
    if first_bytes:
        headers["Range"] = f"bytes=0-{first_bytes - 1}"
    return urlopen(HttpRequest(url, headers=headers), timeout=_PATIENCE_SECONDS)


def _download(remote: Remote, path: Path, show: bool) -> None:
    with respond(remote.url) as response, bars(show) as progress:
        size = response.length
        make_room(path.parent, size or 0)
        progress.console.print(f"downloading {remote.url}")
        task = progress.add_task("Megabytes", total=size and size / 1e6)
        with replacing(path) as file:
            while block := response.read(_BLOCK):
                file.write(block)
                progress.advance(task, len(block) / 1e6)
            file.flush()
            if size is not None and file.tell() < size:
                raise ValueError(f"it ended after {file.tell():,} of {size:,} bytes")
            if fault := remote.fault(Path(file.name)):
                raise ValueError(f"what came may be an error page: {fault}")


def unpack(archive: Path, folder: Path) -> None:
    """The plain files of a .tar.gz. Links and paths that lead out of `folder` are left out."""
    total = 0
    try:
        with tarfile.open(archive, "r:gz") as members:
            for member in members:
                path, total = PurePosixPath(member.name), total + member.size
                if total > _LARGEST_UNPACKED:
                    raise tarfile.TarError(f"it holds over {_LARGEST_UNPACKED:,} bytes")
                if member.isfile() and not path.is_absolute() and ".." not in path.parts:
                    (folder / path).parent.mkdir(parents=True, exist_ok=True)
                    source = members.extractfile(member)
                    assert source is not None
                    with (folder / path).open("wb") as file:
                        shutil.copyfileobj(source, file)
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise UapmlError(
            f"cannot unpack {archive} ({error}); delete it and fetch it again"
        ) from error
