import re
from pathlib import Path

import torch


def test_the_examples_of_the_ops_run():
    page = (Path(__file__).parents[1] / "docs" / "api.md").read_text()
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert names["meta"]["rho"].grad.abs().sum() > 0
    assert names["index"].dtype is torch.int64
