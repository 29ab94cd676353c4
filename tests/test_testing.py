"""The resume helper, on a loop that needs NumPy alone."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import ckptfmt
from ckptfmt.testing import assert_exact_resume


def train(until, resume_from, save_to, fault=None):
    rng = np.random.default_rng(None if fault == "unseeded" else 0)
    weights = {"hidden": rng.normal(size=(4, 8)), "out": rng.normal(size=(8, 1))}
    velocity, start = {name: np.zeros_like(w) for name, w in weights.items()}, 0
    if resume_from and fault != "ignores the file":
        with ckptfmt.load(resume_from) as saved:
            ckptfmt.reset_weights(weights, saved, optimizer="ignore")
            velocity = {
                n: np.asarray(s["velocity"]) for n, s in saved.optimizers["main"].slots.items()
            }
            if fault != "rng":
                rng.bit_generator.state = saved.state["rng"]
            start = saved.step
    for _ in range(start, until):
        x = rng.normal(size=(16, 4))
        hidden = np.tanh(x @ weights["hidden"])
        error = (hidden @ weights["out"] - x[:, :1]) / 16
        gradients = {
            "out": hidden.T @ error,
            "hidden": x.T @ (error @ weights["out"].T * (1 - hidden**2)),
        }
        for name, gradient in gradients.items():
            velocity[name] = 0.9 * velocity[name] + gradient
            weights[name] -= 0.01 * velocity[name]
    optimizer = ckptfmt.Optimizer(slots={name: {"velocity": v} for name, v in velocity.items()})
    state = {"rng": rng.bit_generator.state}
    checkpoint = ckptfmt.Checkpoint(
        weights=weights, optimizers={"main": optimizer}, step=until, state=state
    )
    ckptfmt.save(checkpoint, save_to)


def test_a_sound_loop_passes():
    assert_exact_resume(train, steps=20, stop_at=10)


def test_a_loop_may_reject_an_empty_file_with_any_error():
    def picky(until, resume_from, save_to):
        if resume_from and not resume_from.read_bytes():
            raise EOFError
        train(until, resume_from, save_to)

    assert_exact_resume(picky, steps=20, stop_at=10)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("rng", "step 10 is not exact: weights/hidden differs by up to .* state/rng"),
        ("unseeded", "even without a stop"),
        ("ignores the file", "doesn't read resume_from"),
    ],
)
def test_a_faulty_loop_is_told_what_is_wrong(fault, message):
    with pytest.raises(AssertionError, match=message):
        assert_exact_resume(partial(train, fault=fault), steps=20, stop_at=10)


def test_resumed_in_a_process_without_a_framework_it_has_the_same_fingerprint(tmp_path, run):
    train(20, None, tmp_path / "whole.npz")
    train(10, None, tmp_path / "half")
    script = (
        "import sys; sys.modules['torch'] = None; import runpy;"
        f"runpy.run_path({str(Path(__file__))!r})['train'](20, 'half', 'resumed')"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    expected = ckptfmt.fingerprint(tmp_path / "whole.npz")
    assert expected in run("inspect", tmp_path / "resumed", "--fingerprint").stdout
    assert expected != ckptfmt.fingerprint(tmp_path / "half")
