"""What the package makes of the extension's absence. scripts/slow_check tries real installs."""

import ast
import json
import subprocess
import sys
from pathlib import Path

import pytest

from uapml_ext import _C
from uapml_ext.ops import native

WITHOUT_THE_EXTENSION = """
import json, sys
sys.modules["uapml_ext._C"] = None
from op_calls import OPS, arguments_for, outcome
from op_samples import assert_same
from uapml_ext import ops, reference
for name in OPS:
    assert_same(*(outcome(getattr(m, name), arguments_for(name)) for m in (ops, reference)))
print(json.dumps(ops.backend_info()))
"""


def record_install(folder, pure):
    record = folder / "uapml_ext-0.1.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: uapml_ext\nVersion: 0.1.0\n")
    (record / "WHEEL").write_text(f"Wheel-Version: 1.0\nRoot-Is-Purelib: {pure}\n")


def test_an_install_without_a_compiler_runs_every_op_and_says_so(tmp_path):
    record_install(tmp_path, "true")
    paths = f"import sys; sys.path[:0] = {[str(tmp_path), str(Path(__file__).parent)]}"
    printed = subprocess.check_output([sys.executable, "-c", paths + WITHOUT_THE_EXTENSION])
    assert json.loads(printed)["kernels"].startswith("none (installed without a compiler)")
    assert native.backend_info()["kernels"] == "compiled"


@pytest.mark.parametrize(
    ("pure", "present", "excused"),
    [("true", False, True), ("false", False, False), ("true", True, False)],
    ids=["left out", "lost", "broken"],
)
def test_only_a_pure_wheel_excuses_the_extension(tmp_path, monkeypatch, pure, present, excused):
    record_install(tmp_path, pure)
    monkeypatch.syspath_prepend(tmp_path)
    if not present:
        monkeypatch.setitem(sys.modules, "uapml_ext._C", None)
    assert native._left_out_on_purpose() is excused


def test_the_stub_names_what_the_extension_has():
    stub = ast.parse((Path(native.__file__).parents[1] / "_C.pyi").read_text())
    names = {x.target.id if isinstance(x, ast.AnnAssign) else x.name for x in stub.body}
    assert names == {name for name in dir(_C) if not name.startswith("_")}
