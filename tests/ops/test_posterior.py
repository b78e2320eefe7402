"""sample_prompt and modulated_update."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from op_samples import assert_identical, assert_same, differentiable, inner_arguments, results
from torch.nn.functional import cross_entropy

from uapml_ext import inner_step, modulated_update, reference, sample_prompt

dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def normals(shapes, dtype=torch.float64, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    return {
        name: torch.randn(shape, generator=generator).to(device, dtype).requires_grad_()
        for name, shape in shapes.items()
    }


def sample_arguments(tasks=3, size=5, **options):
    return normals({"mu": (size,), "rho": (size,), "noise": (tasks, size)}, **options) | {
        "tasks": tasks
    }


def update_arguments(shape=(3, 5), lr=(), **options):
    size = shape[-1:]
    return normals({"prompt": shape, "grad": shape, "mu": size, "rho": size, "lr": lr}, **options)


pairs = pytest.mark.parametrize(
    ("op", "make"), [(sample_prompt, sample_arguments), (modulated_update, update_arguments)]
)


@dtypes
@given(tasks=st.integers(0, 140), size=st.integers(0, 70), weight=st.sampled_from([0, 0.3, 1]))
def test_sample_prompt(backend, dtype, tasks, size, weight):
    arguments = sample_arguments(tasks, size, dtype=dtype, device=backend)
    arguments["prior"] = (weight, 0.5, 2.0)
    assert_same(results(sample_prompt, arguments), results(reference.sample_prompt, arguments))


@dtypes
@given(
    tasks=st.none() | st.integers(0, 140),
    size=st.integers(0, 70),
    lr=st.sampled_from(["number", "scalar", "vector"]),
    modulation=st.sampled_from(["none", "soft", "hard"]),
    gamma=st.sampled_from([None, 0.8]),
)
def test_modulated_update(backend, dtype, tasks, size, lr, modulation, gamma):
    shape = (size,) if tasks is None else (tasks, size)
    arguments = update_arguments(
        shape, (size,) if lr == "vector" else (), dtype=dtype, device=backend
    )
    arguments |= {"modulation": modulation, "gamma": gamma} | (
        {"lr": 0.3} if lr == "number" else {}
    )
    expected = results(reference.modulated_update, arguments)
    assert_same(results(modulated_update, arguments), expected)


@dtypes
def test_sigma_and_kl_are_accurate_over_the_whole_range(backend, dtype):
    rho = torch.linspace(-80, 80, 4001, dtype=dtype, device=backend)
    zero, one = torch.zeros_like(rho), torch.ones_like(rho)
    sigma = sample_prompt(zero, rho, 1, noise=one[None])[0][0]
    exact = torch.logaddexp(rho.double(), zero.double()).to(dtype)
    torch.testing.assert_close(sigma, exact, rtol=4 * torch.finfo(dtype).eps, atol=0)
    # With no noise and a unit prior, the KL term is -log(sigma), even where sigma underflows.
    for value, expected in [
        (-1e4, 1e4),
        (-50, 50),
        (0, -math.log(math.log(2))),
        (1e6, -math.log(1e6)),
    ]:
        _, kl = sample_prompt(zero[:1], value * one[:1], 1, noise=zero[None, :1], prior=(1, 1, 1))
        assert kl.item() == pytest.approx(expected, rel=8 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("op", [modulated_update, reference.modulated_update])
def test_hard_modulation_adapts_exactly_half_when_all_dimensions_tie(device, op):
    zero = torch.zeros(6, device=device)
    assert op(zero, zero - 1, zero, zero, lr=1, modulation="hard").tolist() == [1, 1, 1, 0, 0, 0]


@pairs
def test_first_and_second_derivatives(device, op, make):
    arguments = make(device=device)
    inputs = differentiable(arguments)

    def function(*values):
        return op(**arguments | dict(zip(inputs, values, strict=True)))

    assert torch.autograd.gradcheck(function, tuple(inputs.values()))
    assert torch.autograd.gradgradcheck(function, tuple(inputs.values()))


@pairs
def test_compiles_to_one_graph(device, op, make):
    compiled = torch.compile(op, fullgraph=True, backend="aot_eager")
    assert_identical(results(compiled, make(device=device)), results(op, make(device=device)))


def test_opcheck(device):
    mu, rho, noise, _ = sample_arguments(device=device).values()
    ops = torch.ops.uapml_ext
    torch.library.opcheck(ops.sample_prompt, (mu, rho, noise, (0.5, 1.0, 3.0), True))
    tensors = update_arguments(device=device).values()
    torch.library.opcheck(ops.modulated_update, (*tensors, 0.0, "soft", None, True))


def test_a_loop_of_ones_own_equals_inner_step(device):
    arguments = inner_arguments(modulation="soft", lr=0.0, device=device)

    def own(support, labels, query, head_weight, head_bias, mu, rho, prompt_weight, noise, **rest):
        def logits(features, prompt):
            return (
                features + (prompt @ prompt_weight.T)[:, None]
            ).relu() @ head_weight.T + head_bias

        prompt, kl = sample_prompt(mu, rho, len(noise), noise=noise)
        for _ in range(rest["steps"]):
            loss = len(noise) * cross_entropy(logits(support, prompt).mT, labels)
            (grad,) = torch.autograd.grad(loss, prompt, create_graph=True)
            prompt = modulated_update(prompt, grad, mu, rho, lr=rest["prompt_lr"])
        return logits(query, prompt), kl

    def fused(**arguments):
        adapted = inner_step(**arguments)
        return adapted.logits, adapted.kl

    assert_same(results(own, arguments), results(fused, arguments))


def test_wrong_arguments_are_named():
    with pytest.raises(ValueError, match=r"sample_prompt: noise has shape \(3, 5\).*\(2, 5\)"):
        sample_prompt(**sample_arguments() | {"tasks": 2})
    with pytest.raises(ValueError, match=r"modulated_update: grad has shape \(5,\).*\(3, 5\)"):
        modulated_update(**update_arguments() | {"grad": torch.zeros(5)})
