import pytest
import torch
from torch.nn.functional import cross_entropy

import uapml_ext
from uapml_ext import PromptedHead, UapmlError, reference

VARIANTS = {
    "default": {},
    "learned": {"start": "learned", "merge": "shift", "hidden": 12, "head_lr": 0.1},
    "no prompt": {"prompt_size": 0},
}
variants = pytest.mark.parametrize("changes", VARIANTS.values(), ids=VARIANTS)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def task(ways=3, device="cpu"):
    labels = torch.arange(ways, device=device).repeat(2, 2)
    return torch.randn(2, 2 * ways, 8).to(device), labels, torch.randn(2, 5, 8).to(device)


def gradients(head, call, inputs):
    torch.manual_seed(1)
    adapted = call(*inputs)
    loss = adapted.logits.logsumexp(2).mean() + adapted.kl.mean()
    return torch.autograd.grad(loss, list(head.parameters()))


@variants
@pytest.mark.parametrize("first_order", [False, True])
def test_every_parameter_gets_a_gradient(changes, first_order, device):
    head = PromptedHead(8, 3, first_order=first_order, **changes).to(device)
    for gradient in gradients(head, head, task(device=device)):
        assert gradient.isfinite().all()
        assert gradient.any()


def test_first_order_changes_the_gradient():
    exact, first = (PromptedHead(8, 3, first_order=flag) for flag in (False, True))
    first.load_state_dict(exact.state_dict())
    inputs = task()
    assert not torch.allclose(
        gradients(exact, exact, inputs)[3], gradients(first, first, inputs)[3]
    )


@pytest.mark.parametrize(
    ("modulation", "arguments"),
    [
        ("none", {"prompt_lr": 0.5}),
        ("soft", {"prompt_lr": 1.5, "modulation": "soft"}),
        ("hard", {"prompt_lr": 0.5, "modulation": "hard"}),
        ("frozen", {"prompt_lr": 0.0}),
    ],
)
def test_evaluation_adapts_from_the_posterior_mean(modulation, arguments):
    settings = {"prompt_lr": 0.5, "soft_gain": 3, "head_lr": 0.2, "inner_steps": 3}
    head = PromptedHead(8, 3, modulation=modulation, **settings).eval()
    torch.nn.init.normal_(head.mu, std=0.3)
    inputs = task()
    expected = reference.inner_step(
        *inputs,
        mean_scale=head.mean_scale,
        mu=head.mu,
        rho=head.rho,
        prompt_weight=head.prompt_weight,
        **arguments,
        ways=3,
        prompt=head.mu,
        merge="gate",
        steps=3,
        lr=0.2,
    )
    torch.testing.assert_close(head(*inputs), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("training", "sample_at_test"), [(True, False), (False, True)])
def test_sampling_follows_the_generator(training, sample_at_test):
    head, inputs = PromptedHead(8, 3, sample_at_test=sample_at_test).train(training), task()
    a, b, c = (head(*inputs, generator=torch.Generator().manual_seed(s)).logits for s in (0, 0, 1))
    assert torch.equal(a, b)
    assert not torch.equal(a, c)


@pytest.mark.parametrize("features", [64, 1600])
def test_the_first_loss_is_near_chance_at_any_width(features):
    labels = torch.arange(5).repeat(8, 1)
    support, query = torch.randn(2, 8, 5, features).relu()
    logits = PromptedHead(features, 5)(support, labels, query).logits
    assert cross_entropy(logits.mT, labels) < 2.2


def test_only_the_class_mean_start_takes_other_ways():
    assert PromptedHead(8, 3)(*task(7), ways=7).logits.shape == (2, 5, 7)
    with pytest.raises(UapmlError, match="learned for 3 classes"):
        PromptedHead(8, 3, start="learned")(*task(7), ways=7)


@variants
def test_compiles_to_one_graph(changes):
    head, inputs = PromptedHead(8, 3, **changes), task()
    compiled = torch.compile(head, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(gradients(head, compiled, inputs), gradients(head, head, inputs))
    head.eval()
    torch.testing.assert_close(compiled(*inputs).logits, head(*inputs).logits)


def test_adapts_in_float32_under_autocast():
    head, inputs = PromptedHead(8, 3).eval(), task()
    with torch.autocast("cpu", torch.bfloat16):
        logits = head(*inputs).logits
    assert torch.equal(logits, head(*inputs).logits)


def test_the_prompt_is_not_inert():
    """Each task adds its own offset to the features, which only the prompt can take away."""

    def tasks(count):
        labels = torch.arange(2).repeat(count, 10)
        features = 0.2 * torch.randn(count, 20, 4) + 2 * torch.randn(count, 1, 4)
        features[..., 0] += labels - 0.5
        return features[:, :10], labels[:, :10], features[:, 10:], labels[:, 10:]

    settings = uapml_ext.HeadSettings(
        start="learned", merge="shift", hidden=16, prompt_size=8, head_lr=0.01, prompt_lr=1.0
    )
    head = PromptedHead(4, 2, settings)
    optimizer = torch.optim.Adam(head.parameters(), 0.01)
    for _ in range(200):
        *inputs, targets = tasks(16)
        optimizer.zero_grad()
        cross_entropy(head(*inputs).logits.mT, targets).backward()
        optimizer.step()

    frozen = PromptedHead(4, 2, settings, modulation="frozen")
    frozen.load_state_dict(head.state_dict())
    *inputs, targets = tasks(500)
    adapted, unmoved = (
        (h.eval()(*inputs).logits.argmax(2) == targets).float().mean() for h in (head, frozen)
    )
    assert adapted > 0.9
    assert adapted > unmoved + 0.15


def test_a_misspelt_setting_is_named():
    with pytest.raises(UapmlError, match="did you mean merge"):
        PromptedHead(8, 3, merg="shift")


def test_without_bayes_the_prompt_is_a_point_with_no_kl_or_modulation():
    point = PromptedHead(8, 3, bayes=False, sample_at_test=True)
    unmodulated = PromptedHead(8, 3, modulation="none").eval()
    unmodulated.load_state_dict(point.state_dict())
    inputs = task()
    for training in (True, False):
        adapted = point.train(training)(*inputs)
        assert torch.equal(adapted.logits, unmodulated(*inputs).logits)
        assert not adapted.kl.any()
    assert not torch.equal(adapted.prompt[0], point.mu)
