import re
from pathlib import Path

import torch


def run_examples(page):
    text, names = (Path(__file__).parents[1] / page).read_text(encoding="utf-8"), {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names)
    return names


def test_the_examples_of_the_ops_run():
    names = run_examples("docs/api.md")
    assert names["meta"]["rho"].grad.abs().sum() > 0
    assert names["index"].dtype is torch.int64


def test_the_example_in_the_readme_runs():
    assert run_examples("README.md")["head"].rho.grad.abs().sum() > 0


def test_the_python_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples("docs/python.md")
    assert (tmp_path / "run" / "best.safetensors").exists()
