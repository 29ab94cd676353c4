import os
import subprocess
import sys
import threading
import time
import weakref

import numpy as np
import pytest

import ckptfmt
from ckptfmt import Checkpoint, CheckpointWarning, Manager
from ckptfmt._storage.drafts import TemporaryFile

pytestmark = pytest.mark.filterwarnings("error::ckptfmt.CheckpointWarning")


def at(step, **state):
    return Checkpoint(weights={"w": np.full(100, step)}, step=step, state=state)


def filled(folder, steps, **rules):
    manager = Manager(folder, **rules)
    for step in steps:
        manager.save(at(step))
    return manager


def flip_last_byte(path):
    path.write_bytes(path.read_bytes()[:-1] + b"\xff")


@pytest.mark.parametrize(
    ("rules", "kept"),
    [
        ({}, [1, 2, 3, 4, 5, 6, 7]),
        ({"keep_last": 2}, [6, 7]),
        ({"keep_every": 3}, [3, 6, 7]),
        ({"keep_best": 2}, [2, 5, 7]),
        ({"keep_best": 1, "mode": "max", "keep_last": 2, "keep_every": 4}, [1, 4, 6, 7]),
    ],
)
def test_retention_holds_across_restarts(tmp_path, rules, kept):
    for step, loss in enumerate([9, 1, float("nan"), None, np.float32(2), 2, 5], 1):
        manager = Manager(tmp_path / "a" / "b", metric="loss", **rules)
        if manager.steps():
            manager.load().close()
        manager.save(at(step, loss=loss))
    assert manager.steps() == kept


def test_nothing_is_pruned_while_no_save_has_the_metric(tmp_path):
    manager = filled(tmp_path, [1], keep_best=1, metric="loss")
    with pytest.warns(CheckpointWarning, match="none is pruned"):
        manager.save(at(2, metrics={"loss": 1}))
    assert manager.steps() == [1, 2]
    manager.save(at(3, loss=1))
    assert manager.steps() == [3]


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("state", [{}, {"loss": 5}, {"loss": float("nan")}])
def test_the_best_outlives_another_save_of_its_step(tmp_path, state, background):
    manager = Manager(tmp_path, keep_best=1, metric="loss", background=background)
    first = manager.save(at(1, loss=1))
    second = manager.save(at(1, is_second=True, **state))
    assert manager.steps() == [1]
    assert manager.path(1) == second != first
    assert manager.load().state["is_second"]
    assert manager.load_best().state == {"loss": 1}
    manager.save(at(2, loss=2))
    assert (manager.steps(), manager.path(1), second.exists()) == ([1, 2], first, False)


def test_a_save_that_is_no_worse_takes_the_place_of_its_step(tmp_path):
    manager = Manager(tmp_path, metric="loss")
    for state in ({}, {"loss": 2}, {"loss": 2}, {"loss": 1}):
        manager.save(at(1, **state))
    assert os.listdir(tmp_path) == ["step-00000001.ckptfmt"]
    assert manager.load().state == {"loss": 1}


def test_the_best(tmp_path):
    manager = Manager(tmp_path, metric="loss")
    for step, loss in enumerate([3, 1, 2]):
        manager.save(at(step, loss=loss))
    assert manager.load_best().step == 1


def test_it_falls_back_past_damage_and_says_so(tmp_path):
    manager = filled(tmp_path, [10, 20, 30, 40])
    manager.path(40).write_bytes(b"")
    manager.path(30).write_bytes(manager.path(30).read_bytes()[:-1])
    flip_last_byte(manager.path(20))
    with pytest.warns(CheckpointWarning, match="skipped") as seen:
        assert manager.load().step == 10
    assert (list(manager.skipped), len(seen)) == ([manager.path(n) for n in (40, 30, 20)], 3)
    assert "tensor 'w' is damaged" in manager.skipped[manager.path(20)]


def test_a_damaged_save_doesnt_take_a_sound_ones_place(tmp_path):
    manager = filled(tmp_path, [10, 20], keep_last=2)
    flip_last_byte(manager.path(20))
    with pytest.warns(CheckpointWarning):
        manager.load()
    manager.save(at(30))
    assert manager.steps() == [10, 20, 30]


def test_no_save_and_no_sound_save_are_different_errors(tmp_path):
    with pytest.raises(FileNotFoundError):
        Manager(tmp_path / "new").load()
    flip_last_byte((manager := filled(tmp_path, [1])).path(1))
    with pytest.raises(ckptfmt.InvalidFileError), pytest.warns(CheckpointWarning):
        manager.load()


def test_an_earlier_step_is_kept_and_resumed(tmp_path):
    manager = filled(tmp_path, [10, 20], keep_last=1)
    manager.save(at(5))
    assert manager.steps() == [5, 20]
    assert Manager(tmp_path).load().step == 5


def test_it_deletes_its_own_files_and_leftovers_and_nothing_else(tmp_path):
    for name in (
        "best.ckptfmt",
        "step-1.ckptfmt",
        "step-00000001.ckptfmt.bak",
        "step-00000002.ckptfmt",
    ):
        ckptfmt.save(at(1), tmp_path / name)
    (tmp_path / "step-00000003.ckptfmt").write_text("notes")
    os.close(TemporaryFile(str(tmp_path), "other", 0o600).descriptor)
    in_progress = TemporaryFile(str(tmp_path), "step-00000099.ckptfmt", 0o600)
    others = set(os.listdir(tmp_path))
    os.close(TemporaryFile(str(tmp_path), "step-00000004.ckptfmt", 0o600).descriptor)
    filled(tmp_path, [5, 6], keep_last=1)
    assert set(os.listdir(tmp_path)) == others | {"step-00000006.ckptfmt"}
    in_progress.discard()


def test_a_background_save_returns_with_a_copy_in_reused_memory(tmp_path, monkeypatch):
    released, sync = threading.Event(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda descriptor: (released.wait(20), sync(descriptor)))
    weights, history = np.zeros(1000), np.zeros(3)
    with Manager(tmp_path, background=True) as manager:
        manager.save(Checkpoint(weights={"w": weights}, step=1, state={"history": history}))
        weights += 1
        history += 1
        assert not manager.path(1).exists()
        memory = manager._snapshots._memory
        released.set()
        manager.save(Checkpoint(weights={"w": weights}, step=2))
        assert manager._snapshots._memory is memory
    first = ckptfmt.load(manager.path(1))
    assert (first.weights["w"].numpy().sum(), first.state["history"].sum()) == (0, 0)
    assert manager.load().weights["w"][0] == 1


def test_a_background_save_has_let_go_of_its_checkpoint_when_it_ends(tmp_path, monkeypatch):
    released, sync, freed = threading.Event(), os.fsync, []
    monkeypatch.setattr(os, "fsync", lambda descriptor: (released.wait(20), sync(descriptor)))
    manager, checkpoint = Manager(tmp_path, background=True), at(1)
    # Like torch, this lets other threads run while it frees.
    weakref.finalize(checkpoint, lambda: (time.sleep(0.05), freed.append(True)))
    manager.save(checkpoint)
    del checkpoint
    released.set()
    manager.wait()
    assert freed


@pytest.mark.parametrize("call", [Manager.wait, Manager.__exit__, lambda m: m.save(at(2))])
def test_a_background_error_reaches_the_caller(tmp_path, call):
    manager = Manager(tmp_path, background=True)
    (manager.path(1) / "in the way").mkdir(parents=True)
    manager.save(at(1))
    with pytest.raises(ckptfmt.StorageError, match="step-00000001"):
        call(manager)


@pytest.mark.parametrize("fails", [False, True])
def test_exit_waits_for_a_background_save_and_tells_of_its_error(tmp_path, fails):
    script = f"""
import os, time, numpy, ckptfmt
def slow(descriptor):
    time.sleep(0.2)
    if {fails}: raise OSError(28, "No space left on device")
os.fsync = slow
weights = {{"w": numpy.ones(2**21)}}
ckptfmt.Manager(".", background=True).save(ckptfmt.Checkpoint(weights=weights, step=1))
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert Manager(tmp_path).steps() == ([] if fails else [1])
    assert ("No space left" in done.stderr) == fails


@pytest.mark.parametrize("rules", [{"keep_last": 0}, {"keep_best": 1}, {"mode": "best"}])
def test_senseless_rules_are_refused(tmp_path, rules):
    with pytest.raises(ckptfmt.UsageError):
        Manager(tmp_path, **rules)
