"""cosine_search and task_search."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from op_samples import allocated_bytes, assert_identical, inner_arguments
from torch.nn.functional import cosine_similarity

from uapml_ext import reference
from uapml_ext.ops import cosine_search, inner_step, task_search

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
merges = pytest.mark.parametrize("merge", ["shift", "gate"])
both = pytest.mark.parametrize(
    "op", [cosine_search, reference.cosine_search], ids=["kernel", "twin"]
)


def normal(*shape, dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).to(device, dtype)


def task_arguments(T=50, merge="shift", **sizes):
    inner = inner_arguments(**sizes, prompt="per-task")
    names = ("support", "labels", "prompt", "prompt_weight", "head_weight", "head_bias")
    prompt = inner["prompt"]
    memory = normal(T, prompt.shape[1], dtype=prompt.dtype, device=prompt.device)
    return {name: inner[name] for name in names} | {"memory": memory, "merge": merge}


def assert_same_ranking(op, twin, arguments, stored, k):
    """Near ties may fall either way, so each index is judged by the twin's score for it."""
    similarity, index = op(**arguments, k=k)
    scores, order = twin(**arguments, k=max(stored, k))
    options = {"atol": 1e-5 if scores.dtype is torch.float32 else 1e-12, "rtol": 0}
    torch.testing.assert_close(similarity, scores[:, :k], **options)
    found, rest = index[:, :stored], index[:, stored:]
    by_index = scores[:, :stored].gather(1, order[:, :stored].argsort())
    torch.testing.assert_close(by_index.gather(1, found), similarity[:, :stored], **options)
    assert all(len(set(row)) == len(row) for row in found.tolist())
    assert (rest == -1).all()


@dtypes
@given(
    tasks=st.integers(0, 70),
    stored=st.integers(0, 700),
    size=st.integers(0, 140),
    k=st.sampled_from([1, 2, 9, 300]),
    per_task=st.booleans(),
)
def test_cosine_search(backend, dtype, tasks, stored, size, k, per_task):
    options = {"dtype": dtype, "device": backend}
    arguments = {
        "outputs": normal(tasks, size, **options),
        "candidates": normal(*[tasks] * per_task, stored, size, **options),
    }
    assert_same_ranking(cosine_search, reference.cosine_search, arguments, stored, k)


@dtypes
@given(
    sizes=st.fixed_dictionaries(
        {
            "B": st.integers(0, 5),
            "N": st.integers(0, 20),
            "H": st.integers(0, 140),
            "P": st.integers(0, 20),
            "C": st.integers(1, 30),
            "T": st.integers(0, 300),
            "head": st.sampled_from(["shared", "per-task"]),
            "padding": st.sampled_from([0.0, 0.4, 1.0]),
            "merge": st.sampled_from(["shift", "gate"]),
        }
    ),
    k=st.sampled_from([1, 5, 200]),
)
def test_task_search(backend, dtype, sizes, k):
    arguments = task_arguments(**sizes, dtype=dtype, device=backend)
    assert_same_ranking(task_search, reference.task_search, arguments, sizes["T"], k)


@needs_gpu
@dtypes
@pytest.mark.parametrize(
    ("tasks", "stored", "size", "k"),
    [(3, 300_001, 3, 2), (13, 70_001, 37, 3), (70, 12_001, 9, 40), (2, 50, 5000, 60)],
)
def test_cosine_search_that_fills_a_gpu(dtype, tasks, stored, size, k):
    options = {"dtype": dtype, "device": "cuda"}
    arguments = {
        "outputs": normal(tasks, size, **options),
        "candidates": normal(stored + 1, size, **options)[1:],  # off any alignment
    }
    assert_same_ranking(cosine_search, reference.cosine_search, arguments, stored, k)


@needs_gpu
@dtypes
@merges
@pytest.mark.parametrize(
    "sizes",
    [
        {"B": 2, "N": 6, "H": 5, "P": 3, "C": 3, "T": 110_001},
        {"B": 37, "N": 4, "H": 9, "P": 5, "C": 7, "T": 4000},
        {"B": 2, "N": 3, "H": 700, "P": 500, "C": 45, "T": 150},  # past shared memory
    ],
    ids=["stored", "tasks", "wide"],
)
def test_task_search_that_fills_a_gpu(dtype, merge, sizes):
    arguments = task_arguments(**sizes, merge=merge, padding=0.2, dtype=dtype, device="cuda")
    assert_same_ranking(task_search, reference.task_search, arguments, sizes["T"], 4)


@merges
def test_task_search_ranks_the_probabilities_of_inner_step(device, merge):
    arguments = task_arguments(T=9, merge=merge, device=device)
    memory, own = arguments.pop("memory"), arguments.pop("prompt")

    def probabilities(prompt):
        adapted = inner_step(
            **arguments, query=arguments["support"], prompt=prompt, steps=0, prompt_lr=0
        )
        return adapted.logits.softmax(2).flatten(1)

    cosines = torch.stack(
        [cosine_similarity(probabilities(own), probabilities(s)) for s in memory], 1
    )
    found = task_search(**arguments, prompt=own, memory=memory, k=4)
    torch.testing.assert_close(found, tuple(cosines.topk(4)))
    assert not found[0].requires_grad


@pytest.mark.parametrize("tasks", [1, 5, 17])
def test_equal_candidates_come_in_order(backend, tasks):
    candidates = normal(1, 37, device=backend).repeat(1003, 1)
    _, index = cosine_search(normal(tasks, 37, device=backend), candidates, k=1003)
    assert index.tolist() == [list(range(1003))] * tasks


@merges
def test_equal_prompts_come_in_order(backend, merge):
    arguments = task_arguments(T=1, merge=merge, N=11, H=70, dtype=torch.float32, device=backend)
    _, index = task_search(**arguments | {"memory": arguments["memory"].repeat(333, 1)}, k=333)
    assert index.tolist() == [list(range(333))] * 2


@both
@pytest.mark.parametrize("tasks", [1, 8])
def test_zero_nan_and_missing_candidates(backend, op, tasks):
    rows = [[math.nan, 1], [-2, 0], [0, 0], [3, 0], [1e30, 0]]
    candidates = torch.tensor(rows, device=backend)

    def search(output, candidates=candidates):
        similarity, index = op(torch.tensor([output] * tasks, device=backend), candidates, k=6)
        return str(similarity[-1].tolist()), index[-1].tolist()

    assert search([1.0, 0]) == ("[1.0, 0.0, -1.0, nan, nan, -inf]", [3, 2, 1, 0, 4, -1])
    assert search([0.0, 0])[1] == [1, 2, 3, 0, 4, -1]
    assert search([math.nan, 0]) == ("[nan, nan, nan, nan, nan, -inf]", [0, 1, 2, 3, 4, -1])
    assert search([1.0, 0], candidates[:0]) == (str([-math.inf] * 6), [-1] * 6)


@merges
def test_a_nan_prompt_ranks_last_and_padding_is_never_read(device, merge):
    arguments = task_arguments(T=5, merge=merge, padding=0.5, device=device)
    arguments["support"].detach()[arguments["labels"] == -100] = math.nan
    arguments["memory"][1, 0] = math.nan
    similarity, index = task_search(**arguments, k=5)
    assert similarity[:, :4].isfinite().all()
    assert similarity[:, 4].isnan().all()
    assert (index[:, 4] == 1).all()


@merges
@pytest.mark.parametrize("absent", [0, 2])
def test_a_head_with_an_absent_class(device, merge, absent):
    arguments = task_arguments(merge=merge, dtype=torch.float32, device=device) | {"labels": None}
    arguments["head_bias"].detach()[absent] = -1e30
    assert_same_ranking(task_search, reference.task_search, arguments, 50, 3)


def test_a_single_task_strides_and_half_precision(device):
    arguments = task_arguments(dtype=torch.float32, device=device)
    one = {name: arguments[name][1] for name in ("support", "labels", "prompt")}
    assert_identical(task_search(**arguments | one), [x[1] for x in task_search(**arguments)])
    outputs, candidates = normal(3, 8, device=device), normal(8, 40, device=device).bfloat16().T
    expected = cosine_search(outputs, candidates.float().contiguous(), 2)
    assert_identical(cosine_search(outputs[2], candidates, 2), [x[2] for x in expected])


@merges
@pytest.mark.parametrize("stored", [200, 5000])
def test_the_number_of_threads_changes_no_bit(set_threads, merge, stored):
    arguments = task_arguments(T=stored, merge=merge, dtype=torch.float32)
    found = []
    for threads in (1, 4):
        set_threads(threads)
        found.append(
            (task_search(**arguments, k=7), cosine_search(normal(20, 30), normal(stored, 30), 7))
        )
    assert_identical(*found)


@merges
def test_working_memory_does_not_grow_with_the_stored_tasks(set_threads, merge):
    set_threads(2)
    small, large = (task_arguments(T=stored, merge=merge) for stored in (2000, 100_000))
    assert allocated_bytes(task_search, small) == allocated_bytes(task_search, large)


@needs_gpu
@merges
def test_a_cuda_graph_repeats_every_bit(merge):
    arguments = task_arguments(T=20_000, merge=merge, dtype=torch.float32, device="cuda")

    def search():
        cosines = cosine_search(arguments["prompt"], arguments["memory"], 5)
        return *task_search(**arguments, k=5), *cosines

    search()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = search()
    for _ in range(3):
        arguments["memory"].normal_()
        graph.replay()
        assert_identical(replayed, search())


def test_compiles_to_one_graph(device):
    arguments = task_arguments(device=device)
    pair = {"outputs": arguments["prompt"], "candidates": arguments["memory"], "k": 3}
    for op, given_arguments in ((task_search, arguments), (cosine_search, pair)):
        found = torch.compile(op, fullgraph=True, backend="aot_eager")(**given_arguments)
        assert_identical(found, op(**given_arguments))
        assert not found[0].requires_grad
    outputs, candidates = normal(3, 8, device=device), normal(20, 8, device=device)
    torch.library.opcheck(torch.ops.uapml_ext.cosine_search, (outputs, candidates, 3, False))


def test_a_repeated_call_is_converted_again():
    outputs, candidates = normal(3, 8), normal(40, 8)
    for arguments in (
        (outputs, candidates),
        (outputs[0], candidates),
        (outputs, candidates.half()),
    ):
        assert_identical(cosine_search(*arguments), cosine_search(*arguments))


def test_wrong_arguments_are_named():
    cosine_search(normal(2, 3), normal(5, 3))
    with pytest.raises(ValueError, match=r"cosine_search: candidates has shape \(5, 4\).*\(5, 3\)"):
        cosine_search(normal(2, 3), normal(5, 4))
    with pytest.raises(ValueError, match="k is 0"):
        cosine_search(normal(2, 3), normal(5, 3), k=0)
    with pytest.raises(ValueError, match=r"task_search: memory has shape \(5, 4\).*\(5, 3\)"):
        task_search(**task_arguments() | {"memory": normal(5, 4).double()})
