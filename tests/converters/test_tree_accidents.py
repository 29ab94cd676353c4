"""Accidents around the files of Keras, flax and HDF5. None may destroy or mix data."""

import contextlib
import os
import zipfile
from dataclasses import replace

import h5py
import numpy as np
import pytest

import ckptfmt
from ckptfmt import Checkpoint, CheckpointError, StorageError
from ckptfmt._storage.drafts import TemporaryFile
from tests.converters.helpers import assert_same_array, read_all, save

SUFFIXES = [".keras", ".weights.h5", ".msgpack", ".h5"]
SMALL, LARGE = 100, 3_000_000


def checkpoint_with(weight, suffix, folder):
    """A checkpoint of this one weight, with the layout that the suffix's format needs."""
    if suffix in (".msgpack", ".h5"):
        return Checkpoint(weights={"w": weight})
    path = folder / "layout.weights.h5"
    with h5py.File(path, "w") as file:
        file["vars/0"] = weight
    if suffix == ".keras":
        with zipfile.ZipFile(folder / "layout.keras", "w") as archive:
            archive.writestr("config.json", "{}")
            archive.writestr("metadata.json", "{}")
            archive.write(path, "model.weights.h5")
        path = folder / "layout.keras"
    with ckptfmt.load(path) as template:
        return Checkpoint(weights={"0": weight}, origin=template.origin)


def the_weight_in(path):
    with read_all(path) as checkpoint:
        [weight] = checkpoint.weights.values()
        return weight.numpy()


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_a_weight_that_changes_during_a_save_gives_a_sound_file_or_an_error(
    tmp_path, monkeypatch, suffix, size
):
    weight = np.zeros(size, "f4")
    checkpoint = checkpoint_with(weight, suffix, tmp_path)
    path = save(checkpoint, tmp_path / f"model{suffix}")
    write_at = TemporaryFile.write_at

    def train_and_write(*arguments, **options):
        np.add(weight, 1, out=weight)
        return write_at(*arguments, **options)

    with monkeypatch.context() as patch, contextlib.suppress(CheckpointError):
        patch.setattr(TemporaryFile, "write_at", train_and_write)
        save(checkpoint, path)
    assert weight[0] > 0
    assert the_weight_in(path).shape == (size,)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_save_replaces_its_own_file_and_nothing_beside_it(tmp_path, suffix):
    old, new = (checkpoint_with(np.full(SMALL, n, "f4"), suffix, tmp_path) for n in (1, 2))
    path = save(old, tmp_path / f"model{suffix}")
    for name in ("config.json", "metadata.json", "model.weights.json", f"{path.name}.bak"):
        (tmp_path / name).write_text(name)
    before = files_in(tmp_path)
    with ckptfmt.load(path) as still_open:
        save(new, path)
        assert_same_array(next(iter(still_open.weights.values())), np.full(SMALL, 1, "f4"))
    assert_same_array(the_weight_in(path), np.full(SMALL, 2, "f4"))
    assert files_in(tmp_path) == before | {path: path.read_bytes()}


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_file_can_be_converted_and_reset_onto_itself(tmp_path, run, suffix):
    weight = np.arange(LARGE, dtype="f4")
    path = save(checkpoint_with(weight, suffix, tmp_path), tmp_path / f"model{suffix}")
    run("convert", path, path, "--force")
    run("reset", path, path, "-o", path, "--force")
    assert_same_array(the_weight_in(path), weight)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_folder_is_never_replaced_by_a_file(tmp_path, suffix):
    source = save(checkpoint_with(np.ones(SMALL, "f4"), suffix, tmp_path), tmp_path / f"a{suffix}")
    folder = tmp_path / f"unzipped{suffix}"
    folder.mkdir()
    for name in ("config.json", "metadata.json", "model.weights.h5"):
        (folder / name).write_text(name)
    before = files_in(tmp_path)
    with pytest.raises(StorageError, match="folder"):
        ckptfmt.convert(source, folder)
    assert files_in(tmp_path) == before


@pytest.mark.parametrize("suffix", [".keras", ".weights.h5", ".msgpack"])
def test_a_refused_save_leaves_the_old_file(tmp_path, suffix):
    checkpoint = checkpoint_with(np.ones(SMALL, "f4"), suffix, tmp_path)
    path = save(checkpoint, tmp_path / f"model{suffix}")
    before = files_in(tmp_path)
    with pytest.raises(ckptfmt.RefusedError, match="seen"):
        save(replace(checkpoint, state={"seen": {1, 2}}), path)
    assert files_in(tmp_path) == before


def overwrite_in_place(path, data):
    """As `cp` does. The time is moved on, since a clock may be coarser than this test is long."""
    modified = path.stat().st_mtime
    path.write_bytes(data)
    os.utime(path, (modified + 1, modified + 1))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_source_that_is_overwritten_while_it_is_open_raises(tmp_path, suffix):
    old, new = (checkpoint_with(np.full(LARGE, n, "f4"), suffix, tmp_path) for n in (1, 2))
    path, other = save(old, tmp_path / f"model{suffix}"), save(new, tmp_path / f"other{suffix}")
    with ckptfmt.load(path) as checkpoint:
        overwrite_in_place(path, other.read_bytes())
        with pytest.raises(StorageError, match="while it was open"):
            save(checkpoint, tmp_path / "out.ckptfmt")
    assert not (tmp_path / "out.ckptfmt").exists()


def test_an_overwritten_source_raises_through_h5py_too(tmp_path):
    path, other = tmp_path / "model.h5", tmp_path / "other.h5"
    for value, where in enumerate((path, other)):
        with h5py.File(where, "w") as file:
            file.create_dataset("w", data=np.full(LARGE, value, "f4"), chunks=(LARGE // 4,))
    with ckptfmt.load(path) as checkpoint:
        overwrite_in_place(path, other.read_bytes())
        with pytest.raises(StorageError, match="while it was open"):
            checkpoint.weights["w"].numpy()
