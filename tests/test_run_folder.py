import errno
import json
import os
from dataclasses import replace

import numpy as np
import pytest
from small_data import (
    contents,
    interrupted_train,
    patterns,
    quick_evaluate,
    quick_train,
    same_tensors,
    save_npz,
)

import uapml_ext
from uapml_ext import Run, UapmlError
from uapml_ext.data import ImageSet


@pytest.fixture
def data(tmp_path):
    return save_npz(tmp_path / "patterns.npz")


@pytest.fixture
def run(tmp_path, data):
    return quick_train(data, tmp_path / "run", iterations=2).folder


def resume(run, data=None, **given):
    return uapml_ext.train(data, run, resume=True, device="cpu", progress=False, **given)


def split_for(config, source):
    found = config.mixture(source, progress=False).sets[0]
    return dict(zip(found.class_names, found.class_split, strict=True))


def assert_same_run(first, second):
    for name in ("latest.safetensors", "best.safetensors"):
        assert same_tensors(first / name, second / name)
    lines = [
        [
            json.loads(line) | {"seconds": 0}
            for line in (run / "metrics.jsonl").read_text().splitlines()
        ]
        for run in (first, second)
    ]
    assert lines[0] == lines[1]


@pytest.mark.parametrize(("recipe", "stop"), [("default", 1), ("default", 3), ("paper", 5)])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, data, recipe, stop):
    quick_train(data, tmp_path / "whole", recipe=recipe)
    interrupted_train(stop, data, tmp_path / "broken", recipe=recipe)
    resume(tmp_path / "broken")
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


@pytest.mark.parametrize("writes", range(4, 10))
def test_a_full_disk_at_any_write_loses_nothing(tmp_path, data, monkeypatch, writes):
    quick_train(data, tmp_path / "whole", val_episodes=0)
    room = iter(range(writes))

    def fsync(_):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(OSError, match=r"No space.*broken"):
            quick_train(data, tmp_path / "broken", val_episodes=0)
    assert not list((tmp_path / "broken").glob("*.partial"))
    assert not Run(tmp_path / "broken").model("latest").training
    resume(tmp_path / "broken")
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


def test_train_never_overwrites(run, data):
    before = contents(run)
    with pytest.raises(UapmlError, match="already holds a run; resume it"):
        quick_train(data, run)
    for taken in (data, data.parent):
        with pytest.raises(UapmlError, match="not an empty folder"):
            quick_train(data, taken)
    resume(run, data, ways=3, prompt_size=64)
    assert contents(run) == before


@pytest.mark.parametrize("resuming", [False, True])
def test_two_runs_in_one_folder_are_refused(run, data, resuming):
    folder = run if resuming else run.with_name("new")
    with Run(folder).locked(), pytest.raises(UapmlError, match="another training is using"):
        quick_train(data, folder, resume=resuming, iterations=2)


def test_resuming_with_other_settings_names_them(run):
    with pytest.raises(UapmlError, match=r"shots is 2 but the run has 1.*merge is 'shift'"):
        resume(run, shots=2, merge="shift")


def test_resuming_with_other_data_names_it(run, data):
    with pytest.raises(UapmlError, match="data names 2 sets but the run has 1"):
        resume(run, [data, data])
    with pytest.raises(UapmlError, match="other classes, such as 'patterns 25'"):
        resume(run, patterns(classes=26))
    save_npz(data, patterns(seed=1))
    with pytest.raises(UapmlError, match=r"patterns\.npz has other images"):
        resume(run)


def test_moved_or_grown_data_keeps_its_split(run, data):
    config, moved = Run(run).config(), data.rename(data.with_name("moved.npz"))
    assert resume(run, moved).history[-1].iteration == 2
    grown = patterns(classes=40)
    for source in (
        moved,
        grown,
        replace(patterns(seed=1), name="renamed"),
        replace(grown, name="renamed"),
        replace(patterns(classes=15), name="part"),
        replace(grown, class_split=("train",) * 40),
    ):
        split, stored = split_for(config, source), config.data[0].split
        assert all(split[name] == stored[name] for name in split.keys() & stored.keys())


def test_sets_of_one_name_keep_their_own_splits(tmp_path):
    sets = [replace(patterns(kind), name="images") for kind in ("birds", "cars")]
    config = Run(quick_train(sets, tmp_path, iterations=1).folder).config()
    grown = replace(patterns("cars", classes=40), name="images")
    assert config.data[1].split.items() <= split_for(config, grown).items()


def test_numbered_classes_keep_their_split_but_lend_it_to_no_other_set(tmp_path):
    plain = patterns()
    numbered = ImageSet("numbered", plain.images, plain.labels.tolist(), np.arange(25))
    config = Run(quick_train(numbered.with_split(7), tmp_path, iterations=1).folder).config()
    assert split_for(config, numbered) == config.data[0].split
    other = replace(patterns("other", classes=15), class_names=range(15))
    assert tuple(split_for(config, other).values()) == other.with_split(0).class_split


@pytest.mark.parametrize("name", ["run.json", "best.safetensors"])
def test_a_truncated_file_is_named(run, name):
    (run / name).write_bytes((run / name).read_bytes()[:-20])
    with pytest.raises(UapmlError, match=f"{name} is damaged"):
        quick_evaluate(run)


@pytest.mark.parametrize("name", ["run.json", "best.safetensors"])
def test_a_newer_format_asks_for_an_upgrade(run, name):
    content = (run / name).read_bytes()
    (run / name).write_bytes(content.replace(b'": 1,', b'": 9,', 1))
    with pytest.raises(UapmlError, match=f"{name} has format 9.*upgrade"):
        quick_evaluate(run)


def test_a_run_saved_before_a_setting_existed_opens(run):
    expected, saved = quick_evaluate(run), json.loads((run / "run.json").read_text())
    del saved["method_settings"]["first_order"], saved["settings"]["schedule"]
    (run / "run.json").write_text(json.dumps(saved))
    assert quick_evaluate(run) == expected
