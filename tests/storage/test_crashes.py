"""Whatever happens to a save, the newest committed checkpoint restores."""

import errno
import itertools
import multiprocessing
import os
import random
import time

import numpy as np
import pytest

import ckptfmt
from ckptfmt import Checkpoint, Manager

KILLS = int(os.environ.get("CKPTFMT_KILLS", 25))

processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["ckptfmt"])


def at(step):
    sizes = {"large": 1_200_000, "medium": 50_000, "small": 3}
    return Checkpoint(
        weights={n: np.full(size, step, "i4") for n, size in sizes.items()}, step=step
    )


def whole_step(checkpoint):
    assert all((tensor.numpy() == checkpoint.step).all() for tensor in checkpoint.weights.values())
    assert len(checkpoint.weights) == 3
    return checkpoint.step


def save_for_ever(folder, committed, background):
    manager = Manager(folder, keep_last=1, background=background)
    for step in itertools.count(manager.load().step + 1):
        manager.save(at(step))
        committed.send(step - background)


@pytest.mark.filterwarnings("error::ckptfmt.CheckpointWarning")
def test_a_process_killed_at_random_moments(tmp_path):
    chance, interrupted = random.Random(0), 0
    Manager(tmp_path).save(at(0))
    for kill in range(KILLS):
        receiver, sender = processes.Pipe(duplex=False)
        saver = processes.Process(target=save_for_ever, args=(tmp_path, sender, kill % 2 == 1))
        saver.start()
        committed = receiver.recv()
        time.sleep(chance.uniform(0, 0.04))
        saver.kill()
        saver.join()
        while receiver.poll():
            committed = receiver.recv()
        assert whole_step(Manager(tmp_path).load()) >= committed
        leftovers = list(tmp_path.glob(".*"))
        interrupted += len(leftovers)
        assert len(leftovers) <= 1
    assert interrupted > 0


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EIO])
@pytest.mark.parametrize("function", ["open", "pwrite", "fsync", "replace"])
@pytest.mark.parametrize(
    "name", [None, "run.pt", "run.h5", "run.npz", "run.onnx", "run.index.json"]
)
def test_every_system_call_fails_in_turn(tmp_path, name, function, code):
    manager, real = Manager(tmp_path, keep_last=1), getattr(os, function)
    save = manager.save if name is None else lambda new: ckptfmt.save(new, tmp_path / name)
    load = manager.load if name is None else lambda: ckptfmt.load(tmp_path / name)
    save(at(0))
    for failing in itertools.count(1):
        before, calls = load().step, itertools.count(1)

        def faulty(*arguments, failing=failing, calls=calls):
            if next(calls) == failing:
                raise OSError(code, os.strerror(code))
            return real(*arguments)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, function, faulty)
            try:
                save(at(failing))
                error = None
            except ckptfmt.StorageError as caught:
                error = caught
        if error is None:
            break
        assert error.errno == code
        # If only the folder's sync failed, the new one is there, but the old one isn't pruned.
        assert whole_step(load()) in (before, failing)
        assert name or before in manager.steps()
        assert not list(tmp_path.glob(".*"))
    assert next(calls) == failing > 1, "a failure was swallowed"
    assert whole_step(load()) == failing


def test_short_writes_are_completed(tmp_path, monkeypatch):
    write = os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda fd, data, offset: write(fd, data[:100_001], offset))
    ckptfmt.save(at(3), tmp_path / "run")
    assert whole_step(ckptfmt.load(tmp_path / "run")) == 3


def save_often(path, step):
    for _ in range(15):
        ckptfmt.save(at(step), path)


def test_two_processes_on_one_path_leave_one_whole_file(tmp_path):
    ckptfmt.save(at(1), path := tmp_path / "run")
    savers = [processes.Process(target=save_often, args=(path, step)) for step in (1, 2)]
    for saver in savers:
        saver.start()
    while any(saver.is_alive() for saver in savers):
        assert whole_step(ckptfmt.load(path)) in (1, 2)
    assert [saver.exitcode for saver in savers] == [0, 0]
    assert os.listdir(tmp_path) == ["run"]
