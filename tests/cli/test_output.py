"""What the commands write: never over a checkpoint, and nothing that a terminal shouldn't get."""

import os
import shlex
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from click.testing import CliRunner

import ckptfmt
from ckptfmt import Checkpoint
from ckptfmt._cli.commands import cli

WEIGHTS = {"w": np.ones(4, "f4")}


@pytest.fixture(autouse=True)
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ckptfmt.save(Checkpoint(weights=WEIGHTS), "a.ckptfmt", fsync=False)


@pytest.mark.parametrize(
    "command",
    [
        "validate a.ckptfmt --junit",
        "schema a.ckptfmt --force -o",
        "match a.ckptfmt a.ckptfmt --force -o",
    ],
)
def test_a_text_never_replaces_a_checkpoint_or_a_part_of_one(run, command):
    ckptfmt.save(Checkpoint(weights=WEIGHTS), "no-suffix", format="torch", fsync=False)
    ckptfmt.save(Checkpoint(weights=WEIGHTS), "shards", max_shard_size=8, fsync=False)
    Path("model.onnx.data").write_bytes(WEIGHTS["w"].tobytes())
    Path("config.json").write_text('{"layers": 2}')
    Path("pointer.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    for path in [path for path in Path().rglob("*") if path.is_file()]:
        before = path.read_bytes()
        assert "never replaced" in run(*command.split(), path, status=1).stderr
        assert path.read_bytes() == before
    for _ in range(2):
        run(*command.split(), "text")


def test_junit_makes_its_folder_and_replaces_only_a_report(run):
    for _ in range(2):
        run("validate", "a.ckptfmt", "--junit", "reports/ckptfmt/junit.xml")
    assert ElementTree.parse("reports/ckptfmt/junit.xml").getroot().get("tests") == "1"
    Path("README.md").write_text("A model")
    assert "no XML" in run("validate", "--junit", "README.md", "a.ckptfmt", status=1).stderr


@pytest.mark.parametrize(
    "command",
    [
        "inspect {}",
        "inspect {} --all --stats",
        "validate {}",
        "validate {} --reset-into a.ckptfmt",
        "schema {}",
        "diff {} a.ckptfmt",
        "reset a.ckptfmt {} --dry-run",
        "reset a.ckptfmt {} --dry-run --extra ignore",
        "convert {} out.npz --weights-only",
        "convert {} {}",
        "inspect {}.absent",
        "formats {}",
    ],
)
def test_a_line_break_from_a_file_starts_no_line(command):
    name = "x\nFORGED\rFORGED\u2028FORGED"
    weights = {**WEIGHTS, name: np.array([np.nan])}
    ckptfmt.save(Checkpoint(weights=weights, state={name: name}), name, fsync=False)
    arguments = [argument.format(name) for argument in command.split()]
    output = CliRunner().invoke(cli, arguments, catch_exceptions=False).output
    assert "FORGED" in output
    assert not [line for line in output.splitlines() if line.strip().startswith("FORGED")]


def test_only_an_errors_own_lines_are_lines():
    error = ckptfmt.RefusedError(["first:", "  a\nb"], path="c\nd")
    assert str(error) == "c\\nd: first:\n  a\\nb"


@pytest.mark.parametrize(
    ("command", "status"),
    [
        ("inspect {}", 1),
        ("inspect {} --json", 1),
        ("list {} --json", 1),
        ("validate {} --junit junit.xml", 1),
        ("validate {} --json", 1),
        ("validate a.ckptfmt --schema {}", 1),
        ("schema a.ckptfmt -o {}", 0),
        ("schema a.ckptfmt -o {}.toml --json", 0),
        ("match a.ckptfmt a.ckptfmt -o {}", 0),
        ("reset a.ckptfmt a.ckptfmt -o {}", 0),
        ("convert a.ckptfmt {} --json", 0),
        ("formats {}", 2),
        ("{}", 2),
    ],
)
def test_no_login_is_shown(run, tmp_path, command, status):
    url = f"memory://me:SECRET@{tmp_path.name}/file"
    result = run(*(argument.format(url) for argument in command.split()), status=status)
    written = "".join(path.read_text() for path in Path().glob("*.xml"))
    assert "SECRET" not in result.output + written


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize(
    "command",
    [
        "inspect a.ckptfmt >/dev/full",
        "inspect a.ckptfmt --json >/dev/full",
        "--help >/dev/full",
        "inspect a.ckptfmt >&-",
    ],
)
def test_a_full_or_closed_stdout_gives_one_line(command):
    line = f"{shlex.quote(sys.executable)} -m ckptfmt {command}"
    done = subprocess.run(["sh", "-c", line], capture_output=True, text=True)
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)
    assert done.stderr.startswith("error: cannot write the output")
