"""A run resumed in a new process is the run that never stopped, and each saved part is needed."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import ckptfmt
from ckptfmt.testing import assert_same

pytestmark = pytest.mark.xdist_group("exact_resume")

STOPS = {"epoch_end": [1, 0], "on_update": [1, 2], "in_window": [1, 3], "last_batch": [1, 7]}
SETUPS = [
    *({"precision": precision} for precision in ("fp32", "bf16", "fp16", "masters")),
    *({"loader": kind} for kind in ("generator", "workers", "torchdata", "torchdata generator")),
]
PARTS = ["optimizer", "scheduler", "scaler", "ema", "loader", "global_rng", "gradients"]


def name(*parts):
    return "-".join(
        str(v) for part in parts for v in (part.values() if type(part) is dict else [part])
    )


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    cases = [(name(setup, stop), setup, STOPS[stop]) for setup in SETUPS for stop in STOPS]
    cases += [(part, {"precision": "fp16", "omit": part}, STOPS["in_window"]) for part in PARTS]
    first = [{"save_to": name(setup), **setup} for setup in SETUPS]
    first += [{"save_to": f"{case}.stop", "stop": stop, **setup} for case, setup, stop in cases]
    second = [{"save_to": case, "resume_from": f"{case}.stop", **setup} for case, setup, _ in cases]
    for jobs in (first, second):
        command = [sys.executable, Path(__file__).with_name("loop.py"), json.dumps(jobs)]
        subprocess.run(command, cwd=folder, check=True)
    return folder


@pytest.mark.parametrize("stop", STOPS)
@pytest.mark.parametrize("setup", SETUPS, ids=name)
def test_the_resumed_run_is_exact(runs, setup, stop):
    assert_same(runs / name(setup), runs / name(setup, stop))
    log = ckptfmt.load(runs / name(setup, stop)).state["log"]
    assert (len(log["loss"]), len(log["norm"]), log["updates"]) == (21, 7, 7)
    assert log["best"] < 100


@pytest.mark.parametrize("part", PARTS)
def test_without_any_one_part_it_is_not(runs, part):
    with pytest.raises(AssertionError, match="^optimizers/ema" if part == "ema" else "^weights/"):
        assert_same(runs / "fp16", runs / part)


def test_masters_are_slots_of_their_weights(runs):
    checkpoint = ckptfmt.load(runs / "masters-in_window.stop")
    slots = checkpoint.optimizers["main"].slots["layer.linear1.weight"]
    assert (slots["master"].dtype, slots["grad"].dtype) == ("float32", "bfloat16")
    assert not any(name.startswith("unnamed") for name in checkpoint.weights)
