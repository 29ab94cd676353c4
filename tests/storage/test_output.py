import io
import os
import stat
import threading

import numpy as np
import pytest

import ckptfmt
from ckptfmt import Checkpoint, DType, Tensor
from ckptfmt._model.blob import CHUNK, Generated
from ckptfmt._storage.output import Output, WriteOptions


def numbered(step):
    return Checkpoint(weights={"w": np.full(4, step, np.float32)}, step=step)


def failing():
    def generate():
        yield bytes(2 * CHUNK)
        raise KeyboardInterrupt

    tensor = Tensor._lazy(DType.UINT8, (3 * CHUNK,), Generated(3 * CHUNK, generate))
    return Checkpoint(weights={"w": tensor})


@pytest.mark.parametrize("suffix", ["ckptfmt", "pt", "onnx", "h5", "npz", "index.json"])
def test_an_interrupted_save_leaves_the_old_file_and_nothing_else(tmp_path, suffix):
    path = tmp_path / f"run.{suffix}"
    ckptfmt.save(numbered(1), path)
    before = sorted(os.listdir(tmp_path))
    with pytest.raises(KeyboardInterrupt):
        ckptfmt.save(failing(), path)
    assert ckptfmt.load(path).step == 1
    assert sorted(os.listdir(tmp_path)) == before


def test_an_interrupted_save_leaves_a_stream_empty():
    stream = io.BytesIO()
    with pytest.raises(KeyboardInterrupt):
        ckptfmt.save(failing(), stream)
    assert stream.getvalue() == b""


@pytest.mark.parametrize(
    ("fsync", "expected"), [(True, ["file", "rename", "folder"]), (False, ["rename"])]
)
def test_the_file_is_synced_then_renamed_then_its_folder(tmp_path, monkeypatch, fsync, expected):
    events, replace = [], os.replace

    def sync(descriptor):
        events.append("folder" if stat.S_ISDIR(os.fstat(descriptor).st_mode) else "file")

    monkeypatch.setattr(os, "fsync", sync)
    monkeypatch.setattr(os, "replace", lambda *paths: (events.append("rename"), replace(*paths)))
    ckptfmt.save(numbered(1), tmp_path / "run", fsync=fsync)
    assert events == expected


def test_permissions_follow_the_umask_and_then_the_old_file(tmp_path):
    path, old_mask = tmp_path / "run", os.umask(0o027)
    try:
        ckptfmt.save(numbered(1), path)
    finally:
        os.umask(old_mask)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    path.chmod(0o600)
    ckptfmt.save(numbered(2), path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_link_is_written_through(tmp_path):
    (tmp_path / "latest").symlink_to("run")
    ckptfmt.save(numbered(1), tmp_path / "latest")
    assert (tmp_path / "latest").is_symlink()
    assert ckptfmt.load(tmp_path / "run").step == 1


def test_a_named_pipe_carries_a_checkpoint(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    sender = threading.Thread(target=ckptfmt.save, args=(numbered(5), pipe))
    sender.start()
    assert ckptfmt.load(pipe).weights["w"][0] == 5
    sender.join()
    assert pipe.is_fifo()


def test_a_checkpoint_can_be_saved_over_its_own_file(tmp_path):
    ckptfmt.save(numbered(3), path := tmp_path / "run")
    with ckptfmt.load(path) as checkpoint:
        ckptfmt.save(checkpoint, path, format="npz")
    assert np.load(path)["w"][0] == 3


def test_a_name_of_the_greatest_length_is_saved(tmp_path):
    ckptfmt.save(numbered(1), path := tmp_path / ("é" * 127))
    assert ckptfmt.load(path).step == 1


def test_system_errors_are_ours_and_pythons(tmp_path):
    with pytest.raises(FileNotFoundError, match="cannot write: No such file") as caught:
        ckptfmt.save(numbered(1), tmp_path / "absent" / "run")
    assert isinstance(caught.value, ckptfmt.CheckpointError)
    with pytest.raises(ckptfmt.StorageError, match="it is a folder"):
        ckptfmt.save(numbered(1), tmp_path)


def test_each_loss_has_one_line():
    with pytest.raises(ckptfmt.RefusedError) as caught:
        Output(io.BytesIO(), WriteOptions()).lose(["a", "b\nc"])
    assert str(caught.value).splitlines()[1:-1] == ["  a", "  b\\nc"]
