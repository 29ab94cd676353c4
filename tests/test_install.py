"""What someone meets who installs ckptfmt, or runs its tests for the first time."""

import ast
import os
import re
import subprocess
import sys
import tomllib
from itertools import chain
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests import left_out
from tests.required import missing

ROOT = Path(__file__).parents[1]
AS_ON_WINDOWS = """
import sys
import click, numpy
sys.platform = "win32"
sys.modules["fcntl"] = sys.modules["resource"] = None
"""


def as_on_windows(code):
    command = [sys.executable, "-c", AS_ON_WINDOWS + code]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


def test_on_windows_the_command_says_one_line():
    done = as_on_windows("from ckptfmt._cli.main import main; main(args=['formats'])")
    assert done.returncode == 1
    assert done.stderr == "error: ckptfmt does not support Windows; run it under WSL\n"


def test_on_windows_the_library_says_so():
    done = as_on_windows("import ckptfmt; ckptfmt.load")
    assert "ImportError: ckptfmt does not support Windows" in done.stderr.splitlines()[-1]


def requirements():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    listed = chain(project["dependencies"], *project["optional-dependencies"].values())
    return list(map(Requirement, listed))


def declared():
    """The modules of the dependencies and the extras."""
    names = {requirement.name.replace("-", "_") for requirement in requirements()}
    return {"google" if name == "protobuf" else name for name in names}


def imported():
    """The modules that the source imports, less its own and Python's."""
    modules = set()
    for file in [*ROOT.glob("ckptfmt/**/*.py"), *ROOT.glob("converters/**/*.py")]:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                modules |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                modules.add(node.module)
    return {module.partition(".")[0] for module in modules} - {"ckptfmt", *sys.stdlib_module_names}


def test_what_is_declared_is_imported():
    # fsspec imports the first for us, and the second is imported by its name.
    assert declared() - imported() == {"s3fs", "backports.zstd"}


def test_what_is_imported_is_declared():
    with_a_store = {"aiohttp", "yarl", "huggingface_hub"}
    only_for_their_own_objects = {"omegaconf", "onnx_ir", "peft"}
    assert imported() - declared() == with_a_store | only_for_their_own_objects


def test_the_lowest_pins_are_the_bounds():
    lines = subprocess.check_output([sys.executable, ROOT / ".ci" / "lowest.py"], text=True)
    pins = dict(line.split("==") for line in lines.split())
    for requirement in requirements():
        assert f">={pins[requirement.name]}" in map(str, requirement.specifier)
    assert f"'pytorch={pins['torch']}=cpu*'" in dry_run("test-lowest")


def test_a_test_is_left_out_only_for_want_of_its_requirement(monkeypatch):
    needs = {"pytest>=1": ["a.py"], "pytest<1": ["b.py::test_x", "b.py::test_y[*new*]"]}
    monkeypatch.setattr(left_out, "NEEDS", needs)
    for name in ("b.py::test_x", "b.py::test_x[1]@s3", "b.py::test_y[a-new-b]"):
        assert left_out.reason_to_leave_out(f"tests/{name}") == "left out: needs pytest<1"
    for name in ("a.py", "b.py", "b.py::test_x_too", "b.py::test_y[old]"):
        assert left_out.reason_to_leave_out(f"tests/{name}") is None
    assert "left_out" not in dry_run("test")


def test_a_missing_requirement_fails_only_in_ci(monkeypatch):
    outcomes = (pytest.skip.Exception, pytest.fail.Exception)
    for ci, expected in zip(("", "true"), outcomes, strict=True):
        monkeypatch.setenv("CI", ci)
        with pytest.raises(outcomes, match="no server") as raised:
            missing("no server")
        assert raised.type is expected


def dry_run(*arguments):
    command = ["make", "--dry-run", "--always-make", *arguments]
    environment = {"PATH": os.environ["PATH"]}
    return subprocess.check_output(command, cwd=ROOT, env=environment, text=True)


def test_the_demo_installs_no_test_tools():
    [install] = re.findall(r"pip install.*", dry_run("demo"))
    assert install.endswith("--constraint requirements-dev.txt -e '.[torch,onnxruntime]'")


def test_one_part_of_the_tests_runs_alone():
    commands = dry_run("test", "ONLY=tests/rules")
    assert commands.endswith(" tests/rules\n")
    assert "mypy" not in commands
    assert "mypy" in dry_run("test")
