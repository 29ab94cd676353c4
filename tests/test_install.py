"""What someone meets who installs ckptfmt, or runs its tests for the first time."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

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


def test_the_extras_list_only_what_is_imported():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    listed = {re.match(r"\w+", item)[0] for items in extras.values() for item in items}
    files = [*ROOT.glob("ckptfmt/**/*.py"), *ROOT.glob("converters/**/*.py")]
    source = "\n".join(file.read_text() for file in files)
    imported = set(re.findall(r"(?m)^\s*(?:import|from) (\w+)", source))
    assert listed - imported == {"s3fs"}  # fsspec imports it for us.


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
