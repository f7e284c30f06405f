"""What is installed."""

import ast
import importlib.metadata
import os
import re
import subprocess
import sys
from pathlib import Path

import kvcache
import pytest

ROOT = Path(__file__).resolve().parents[2]


def test_the_first_program_runs_without_pytorch(tmp_path):
    samples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(encoding="utf-8"), re.DOTALL)
    (program,) = (sample for sample in samples if "PagedCache" not in sample)
    program += "import sys; assert 'torch' not in sys.modules"
    output = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True, capture_output=True, text=True)
    assert re.findall(r"(\d+) prompt tokens", output.stdout) == ["0", "99", "0"]


def test_the_headers_are_there_and_of_the_same_version(tmp_path):
    (tmp_path / "main.cpp").write_text("#include <kvcache/kvcache.hpp>\n#include <kvcache/core/version.hpp>\n")
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-E", "-I", kvcache.get_include(), "main.cpp"]
    assert f'version = "{kvcache.__version__}"' in subprocess.check_output(command, cwd=tmp_path, text=True)
    assert importlib.metadata.version("kvcache") == kvcache.__version__


def test_the_stubs_declare_every_name():
    folder = Path(kvcache._core.__file__).parent
    stubs = ast.parse((folder / "_core.pyi").read_text())
    declared = {node.target.id if isinstance(node, ast.AnnAssign) else getattr(node, "name", "") for node in stubs.body}
    assert {name for name in vars(kvcache._core) if not name.startswith("_")} <= declared
    assert "kvcache::" not in ast.unparse(stubs) and (folder / "py.typed").exists()


def test_a_component_is_there_or_says_why_not():
    for component, name in (("tiers", "Tiers"), ("remote", "RemoteStore"), ("cuda", "CudaContext")):
        if component in kvcache.components():
            assert isinstance(getattr(kvcache, name), type)
        else:
            with pytest.raises(AttributeError, match=f"has no {component}, since it was built"):
                getattr(kvcache, name)
