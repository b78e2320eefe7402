"""Reading pickles of arrays, lists and dictionaries without running anything that they name.

Not even numpy's constructors are called, since they can be made to take bytes for pointers. The
pickle fills in stand-ins, from which arrays of numbers or text are then made.
"""

import pickle
import re
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

_PLAIN_TYPE = re.compile(r"[<>|=][biufSU]\d+")


class _Dtype:
    def __init__(self, code: str | bytes, *_: object) -> None:
        self._code, self._order = _text(code), "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._order = _text(state[1])

    def values(self, data: bytes) -> NDArray[Any]:
        if not _PLAIN_TYPE.fullmatch(code := self._order + self._code):
            raise pickle.UnpicklingError(f"it holds an array of {code}, not of numbers or text")
        return np.frombuffer(data, code)


class _Array:
    def __init__(self, *_: object) -> None:
        self.values: NDArray[Any] = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, transposed, data = state[-4:]
        self.values = dtype.values(data).reshape(shape, order="F" if transposed else "C")


def _from_buffer(data: bytes, dtype: _Dtype, shape: tuple[int, ...], order: str) -> _Array:
    array = _Array()
    array.__setstate__((shape, dtype, order == "F", data))
    return array


def _text(value: str | bytes) -> str:
    """Python 2's strings arrive as bytes."""
    return value.decode() if isinstance(value, bytes) else str(value)


_STAND_INS: dict[str, Any] = {
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _Array,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": lambda dtype, data: dtype.values(data).item(),
    "numpy.core.numeric._frombuffer": _from_buffer,
    "_codecs.encode": lambda text, _: text.encode("latin1"),
    "collections.defaultdict": lambda *_: {},
    "collections.OrderedDict": lambda items=(): dict(items),
    "builtins.list": None,  # a defaultdict's factory
    "__builtin__.list": None,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        named = f"{module}.{name}".replace("numpy._core.", "numpy.core.")
        if named not in _STAND_INS:
            raise pickle.UnpicklingError(f"it would run {named!r}, and only plain data is read")
        # A new function each time, since a pickle can set attributes on what it is given.
        return lambda *arguments: _STAND_INS[named](*arguments)


def read_pickle(file: IO[bytes]) -> Any:
    """Plain data, whose dictionaries and arrays `as_dict` and `as_array` finish."""
    return _Unpickler(file, encoding="bytes").load()


def as_dict(value: Any) -> dict[str, Any]:
    return {_text(key): held for key, held in value.items()}


def as_array(value: Any) -> NDArray[Any]:
    """An array of a pickle, or its bytes, or a flat list of numbers or text."""
    if isinstance(value, _Array):
        return value.values
    if isinstance(value, bytes):
        return np.frombuffer(value, np.uint8)
    if not all(isinstance(one, int | str | bytes) for one in value):
        raise ValueError("it holds something other than an array")
    return np.array(value)
