"""Calls into the compiled extension."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

# Importing torch first makes its OpenMP runtime the one that the kernels use.
try:
    from uapml_ext import _C
except ImportError as error:
    raise ImportError(
        f"uapml_ext's compiled extension did not load ({error}). Reinstall it with `pip install .`;"
        " until then, uapml_ext.reference has the same functions in plain PyTorch."
    ) from error


def backend_info() -> dict[str, str | list[str]]:
    """What the extension was built for, and what it uses on this machine."""
    return {
        "instruction set": _C.instruction_set(),
        "instruction sets available": _C.instruction_sets(),
        "kernel threads": str(torch.get_num_threads()) if _C.has_threads else "1 (no OpenMP)",
        "CUDA architectures": _C.cuda_architectures or "none (built without nvcc)",
    }


def launch(
    op: str,
    backward: bool,
    inputs: Sequence[Tensor | None],
    settings: Sequence[object],
    others: Iterable[Tensor | None],
) -> None:
    """Run a kernel. `others` ends with the contiguous tensors that it writes."""
    assert inputs[0] is not None
    device = inputs[0].get_device()
    stream = 0 if device < 0 else torch.cuda.current_stream(device).cuda_stream
    arguments = (_capsules(inputs), settings, _capsules(others))
    _C.launch(op, backward, arguments, device, stream, torch.get_num_threads(), _workspace)


def _capsules(tensors: Iterable[Tensor | None]) -> list[object]:
    return [None if tensor is None else to_dlpack(tensor.contiguous()) for tensor in tensors]


_CPU = torch.device("cpu")


def _workspace(size: int, device: int) -> object:
    where = _CPU if device < 0 else torch.device("cuda", device)
    return to_dlpack(torch.empty(size, dtype=torch.uint8, device=where))
