import pytest
import torch

from uapml_ext import _C


@pytest.fixture(params=[*_C.instruction_sets(), "cuda"])
def backend(request):
    """The device to test on, with each instruction set that the machine has forced in turn."""
    if request.param == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")
        yield "cuda"
        return
    before = _C.instruction_set()
    _C.set_instruction_set(request.param)
    yield "cpu"
    _C.set_instruction_set(before)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
