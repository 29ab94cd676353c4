"""`list`, and a run's folder in place of a checkpoint."""

import json
import re
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from safetensors.numpy import save_file

import ckptfmt
from ckptfmt import Checkpoint, CheckpointWarning, Manager

MARKS = ("resume", "best", "abandoned", "damaged", "diverged")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def at(step, value=1.0, **state):
    return Checkpoint(weights={"w": np.full(4, value, "f4")}, step=step, state=state)


def marks(listing):
    return [(save["step"], *(mark for mark in MARKS if save[mark])) for save in listing["saves"]]


@pytest.fixture
def eventful():
    manager = Manager("run", metric="accuracy", mode="max")
    for step, accuracy in ((10, 0.5), (30, 0.25), (20, 0.75), (40, 0.5), (50, 0.875)):
        manager.save(at(step, accuracy=accuracy, loss=step))
    with pytest.warns(CheckpointWarning):
        manager.save(at(60, np.nan, accuracy=float("nan")))
    manager.path(50).write_bytes(manager.path(50).read_bytes()[:-1] + b"!")
    return manager


def test_list_as_json(run, eventful):
    listing = json.loads(run("list", "run", "--json").stdout)
    assert (listing["metric"], listing["mode"]) == ("accuracy", "max")
    assert marks(listing) == [
        (10,),
        (30, "abandoned"),
        (20, "best"),
        (40, "resume"),
        (50, "damaged"),
        (60, "diverged"),
    ]
    first = listing["saves"][0]
    assert (first["size"], first["metric"]) == (eventful.path(10).stat().st_size, 0.5)
    assert abs(datetime.fromisoformat(first["time"]) - datetime.now(UTC)) < timedelta(hours=1)
    assert (50, "resume", "best") in marks(
        json.loads(run("list", "run", "--json", "--quick").stdout)
    )
    assert (10, "best") in marks(
        json.loads(run("list", "run", "--json", "--metric", "loss").stdout)
    )


def test_list_as_text(run, eventful):
    lines = run("list", "run").stdout.splitlines()
    assert lines[0].split() == ["step", "time", "size", "accuracy"]
    assert re.fullmatch(r" +20  \d{4}-\d\d-\d\d [\d:]{8} +[\d.]+ k?B +0.75  best", lines[3])
    assert "step-00000050.ckptfmt: tensor 'w' is damaged" in lines[7]


def test_list_says_what_is_no_run(run, eventful, tmp_path):
    assert "not a run's folder" in run("list", eventful.path(10), status=1).stderr
    assert "no save of a Manager" in run("list", tmp_path, status=1).stderr


@pytest.mark.filterwarnings("always")
@pytest.mark.parametrize(
    "command",
    [
        "inspect run",
        "validate run",
        "schema run",
        "convert run out.npz",
        "diff run plain.ckptfmt --weights-only",
        "diff plain.ckptfmt run --weights-only",
        "reset plain.ckptfmt run -o out",
        "reset run plain.ckptfmt -o out",
        "match plain.ckptfmt run -o rules.toml",
        "match run plain.ckptfmt -o rules.toml",
    ],
)
def test_every_command_says_which_save_it_took(run, eventful, command):
    ckptfmt.save(at(1), "plain.ckptfmt")
    result = run(*command.split())
    assert "a resume would take run/step-00000040.ckptfmt" in result.output
    assert "warning: skipped run/step-00000050.ckptfmt" in result.stderr


@pytest.fixture
def trainer(tmp_path):
    log = []
    for step, accuracy in ((5, 0.5), (10, 0.75), (15, 0.625), (20, None)):
        folder = tmp_path / "out" / f"checkpoint-{step}"
        folder.mkdir(parents=True)
        save_file({"w": np.full(4, step, "f4")}, folder / "model.safetensors")
        (folder / "config.json").write_text("{}")
        if accuracy is not None:  # The last save was killed before its end.
            log += [{"step": step, "eval_loss": 1 / step, "eval_accuracy": accuracy}]
            best = max(entry["eval_accuracy"] for entry in log)
            state = {"global_step": step, "best_metric": best, "log_history": log}
            (folder / "trainer_state.json").write_text(json.dumps(state))
    return tmp_path / "out"


def test_a_trainers_folder(run, trainer):
    listing = json.loads(run("list", trainer, "--json").stdout)
    assert (listing["metric"], listing["mode"]) == ("eval_accuracy", "max")
    assert marks(listing) == [(5,), (10, "best"), (15, "resume"), (20, "damaged")]
    weights = trainer / "checkpoint-15" / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.warns(CheckpointWarning, match="skipped") as seen:
        assert ckptfmt.load(trainer).step == 10
    assert len(seen) == 2


def test_a_trainers_final_model_stands_for_its_folder(run, trainer):
    save_file({"w": np.full(4, 99, "f4")}, trainer / "model.safetensors")
    (trainer / "config.json").write_text("{}")
    assert ckptfmt.load(trainer).weights["w"][0] == 99
    assert len(json.loads(run("list", trainer, "--json").stdout)["saves"]) == 4
