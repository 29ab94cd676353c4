"""Signals, threads and other processes around a Manager.

CKPTFMT_PREEMPTIONS sets the number of runs that get a signal at a random moment.
"""

import multiprocessing
import os
import random
import re
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import ckptfmt
from ckptfmt import Checkpoint, Manager
from ckptfmt._storage.signals import signals_deferred

PREEMPTIONS = int(os.environ.get("CKPTFMT_PREEMPTIONS", "24"))
PATIENCE_SECONDS = 120
LAST_STEP = 10**6

processes = multiprocessing.get_context("fork")


def at(step, size=100):
    return Checkpoint(weights={"w": np.full(size, step, "f4")}, step=step)


def holds_its_step(checkpoint):
    with checkpoint:
        return all(
            (weight.numpy() == checkpoint.step).all() for weight in checkpoint.weights.values()
        )


def status_of(process):
    """Return a process's exit status, which is that of a kill if it hangs."""
    process.join(PATIENCE_SECONDS)
    process.kill()
    process.join()
    return process.exitcode


def in_a_process(function, *arguments):
    process = processes.Process(target=function, args=arguments)
    process.start()
    return process


@pytest.fixture
def ctrl_c():
    """A test that runs in the background of a shell would otherwise ignore SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, before)


def train_until_preempted(folder, seed, number, ready):
    chance = random.Random(seed)
    weights = {"a": np.zeros(chance.choice([100, 300_000]), "f4"), "b": np.zeros(10, "f4")}
    shard_size = chance.choice([None, 10**6])
    manager = Manager(folder, keep_last=2, background=True, max_shard_size=shard_size)
    waits, ends_at_once = chance.random() < 0.5, chance.random() < 0.5

    def save(step):
        for weight in weights.values():
            weight[:] = step
        manager.save(Checkpoint(weights=weights, step=step))

    def save_and_exit(*_):
        save(LAST_STEP)
        if ends_at_once:
            manager.wait()
            os._exit(0)
        sys.exit(0)

    is_caught = number == signal.SIGINT and chance.random() < 0.5
    signal.signal(number, signal.default_int_handler if is_caught else save_and_exit)
    try:
        ready.send(None)
        for step in range(1, LAST_STEP):
            save(step)
            if waits:
                manager.wait()
            time.sleep(chance.choice([0, 0.002]))
    except KeyboardInterrupt:
        save_and_exit()


@pytest.mark.parametrize("seed", range(PREEMPTIONS))
def test_a_handler_saves_at_a_random_moment(tmp_path, seed):
    number = (signal.SIGTERM, signal.SIGINT)[seed % 2]
    ready, announcer = processes.Pipe(duplex=False)
    process = in_a_process(train_until_preempted, tmp_path, seed, number, announcer)
    assert ready.poll(PATIENCE_SECONDS)
    time.sleep(random.Random(seed).uniform(0, 0.1))
    os.kill(process.pid, number)
    assert status_of(process) == 0
    manager = Manager(tmp_path)
    assert all(holds_its_step(ckptfmt.load(manager.path(step))) for step in manager.steps())
    assert manager.load().step == LAST_STEP


def save_inside_threading(folder, background):
    manager = Manager(folder, background=background)
    signal.signal(signal.SIGTERM, lambda *_: (manager.save(at(2, 3_000_000)), manager.wait()))
    manager.save(at(1))
    # As when the signal finds the main thread in Thread.start() or Thread.join().
    with threading._active_limbo_lock, getattr(threading, "_shutdown_locks_lock", threading.Lock()):
        signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize("background", [False, True])
def test_a_handler_saves_while_the_main_thread_holds_threadings_locks(tmp_path, background):
    assert status_of(in_a_process(save_inside_threading, tmp_path, background)) == 0
    assert Manager(tmp_path).steps() == [1, 2]


def test_ctrl_c_in_wait_leaves_the_running_save_its_snapshot(tmp_path, monkeypatch, ctrl_c):
    released, write = threading.Event(), os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda *given: (released.wait(20), write(*given))[1])
    manager = Manager(tmp_path, background=True)
    manager.save(at(1, 3_000_000))
    threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        manager.wait()
    threading.Timer(0.1, released.set).start()
    manager.save(at(2, 3_000_000))
    assert manager.steps() == [1, 2]
    assert all(holds_its_step(manager.load(step)) for step in (1, 2))


@pytest.mark.parametrize(("presses", "steps"), [(1, [2]), (2, [1])])
def test_one_ctrl_c_lets_a_save_finish_and_two_dont(tmp_path, monkeypatch, ctrl_c, presses, steps):
    manager = Manager(tmp_path, keep_last=1)
    manager.save(at(1))
    pending, sync = list(range(presses)), os.fsync

    def interrupted(descriptor):
        while pending:
            pending.pop()
            ctrl_c()
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", interrupted)
    with pytest.raises(KeyboardInterrupt):
        manager.save(at(2))
    assert manager.steps() == steps
    manager.save(at(3))
    assert os.listdir(tmp_path) == ["step-00000003.ckptfmt"]


def test_deferred_handlers_all_run_at_the_end_of_the_outermost_block(ctrl_c):
    events = []

    def handler(*_):
        events.append("handled")

    def interrupted():
        with signals_deferred():
            with signals_deferred():
                ctrl_c()
                signal.raise_signal(signal.SIGUSR1)
            events.append("finished")

    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            interrupted()
    finally:
        assert signal.signal(signal.SIGUSR1, before) is handler
    assert events == ["finished", "handled"]


@pytest.mark.parametrize("background", [False, True])
def test_threads_take_turns(tmp_path, background):
    manager = Manager(tmp_path, background=background)

    def work(first):
        for step in range(first, 24, 3):
            manager.save(at(step, 50_000))

    threads = [threading.Thread(target=work, args=(first,)) for first in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert manager.steps() == list(range(24))
    assert all(holds_its_step(ckptfmt.load(manager.path(step))) for step in range(24))


def save_steps(folder, steps, options):
    manager = Manager(folder, **options)
    if options.get("keep_last"):
        manager.load().close()
    for step in steps:
        manager.save(Checkpoint(weights=at(step).weights, step=step, state={"pid": os.getpid()}))


@pytest.mark.parametrize("shard_size", [None, 200])
def test_two_processes_that_reach_the_same_steps_lose_nothing(tmp_path, shard_size):
    options = {"max_shard_size": shard_size}
    writers = [in_a_process(save_steps, tmp_path, range(10), options) for _ in range(2)]
    assert list(map(status_of, writers)) == [0, 0]
    saved = {(save.step, save.state["pid"]) for save in map(ckptfmt.load, tmp_path.iterdir())}
    assert saved == {(step, writer.pid) for step in range(10) for writer in writers}


@pytest.mark.filterwarnings("error::ckptfmt.CheckpointWarning")
@pytest.mark.parametrize("shard_size", [None, 200])
def test_a_reader_survives_pruning(tmp_path, shard_size):
    options = {"keep_last": 1, "max_shard_size": shard_size}
    Manager(tmp_path, **options).save(at(0))
    first, reader = Manager(tmp_path).load(), Manager(tmp_path)
    writer, steps = in_a_process(save_steps, tmp_path, range(1, 60), options), []
    while writer.is_alive():
        for checkpoint in (reader.load(), ckptfmt.load(tmp_path)):
            steps.append(checkpoint.step)
            assert holds_its_step(checkpoint)
    assert (status_of(writer), reader.steps(), steps) == (0, [59], sorted(steps))
    assert holds_its_step(first)


def test_a_save_from_an_exit_handler_is_finished(tmp_path):
    script = """
import atexit, ckptfmt, numpy
manager = ckptfmt.Manager(".", background=True)
atexit.register(manager.save, ckptfmt.Checkpoint(weights={"w": numpy.ones(2**21)}, step=1))
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert Manager(tmp_path).steps() == [1]


def test_the_manuals_recipe_ends_as_a_run_that_was_never_stopped(tmp_path):
    page = (Path(__file__).parents[2] / "docs/resume.md").read_text("utf-8")
    [recipe] = re.findall(r"(?ms)^```python\n(# train\.py\n.*?)^```", page)

    def start(folder, steps):
        (tmp_path / "train.py").write_text(recipe.replace("step < 2000", f"step < {steps}"))
        command = [sys.executable, "-u", "train.py", folder]
        return subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True)

    reached = []
    for number, status in ((signal.SIGTERM, 143), (signal.SIGKILL, -signal.SIGKILL)):
        with start("stopped", 10**9) as process:
            process.stdout.readline()
            process.stdout.readline()
            process.send_signal(number)
            said = process.stdout.read()
        assert process.returncode == status
        reached.append(ckptfmt.load(tmp_path / "stopped").step)
        if number == signal.SIGTERM:
            assert said.endswith(f"stopped at step {reached[-1]}\n")
    assert 0 < reached[0] < reached[1]
    end = reached[1] + 200
    for folder in ("stopped", "whole"):
        with start(folder, end) as process:
            process.stdout.read()
        assert process.returncode == 0
    stopped, whole = (ckptfmt.load(tmp_path / folder) for folder in ("stopped", "whole"))
    assert stopped.step == end
    # The state has Python's and NumPy's generators, which the recipe neither seeds nor uses.
    assert ckptfmt.diff(replace(stopped, state={}), replace(whole, state={})).equal
