"""Calls into the compiled extension."""

from importlib.metadata import distributions
from importlib.util import find_spec

import torch

from uapml_ext.errors import UapmlError


class ExtensionError(UapmlError, ImportError):
    """The compiled extension is missing or does not load."""


def _left_out_on_purpose() -> bool:
    """Only `-Cwheel.cmake=false` builds a pure wheel. A failed build or a lost file never does."""
    if find_spec("uapml_ext._C"):
        return False
    installed = next(iter(distributions(name="uapml_ext")), None)
    return installed is not None and "Root-Is-Purelib: true" in (installed.read_text("WHEEL") or "")


# Importing torch first makes its OpenMP runtime the one that the kernels use.
try:
    import uapml_ext._C as _C

    HAS_KERNELS = True
except ImportError as error:
    HAS_KERNELS = False
    if not _left_out_on_purpose():
        raise ExtensionError(
            f"uapml_ext's compiled extension did not load ({error}). Reinstall it with "
            "`pip install .`, or without a compiler with `pip install . -Cwheel.cmake=false`. "
            "uapml_ext.reference has the same functions in plain PyTorch."
        ) from error

_EXCHANGE_TABLE = torch.Tensor.__dlpack_c_exchange_api__
# Any other subclass of Tensor may have to see each op.
PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


def backend_info() -> dict[str, str | list[str]]:
    """What the extension was built for, and what it uses on this machine."""
    if not HAS_KERNELS:
        return {
            "kernels": "none (installed without a compiler); the slower reference runs every op"
        }
    return {
        "kernels": "compiled",
        "instruction set": _C.instruction_set(),
        "instruction sets available": _C.instruction_sets(),
        "kernel threads": str(torch.get_num_threads()) if _C.has_threads else "1 (no OpenMP)",
        "CUDA architectures": _C.cuda_architectures or "none (built without nvcc)",
    }


def launch(op: str, backward: bool, arguments: tuple[object, ...]) -> None:
    """Run a kernel on its tensors' device. Those that it writes must be contiguous."""
    _C.launch(op, backward, arguments, torch.get_num_threads(), _EXCHANGE_TABLE)


def describe(values: tuple[object, ...]) -> bytes | None:
    """A key that tells values apart by all but their tensors' contents and strides.

    None unless each is a plain tensor, a Python number, a string, None or a tuple of these, and
    always None without the extension.
    """
    return _C.describe(values, PLAIN_TENSORS, _EXCHANGE_TABLE) if HAS_KERNELS else None
