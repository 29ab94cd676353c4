"""File systems that lack something, or that report an error late."""

import errno
import fcntl
import os
import stat

import numpy as np
import pytest

import ckptfmt
from ckptfmt._storage import kernel

OUTPUTS = {
    "a.ckptfmt": {},
    "a.h5": {},
    "shards.ckptfmt": {"max_shard_size": 100},
    "a.safetensors.index.json": {},
    "folder": {"format": "huggingface"},
}
each_output = pytest.mark.parametrize("name", OUTPUTS)


def save(path, value, **options):
    checkpoint = ckptfmt.Checkpoint(weights={"w": np.full(4, value, np.float32)})
    ckptfmt.save(checkpoint, path, **OUTPUTS[path.name], **options)


def value_at(path):
    with ckptfmt.load(path) as checkpoint:
        return checkpoint.weights["w"][0]


def failing_with(code):
    def fail(*arguments):
        raise OSError(code, os.strerror(code))

    return fail


@each_output
@pytest.mark.parametrize("fsync", [False, True])
def test_an_error_that_only_close_reports_fails_the_save(tmp_path, name, fsync):
    save(tmp_path / name, 1)
    before, close = sorted(tmp_path.rglob("*")), os.close

    def over_quota(descriptor):
        is_written = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
        close(descriptor)
        if is_written:
            failing_with(errno.EDQUOT)()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "close", over_quota)
        with pytest.raises(ckptfmt.StorageError, match="quota"):
            save(tmp_path / name, 2, fsync=fsync)
    assert (value_at(tmp_path / name), sorted(tmp_path.rglob("*"))) == (1, before)


@pytest.mark.parametrize(("code", "call"), [(None, "full"), (errno.ENOTSUP, "plain")])
def test_the_drive_is_flushed_where_that_takes_a_call_of_its_own(tmp_path, monkeypatch, code, call):
    events = []

    def note(kind, descriptor):
        events.append((kind, stat.S_ISDIR(os.fstat(descriptor).st_mode)))

    def control(descriptor, command):
        assert command == fcntl.F_FULLFSYNC
        if code:
            failing_with(code)()
        note("full", descriptor)

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", lambda descriptor: note("plain", descriptor))
    save(tmp_path / "a.ckptfmt", 1)
    assert events == [(call, False), (call, True)]
    code = errno.EIO
    with pytest.raises(ckptfmt.StorageError, match="Input/output"):
        save(tmp_path / "a.ckptfmt", 2)


@each_output
@pytest.mark.parametrize("code", [errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM])
def test_permissions_and_locks_are_not_needed(tmp_path, monkeypatch, name, code):
    for module, function in ((os, "chmod"), (os, "fchmod"), (fcntl, "flock")):
        monkeypatch.setattr(module, function, failing_with(code))
    for value in (1, 2):
        save(tmp_path / name, value)
    assert value_at(tmp_path / name) == 2
    assert not list(tmp_path.rglob(".*"))


@each_output
@pytest.mark.parametrize("code", [errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM])
def test_a_file_system_without_rename_is_refused_by_name(tmp_path, monkeypatch, name, code):
    save(tmp_path / name, 1)
    monkeypatch.setattr(os, "replace", failing_with(code))
    monkeypatch.setattr(kernel, "exchange", lambda first, second: False)
    with pytest.raises(ckptfmt.StorageError, match=r"cannot write: .* rename .*into place"):
        save(tmp_path / name, 2)
    assert value_at(tmp_path / name) == 1
    assert not list(tmp_path.rglob(".*"))
