"""Files that are read through a map: a writer waits, and never causes a crash or a wrong value."""

import fcntl
import os
import signal
import subprocess
import sys
import time
from contextlib import closing

import numpy as np
import pytest

import ckptfmt
from ckptfmt._storage import kernel, leases, parallel_reads
from ckptfmt._storage.parallel_reads import Reader, read_all, read_through

WEIGHTS = {
    name: np.random.default_rng(size).standard_normal(size, np.float32)
    for name, size in {"long": 2**21 + 5, "tiny": 3, "middling": 2**17}.items()
}


@pytest.fixture(autouse=True)
def needs_leases(tmp_path):
    with open(tmp_path / "probe", "wb") as probe:
        if not kernel.is_on_local_disk(probe.fileno()):
            pytest.skip("leases are taken only on Linux's local disks")


@pytest.fixture
def path(tmp_path):
    ckptfmt.save(ckptfmt.Checkpoint(weights=WEIGHTS), tmp_path / "a.ckptfmt", fsync=False)
    return tmp_path / "a.ckptfmt"


def filled(fill, checkpoint):
    arrays = {name: np.zeros_like(array) for name, array in WEIGHTS.items()}
    fill((checkpoint.weights[name]._blob, array.view("u1").data) for name, array in arrays.items())
    return arrays


def assert_whole(arrays):
    for name, array in WEIGHTS.items():
        np.testing.assert_array_equal(arrays[name], array)


def is_leased(path):
    try:
        os.close(os.open(path, os.O_WRONLY | os.O_NONBLOCK))
    except BlockingIOError:
        return True
    return False


def flip_a_byte(path):
    with open(path, "r+b") as file:
        file.seek(2**20)
        byte = file.read(1)[0]
        file.seek(2**20)
        file.write(bytes([byte ^ 1]))


def wait_for_a_writer(reader):
    (lease,) = reader._leases._leases.values()
    deadline = time.monotonic() + 60
    while lease.holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_truncation_waits_for_the_reader_and_sends_it_no_signal(path):
    heard = []
    signals = (signal.SIGIO, signal.SIGURG)
    handlers = [signal.signal(number, lambda *args: heard.append(args)) for number in signals]
    try:
        with ckptfmt.load(path) as checkpoint, closing(Reader()) as reader:
            reader.check(checkpoint.weights.values())
            writer = subprocess.Popen([sys.executable, "-c", f"open({str(path)!r}, 'wb')"])
            wait_for_a_writer(reader)
            arrays = filled(reader.fill, checkpoint)
        assert writer.wait(30) == 0
    finally:
        for number, handler in zip(signals, handlers, strict=True):
            signal.signal(number, handler)
    assert_whole(arrays)
    assert path.stat().st_size == 0
    assert not heard


@pytest.mark.parametrize("change", [flip_a_byte, lambda path: os.truncate(path, 1000)])
def test_a_change_after_the_lease_has_run_out_is_found(path, change):
    with ckptfmt.load(path) as checkpoint, closing(Reader()) as reader:
        reader.check(checkpoint.weights.values())
        (lease,) = reader._leases._leases.values()
        fcntl.fcntl(lease._descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)  # As the kernel would.
        wait_for_a_writer(reader)
        change(path)
        with pytest.raises(ckptfmt.CheckpointError, match="replaced|damaged|shrank"):
            filled(reader.fill, checkpoint)


@pytest.mark.parametrize("pause_in", ["fcntl", "map_in"])
def test_a_lease_that_runs_out_while_a_thread_is_paused_is_not_relied_on(
    path, monkeypatch, pause_in
):
    """The file is emptied just after a call has found all well. A read of the map would crash."""
    module = {"fcntl": fcntl, "map_in": kernel}[pause_in]
    call, ask = getattr(module, pause_in), fcntl.fcntl
    with ckptfmt.load(path) as checkpoint, closing(Reader()) as reader:
        reader.check(checkpoint.weights.values())
        (lease,) = reader._leases._leases.values()

        def pausing(*arguments):
            result = call(*arguments)
            monkeypatch.undo()
            ask(lease._descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
            time.sleep(leases._FRESH_SECONDS)
            os.truncate(path, 0)
            return result

        time.sleep(leases._FRESH_SECONDS)
        monkeypatch.setattr(module, pause_in, pausing)
        middling = checkpoint.weights["middling"]
        with pytest.raises(ckptfmt.InvalidFileError, match="shrank"):
            reader.fill([(middling._blob, memoryview(bytearray(middling.nbytes)))])


def test_a_file_without_checksums_that_changed_since_it_was_opened_is_refused(tmp_path):
    path = tmp_path / "a.safetensors"
    ckptfmt.save(ckptfmt.Checkpoint(weights=WEIGHTS), path)
    with ckptfmt.load(path, ignore_manifest=True) as checkpoint:
        flip_a_byte(path)
        os.utime(path, ns=(1, 1))
        with pytest.raises(ckptfmt.StorageError, match="replaced while it was open"):
            filled(read_all, checkpoint)


def test_damage_is_named_and_leaves_no_lease(path):
    flip_a_byte(path)
    with ckptfmt.load(path) as checkpoint:
        with pytest.raises(ckptfmt.InvalidFileError, match="'long' is damaged"):
            read_through(checkpoint.weights.values())
        assert not is_leased(path)


def test_a_file_that_is_open_for_writing_is_checked_at_every_read(path):
    with open(path, "r+b"), ckptfmt.load(path) as checkpoint, closing(Reader()) as reader:
        reader.check(checkpoint.weights.values())
        assert_whole(filled(reader.fill, checkpoint))
        flip_a_byte(path)
        with pytest.raises(ckptfmt.CheckpointError, match="replaced|damaged"):
            filled(reader.fill, checkpoint)


def test_pages_that_the_disk_fails_to_deliver_are_never_touched(path, monkeypatch):
    monkeypatch.setattr(kernel, "map_in", lambda mapped: False)
    monkeypatch.setattr(parallel_reads, "copy", None)
    with ckptfmt.load(path) as checkpoint:
        assert_whole(filled(read_all, checkpoint))


def test_a_child_that_inherits_the_descriptor_does_not_prolong_the_lease(path):
    with ckptfmt.load(path) as checkpoint, closing(Reader()) as reader:
        reader.check(checkpoint.weights.values())
        (lease,) = reader._leases._leases.values()
        child = subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=[lease._descriptor])
        assert is_leased(path)
    with child:
        assert not is_leased(path)


def test_shards_beyond_the_most_leases_are_read_too(tmp_path, monkeypatch):
    monkeypatch.setattr(leases, "_MOST_LEASES", 2)
    ckptfmt.save(ckptfmt.Checkpoint(weights=WEIGHTS), tmp_path / "a.ckptfmt", max_shard_size=2**19)
    descriptors = len(os.listdir("/proc/self/fd"))
    with ckptfmt.load(tmp_path / "a.ckptfmt") as checkpoint, closing(Reader()) as reader:
        reader.check(checkpoint.weights.values())
        assert_whole(filled(reader.fill, checkpoint))
        assert sum(map(is_leased, (tmp_path / "a.ckptfmt").iterdir())) == 2
    assert len(os.listdir("/proc/self/fd")) <= descriptors
