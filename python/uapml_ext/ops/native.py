"""Calls into the compiled extension."""

import torch

# Importing torch first makes its OpenMP runtime the one that the kernels use.
try:
    from uapml_ext import _C
except ImportError as error:
    raise ImportError(
        f"uapml_ext's compiled extension did not load ({error}). Reinstall it with `pip install .`;"
        " until then, uapml_ext.reference has the same functions in plain PyTorch."
    ) from error

_EXCHANGE_TABLE = torch.Tensor.__dlpack_c_exchange_api__
# Any other subclass of Tensor may have to see each op.
PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


def backend_info() -> dict[str, str | list[str]]:
    """What the extension was built for, and what it uses on this machine."""
    return {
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

    None unless each is a plain tensor, a Python number, a string, None or a tuple of these.
    """
    return _C.describe(values, PLAIN_TENSORS, _EXCHANGE_TABLE)
