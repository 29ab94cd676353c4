import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import ckptfmt
from ckptfmt._storage.sizes import in_bytes


@pytest.fixture(autouse=True)
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    parts = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save({**parts, "epoch": 4, "data": "/home/private", "best": float("inf")}, "run.pt")


def test_inspect_as_json(run):
    facts = json.loads(run("inspect", "run.pt", "--json").stdout)
    assert (facts["format"], facts["step"], facts["epoch"]) == ("torch", 1, 4)
    assert facts["weights"]["weight"].items() >= {"dtype": "float32", "shape": [2, 3]}.items()
    main = facts["optimizers"]["main"]
    assert (main["algorithm"], main["step"], main["binding"]) == ("adamw", 1, "inferred")
    assert main["slots"]["bias"]["exp_avg"]["shape"] == [2]


def test_inspect_as_text(run):
    text = run("inspect", "run.pt").stdout
    assert "run.pt: torch, step 1, epoch 4" in text
    assert "optimizers/main/weight/exp_avg_sq" in text


def test_an_existing_output_needs_force(run):
    run("convert", "run.pt", "out")
    assert "--force" in run("convert", "run.pt", "out", "--to", "npz", status=1).stderr
    assert ckptfmt.validate("out").format == "ckptfmt"
    run("convert", "run.pt", "out", "--to", "npz", "--force", "--no-fsync")
    assert ckptfmt.validate("out").format == "npz"


def test_weights_only_leaves_nothing_private_and_says_what_it_dropped(run):
    report = json.loads(run("convert", "run.pt", "out.pt", "--weights-only", "--json").stdout)
    assert "state 'data'" in report["dropped"]
    assert list(torch.load("out.pt")) == ["weight", "bias"]
    with open("out.pt", "rb") as file:
        assert b"private" not in file.read()


def test_validate_reports_every_file_and_every_damaged_tensor(run):
    ckptfmt.save(ckptfmt.Checkpoint(weights={name: np.ones(1) for name in "abc"}), "bad")
    with open("bad", "r+b") as file:
        file.seek(-12, os.SEEK_END)
        file.write(b"\xff" * 8)
    result = json.loads(run("validate", "run.pt", "bad", "absent", "--json", status=1).stdout)
    good, bad, absent = result["files"]
    assert (good["ok"], absent["findings"][0]["id"]) == (True, "unreadable")
    assert [(f["id"], f["tensor"]) for f in bad["findings"]] == [("data-checksum", t) for t in "bc"]


def test_a_refusal_as_json_has_the_account(run):
    run("convert", "run.pt", "w.npz", "--weights-only")
    result = json.loads(run("reset", "w.npz", "run.pt", "-o", "out", "--json", status=1).stdout)
    assert {"name": "optimizers/main/bias/exp_avg", "role": "first moment"} in result["extra"]
    assert "refused" in result["error"]["message"]


def test_a_dry_run_writes_nothing(run):
    assert (
        "optimizers/main/bias/exp_avg"
        in run("reset", "run.pt", "run.pt", "-o", "out", "--dry-run").stdout
    )
    assert os.listdir() == ["run.pt"]


@pytest.mark.parametrize(
    "arguments",
    [
        "convert run.pt",
        "convert run.pt out --to gguf",
        "convert run.pt out.npz --max-shard-size 1GB",
        "convert run.pt out --max-shard-size lots",
        "reset run.pt run.pt",
        "reset run.pt run.pt -o out --map nothing",
        "validate run.pt --from gguf",
    ],
)
def test_wrong_usage(run, arguments):
    assert "rror" in run(*arguments.split(), status=2).stderr


def test_sizes():
    assert list(map(in_bytes, ["500MB", "2 GiB", "1.5k", "7"])) == [5 * 10**8, 2**31, 1500, 7]


def test_names_stay_text(run):
    name = "\x1b]0;owned\x07[bold]\nerror: x"
    ckptfmt.save(ckptfmt.Checkpoint(weights={name: np.ones(1)}, state={name: name}), "odd")
    for text in (
        run("inspect", "odd").output,
        run("reset", "odd", "run.pt", "--dry-run", status=1).output,
    ):
        assert r"\x1b]0;owned\x07[bold]\nerror: x" in text
        assert "\x1b" not in text


def test_formats(run):
    listed = json.loads(run("formats", "--json").stdout)["formats"]
    assert listed.keys() >= {"ckptfmt", "torch", "onnx", "safetensors", "hdf5", "npz"}
    page = (Path(__file__).parents[2] / "docs/reference/formats.md").read_text()
    assert f"$ ckptfmt formats\n{run('formats').stdout}```" in page


def test_progress_shows_on_a_terminal_only():
    script = (
        "from ckptfmt._cli import main, progress; progress._QUIET_SECONDS = -1;"
        "main.main(args='convert run.pt out --force'.split())"
    )
    command = [sys.executable, "-c", script]
    assert b"converting" not in subprocess.run(command, capture_output=True, check=True).stderr
    primary, secondary = pty.openpty()
    subprocess.run(command, stderr=secondary, env={**os.environ, "TERM": "xterm"}, check=True)
    assert b"converting" in os.read(primary, 2**16)
