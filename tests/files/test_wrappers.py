"""Checkpoints in compressed files and archives."""

import bz2
import gzip
import io
import lzma
import os
import pickle
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tracemalloc
import zipfile
from importlib import import_module

import numpy as np
import pytest

import ckptfmt
from ckptfmt import Checkpoint, InvalidFileError, UnsupportedError
from ckptfmt._model import limits
from ckptfmt._storage.wrappers import ZSTD
from tests.converters.helpers import assert_same_checkpoint, save, training_checkpoint
from tests.fuzz.wrapped import tar_of, zip_of

WRAPPERS = {
    "gzip": gzip.compress,
    "bzip2": bz2.compress,
    "xz": lambda data: lzma.compress(data, preset=0),
    "zstd": lambda data: import_module(ZSTD).compress(data),
    "tar": lambda data: tar_of({"./run/a.pt": data, "./run/notes.txt": b"hello"}),
    "zip": lambda data: zip_of({"a/b": data, "__MACOSX/a/._b": b"x"}, zipfile.ZIP_DEFLATED),
    "tar.gz": lambda data: gzip.compress(tar_of({"a": data})),
    "gz.zip": lambda data: zip_of({"a.gz": gzip.compress(data)}),
}


def saved(checkpoint=None, format="torch"):
    checkpoint = checkpoint or Checkpoint(weights={"w": np.arange(3.0)})
    return save(checkpoint, io.BytesIO(), format).getvalue()


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.mark.parametrize("format", ["ckptfmt", "torch", "hdf5"])
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_any_format_in_any_wrapper(tmp_path, scratch, wrap, format):
    (path := tmp_path / "wrapped").write_bytes(wrap(saved(training_checkpoint(), format)))
    with ckptfmt.load(path) as checkpoint:
        assert_same_checkpoint(checkpoint, training_checkpoint())
    assert ckptfmt.validate(io.BytesIO(path.read_bytes()), format=format).format == format
    assert not list(scratch.iterdir())


@pytest.mark.parametrize("kind", ["gztar", "zip"])
def test_folders_and_runs_in_archives(tmp_path, scratch, kind):
    run = tmp_path / "run"
    run.mkdir()
    for step in (1, 2):
        checkpoint = Checkpoint(weights={"a": np.ones(40), "b": np.zeros(40)}, step=step)
        save(checkpoint, run / f"step-0000000{step}.ckptfmt", max_shard_size=400)
    path = shutil.make_archive(tmp_path / "packed", kind, tmp_path, "run")
    with ckptfmt.load(path) as loaded:
        assert_same_checkpoint(loaded, checkpoint)
    with ckptfmt.load(path, assume={"member": "step-00000001.ckptfmt"}) as loaded:
        assert loaded.step == 1
    assert not list(scratch.iterdir())


def test_what_a_killed_reader_unpacked_is_cleared_by_the_next(tmp_path, scratch):
    (path := tmp_path / "a.tar").write_bytes(tar_of({"a.pt": saved()}))
    code = "import os, sys, ckptfmt; ckptfmt.load(sys.argv[1]); os._exit(0)"
    with ckptfmt.load(path):
        in_use = set(scratch.iterdir())
        environment = os.environ | {"TMPDIR": str(scratch)}
        subprocess.run([sys.executable, "-c", code, path], env=environment, check=True)
        assert in_use < set(scratch.iterdir())
        ckptfmt.load(path).close()
        assert set(scratch.iterdir()) == in_use


def test_a_nemo_model_tells_what_else_it_has(tmp_path):
    files = {"./model_config.yaml": b"a: 1", "./model_weights.ckpt": saved()}
    (path := tmp_path / "a.nemo").write_bytes(tar_of(files))
    report = ckptfmt.convert(path, tmp_path / "a.safetensors")
    assert report.weights == 1
    assert any("'model_config.yaml'" in note for note in report.notes)
    with pytest.raises(ckptfmt.RefusedError, match="it is packed"):
        ckptfmt.convert(path, path)
    with pytest.raises(ckptfmt.RefusedError, match="it is packed"):
        ckptfmt.reset(path, tmp_path / "a.safetensors", path)


def test_one_of_several_checkpoints_is_chosen_by_name():
    inner = zip_of({"e.pt": saved()})
    packed = tar_of({"a.pt": saved(), "b.pt": saved(Checkpoint(step=2)), "c/d.zip": inner})
    with pytest.raises(UnsupportedError, match="member.* among 'a.pt', 'b.pt'"):
        ckptfmt.load(io.BytesIO(packed))
    assert ckptfmt.load(io.BytesIO(packed), assume={"member": "b.pt"}).step == 2
    assert "w" in ckptfmt.load(io.BytesIO(packed), assume={"member": "c/d.zip"}).weights
    with pytest.raises(ckptfmt.UsageError, match="no member '..'"):
        ckptfmt.load(io.BytesIO(packed), assume={"member": "../a.pt"})


def test_pickles_and_archives_do_not_rival_a_folders_checkpoint(tmp_path):
    (tmp_path / "data.gz").write_bytes(gzip.compress(saved(Checkpoint(step=1))))
    assert ckptfmt.load(tmp_path).step == 1
    (tmp_path / "args.pkl").write_bytes(pickle.dumps({"a": 1}))
    save(Checkpoint(step=2), tmp_path / "a.pt")
    assert ckptfmt.load(tmp_path).step == 2


@pytest.mark.parametrize("pack", [tar_of, zip_of])
@pytest.mark.parametrize("name", ["../out", "a/../../out", "..\\out", "{tmp_path}/out"])
def test_no_member_leaves_the_archive(tmp_path, scratch, pack, name):
    with pytest.raises(InvalidFileError, match="no file inside it"):
        ckptfmt.load(io.BytesIO(pack({name.format(tmp_path=tmp_path): saved()})))
    assert list(tmp_path.rglob("*")) == [scratch]


@pytest.mark.parametrize(
    ("kind", "target", "message"),
    [
        (tarfile.SYMTYPE, "../x", "symbolic link"),
        (tarfile.LNKTYPE, "../x", "no file inside it"),
        (tarfile.LNKTYPE, "x", "which it lacks"),
    ],
)
def test_links_lead_nowhere_else(kind, target, message):
    member = tarfile.TarInfo("a.pt")
    member.type, member.linkname = kind, target
    with pytest.raises(ckptfmt.CheckpointError, match=message):
        ckptfmt.load(io.BytesIO(member.tobuf() + bytes(1024)))


def test_hard_links_are_files(tmp_path):
    (folder := tmp_path / "in").mkdir()
    os.link(save(Checkpoint(step=1), folder / "a.pt"), folder / "b.pt")
    path = shutil.make_archive(tmp_path / "packed", "tar", folder)
    assert ckptfmt.load(path, assume={"member": "b.pt"}).step == 1


@pytest.mark.parametrize("name", ["gzip", "bzip2", "xz", "zstd"])
def test_a_compressed_file_that_is_cut_short(name):
    with pytest.raises(InvalidFileError, match="cut short"):
        ckptfmt.load(io.BytesIO(WRAPPERS[name](saved())[:-3]))


def test_a_tar_archive_that_ends_between_two_files():
    packed = tar_of({"model.pt": saved(), "optimizer.txt": b"x"})
    with pytest.raises(InvalidFileError, match="cut short"):
        ckptfmt.load(io.BytesIO(packed[: packed.index(b"optimizer.txt")]))


def test_bombs_are_refused(monkeypatch, scratch):
    monkeypatch.setattr(limits, "EXPANSION_FREE", 2**20)
    monkeypatch.setattr(limits, "ARCHIVE_FILES", 2)
    nested = saved()
    for _ in range(limits.WRAPPERS + 1):
        nested = gzip.compress(nested)
    bombs = {
        "would expand": gzip.compress(gzip.compress(bytes(2**23))),
        "times over": nested,
        "over 2 files": zip_of(dict.fromkeys("abc", b"x")),
    }
    for message, bomb in bombs.items():
        with pytest.raises(UnsupportedError, match=message):
            ckptfmt.load(io.BytesIO(bomb))
    assert not list(scratch.iterdir())


@pytest.mark.parametrize("protocol", [2, 5])
def test_memory_does_not_grow_with_a_compressed_pickle(tmp_path, protocol):
    with gzip.open(path := tmp_path / "a.pkl.gz", "wb", compresslevel=1) as file:
        pickle.dump({"w": np.ones(2**24, "f4")}, file, protocol)
    tracemalloc.start()
    try:
        with ckptfmt.load(path) as checkpoint:
            chunks = checkpoint.weights["w"].chunks()
            assert sum(np.frombuffer(chunk, "f4").sum() for chunk in chunks) == 2**24
        assert tracemalloc.get_traced_memory()[1] < 40 * 2**20
    finally:
        tracemalloc.stop()
