"""Runs that earlier code saved must keep opening. Never regenerate tests/saved/.

format_1 was trained on `DATA` with a narrow Conv4, and stopped after 30 of its 32 iterations.
"""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import uapml_ext
from uapml_ext.backbones import BACKBONES, Conv4
from uapml_ext.data import ImageSet
from uapml_ext.data.draws import derive
from uapml_ext.methods import METHODS

# From our own hash, since numpy's generators may change between releases.
_PICTURES = derive(0, range(20 * 256)).reshape(20, 16, 16, 1).repeat(4, 0) % 192
_NOISE = derive(1, range(80 * 256)).reshape(80, 16, 16, 1) % 64
DATA = ImageSet(
    "hashed",
    (_PICTURES + _NOISE).astype(np.uint8),
    np.arange(20).repeat(4),
    tuple(map(str, range(20))),
)
LOG_PROBABILITIES = [-0.79813, -1.76953, -0.96912]
# Builds that round differently end at one or the other.
LAST_LOSSES = (0.19599, 0.19532)


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setitem(BACKBONES, "conv4", partial(Conv4, width=4))
    return shutil.copytree(Path(__file__).parent / "saved" / "format_1", tmp_path / "run")


@torch.no_grad()
def logits(model):
    features = model.embed(torch.from_numpy(DATA.images[[0, 4, 8, 1]]).movedim(3, 1) / 255)[None]
    return model.predict(features[:, :3], torch.arange(3)[None], features[:, 3:], 3)[0, 0]


def test_format_1_predicts_as_it_did(run):
    found = logits(uapml_ext.Run(run).model()).log_softmax(0)
    assert found.tolist() == pytest.approx(LOG_PROBABILITIES, abs=1e-4)
    assert uapml_ext.evaluate(run, DATA, episodes=4, progress=False).protocol["iteration"] == 30


def test_format_1_resumes_as_it_would_have_gone_on(run):
    history = uapml_ext.train(DATA, run, resume=True, device="cpu", progress=False).history
    assert [line.iteration for line in history] == [30, 32]
    assert history[-1].loss in [pytest.approx(loss, rel=1e-4) for loss in LAST_LOSSES]


@pytest.mark.parametrize(
    ("name", "given", "unset", "times_width"),
    [
        ("uapml", {}, "head_lr", 4),
        ("uapml", {"normalize": False}, "head_lr", 0.5),
        ("anil", {}, "inner_lr", 16),
        ("maml", {}, "inner_lr", 16),
        ("sparse-maml", {}, "inner_lr", 16),
        ("sharp-maml", {}, "inner_lr", 16),
    ],
)
@torch.no_grad()
def test_a_rate_that_runs_saved_as_null_keeps_its_meaning(name, given, unset, times_width):
    def found(rate):
        torch.manual_seed(0)
        settings = METHODS[name].settings_type(**given, **{unset: rate})
        return logits(METHODS[name](Conv4(1, width=4), 4, 3, settings).eval())

    assert found(None).equal(found(times_width / 4))
    assert not found(None).equal(found(times_width / 5))
