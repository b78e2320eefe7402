"""inner_step on a GPU, in each of the ways that its tasks are given to thread blocks."""

import pytest
import torch
from op_samples import assert_identical, assert_same, differentiable, inner_arguments, results

from uapml_ext import inner_step, reference

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

# B, N, Q, H, P, C
LAUNCHES = {
    "a-block-each": (4, 25, 75, 64, 64, 5),
    "small-blocks-and-sums-in-pieces": (700, 5, 3, 33, 9, 3),
    "several-blocks-each": (3, 60, 20, 1100, 17, 6),
    "queued-in-a-workspace": (300, 40, 2, 1500, 3, 2),
}


@pytest.fixture(params=LAUNCHES)
def sizes(request):
    return LAUNCHES[request.param]


@pytest.mark.parametrize("sample", [{"head": "means", "merge": "gate"}, {}], ids=["gate", "shift"])
def test_cuda_launches_match_the_twin(sizes, sample):
    arguments = inner_arguments(*sizes, **sample, rates="scalar", padding=0.1, device="cuda")
    assert_same(results(inner_step, arguments), results(reference.inner_step, arguments))


def test_cuda_streams_and_graphs_change_no_bit(sizes):
    arguments = inner_arguments(*sizes, rates="scalar", dtype=torch.float32, device="cuda")
    inputs = list(differentiable(arguments).values())

    def step():
        adapted = inner_step(**arguments)
        loss = adapted.logits.square().sum() + adapted.kl.sum()
        return dict(enumerate((loss.detach(), *torch.autograd.grad(loss, inputs))))

    # A kernel that ignored the stream would read the support set before it is halved.
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
        torch.cuda._sleep(50_000_000)
        arguments["support"].detach().mul_(0.5)
        on_stream = step()
    torch.cuda.current_stream().wait_stream(stream)
    assert_identical(on_stream, step())

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step()
    for _ in range(2):
        arguments["support"].detach().mul_(0.5)
        graph.replay()
        assert_identical(replayed, step())
