"""Arrays that are computed once and kept on disk as .npy files."""

import hashlib
import json
import math
import os
import shutil
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import DTypeLike, NDArray

from uapml_ext.atomic import replacing
from uapml_ext.errors import UapmlError

# A larger array is memory-mapped. The system then holds as much of it as fits, once for all the
# processes that use it, so nothing here needs to know the size of the memory.
LARGE_BYTES = 2**30
# Raise it when a release computes other values for the same key.
_REVISION = 1
_REMEDY = "set UAPML_CACHE to another folder"

Chunks = Generator[NDArray[Any], None, None]


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "uapml_ext")
    return Path(os.environ.get("UAPML_CACHE") or default).expanduser()


def is_large(size: int) -> bool:
    return size > LARGE_BYTES


def cached(
    kind: str, key: object, shape: tuple[int, ...], dtype: DTypeLike, chunks: Chunks
) -> NDArray[Any]:
    """The array stored under `key`, a JSON value. `chunks` gives its rows if there is none yet."""
    digest = hashlib.sha256(json.dumps([_REVISION, key]).encode()).hexdigest()
    path = cache_folder() / kind / f"{digest}.npy"
    if (found := _read(path)) is not None:
        return found
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Other processes wait here, and then find the array.
        with FileLock(path.with_suffix(".lock")), closing(chunks):
            if _read(path) is None:
                _write(path, shape, np.dtype(dtype), chunks)
    except OSError as error:
        raise UapmlError(f"cannot write to the cache ({error}); {_REMEDY}") from error
    found = _read(path)
    assert found is not None
    return found


def held(
    key: Callable[[], object], shape: tuple[int, ...], dtype: DTypeLike, chunks: Chunks
) -> NDArray[Any]:
    """Images, given a few at a time, as one array: in memory, or mapped from the cache if large."""
    if is_large(math.prod(shape) * np.dtype(dtype).itemsize):
        return cached("images", key(), shape, dtype, chunks)
    array, start = np.empty(shape, dtype), 0
    for chunk in chunks:
        array[start : start + len(chunk)] = chunk
        start += len(chunk)
    return array


def _read(path: Path) -> NDArray[Any] | None:
    # An entry that is missing or cut short is computed again.
    with suppress(OSError, ValueError, EOFError):
        array = np.load(path, mmap_mode="r", allow_pickle=False)
        return np.asarray(array) if is_large(array.nbytes) else np.array(array)
    return None


def _write(path: Path, shape: tuple[int, ...], dtype: np.dtype[Any], chunks: Chunks) -> None:
    size, free = math.prod(shape) * dtype.itemsize, shutil.disk_usage(path.parent).free
    if size > free:
        raise UapmlError(
            f"the cache needs {size / 2**30:.1f} GiB but {path.parent} has {free / 2**30:.1f} "
            f"free; use fewer or smaller images, or {_REMEDY}"
        )
    # Written in order, not through a map, where a full disk would kill the process.
    with replacing(path) as file:
        header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        for chunk in chunks:
            file.write(np.ascontiguousarray(chunk, dtype).data)
