"""Tensors of more than 2^31 elements. Needs 10 GB, so only scripts/slow_check names this file.

An input is zeros but for its last rows, which lie past element 2^31. Pages of zeros that are only
read take no memory, so each test pays for one large output at most.
"""

import numpy as np
import pytest
import torch
from op_calls import arguments_for, outcome
from op_samples import assert_same, differentiable, present
from torch.autograd.graph import get_gradient_edge

from uapml_ext import ops, reference

LIMIT = 2**31


def after_zeros(last, rows):
    """`rows` rows, laid out like `last` and ending in it."""
    size = rows * last[0].numel()
    if last.is_cpu:
        flat = torch.from_numpy(np.zeros(size, last.detach().numpy().dtype))
    else:
        flat = last.new_zeros(size)
    whole = flat.as_strided((rows, *last.shape[1:]), last.stride())
    whole[-len(last) :] = last.detach()
    return whole.requires_grad_(last.requires_grad)


# The op, its sizes, the arguments that have a row for each item, those that get no gradient, and
# the elements of a row in the largest tensor.
CASES = {
    "inner_step inputs": (
        "inner_step",
        {"N": 512, "H": 512, "C": 2},
        ["support", "labels", "query", "noise"],
        ["query"],
        512 * 512,
    ),
    "inner_step tape": (
        "inner_step",
        {"N": 2, "H": 512, "C": 8},
        ["support", "labels", "query", "noise"],
        ["support", "query", "head_weight"],
        100 * (3 * 8 + 2) * 512,
    ),
    "sample_prompt": ("sample_prompt", {"P": 4096}, ["noise"], ["noise"], 4096),
    "modulated_update": (
        "modulated_update",
        {"P": 4096},
        ["prompt", "grad"],
        ["prompt", "grad"],
        4096,
    ),
    "norm_pool": ("norm_pool", {"N": 2, "P": 2, "H": 256, "variant": 1}, ["x"], [], 9 * 256),
    "conv_norm_pool": (
        "conv_norm_pool",
        {"N": 31, "P": 31, "C": 1, "H": 64, "variant": 1},
        ["images"],
        [],
        32 * 32 * 64,
    ),
    "conv3x3 input": ("conv3x3", {"N": 31, "P": 31, "C": 64, "H": 1}, ["x"], [], 32 * 32 * 64),
    "conv3x3 output": ("conv3x3", {"N": 31, "P": 31, "C": 1, "H": 64}, ["x"], [], 32 * 32 * 64),
}


@pytest.mark.parametrize("case", CASES)
def test_the_last_rows_get_the_results_that_they_get_alone(device, case, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    name, sizes, batched, constant, row_size = CASES[case]
    small = arguments_for(name, **sizes, dtype=torch.float32, device=device)
    if name == "inner_step":
        small |= {"steps": 100 if "tape" in case else 1, "lr": 1e-3, "prompt_lr": 1e-3}
    if "x" in small:
        small["x"] = small["x"].detach().to(memory_format=torch.channels_last).requires_grad_()
    small |= {key: small[key].detach() for key in constant}
    rows = LIMIT // row_size + 3
    large = small | {key: after_zeros(small[key], rows) for key in batched}
    if "tasks" in large:
        large["tasks"] = rows

    outputs, expected = present(getattr(ops, name)(**large)), getattr(reference, name)(**small)
    found = {f"output {i}": y[-2:].detach().clone() for i, y in enumerate(outputs)}
    wanted = {f"output {i}": y.detach() for i, y in enumerate(present(expected))}
    edges = [get_gradient_edge(y) for y in outputs]
    if "tape" in case:
        assert max(x.numel() for x in edges[0].node.saved_tensors if x is not None) > LIMIT
    del outputs

    upstream = [y.sin() for y in found.values()]
    inputs = differentiable(large)
    gradients = torch.autograd.grad(
        edges, list(inputs.values()), [after_zeros(g, rows) for g in upstream]
    )
    found |= {k: g[-2:] if k in batched else g for k, g in zip(inputs, gradients, strict=True)}
    twins = torch.autograd.grad(
        present(expected), [small[k] for k in inputs], upstream, materialize_grads=True
    )
    assert_same(found, wanted | dict(zip(inputs, twins, strict=True)), 1e-3)


def test_batch_statistics_count_every_pixel(device):
    arguments = arguments_for("norm_pool", N=31, P=31, H=64, dtype=torch.float32, device=device)
    last = arguments["x"].detach().to(memory_format=torch.channels_last)
    rows = LIMIT // last[0].numel() + 3
    with torch.no_grad():
        ops.norm_pool(**arguments | {"x": after_zeros(last, rows)}, momentum=1.0)
    share = len(last) / rows
    assert_same(
        {"mean": arguments["running_mean"] / share, "variance": arguments["running_var"] / share},
        {"mean": last.mean((0, 2, 3)), "variance": last.square().mean((0, 2, 3))},
        1e-3,
    )


@pytest.mark.parametrize(("tasks", "size"), [(1, 1), (1, 256), (20, 256)])
def test_cosine_search_finds_the_last_candidate(device, tasks, size):
    outputs = torch.ones(tasks, size, device=device)
    rows = LIMIT // size + 3
    similarity, index = ops.cosine_search(outputs, after_zeros(outputs[:1], rows), k=2)
    assert index.tolist() == [[rows - 1, 0]] * tasks
    torch.testing.assert_close(similarity.cpu(), torch.tensor([[1.0, 0.0]] * tasks))


@pytest.mark.parametrize("variant", [0, 1], ids=["shift", "gate"])
def test_task_search_finds_the_last_prompts(device, variant):
    arguments = arguments_for(
        "task_search", N=3, H=4, P=1024, variant=variant, dtype=torch.float32, device=device
    )
    rows = LIMIT // 1024 + 3
    arguments |= {"memory": after_zeros(arguments["prompt"], rows), "k": 1}
    assert outcome(ops.task_search, arguments)["output 1"].tolist() == [[rows - 2], [rows - 1]]


def test_one_size_past_the_limit_is_refused(device):
    long = after_zeros(torch.ones(1, device=device), LIMIT + 1)
    with pytest.raises(ValueError, match="outputs must be at most 16777216"):
        ops.cosine_search(long, long[None])
    with pytest.raises(ValueError, match="dimensions must be at most 16777216"):
        ops.modulated_update(long, long, long, long, lr=1.0)
    with pytest.raises(ValueError, match="columns must be at most 16777216"):
        ops.conv_norm_pool(long[:-1].view(1, 1, 2, -1), long[:9].view(1, 1, 3, 3), *[long[:1]] * 4)
