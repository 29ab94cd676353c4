"""The folder form of the native format."""

import errno
import json
import multiprocessing
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import safetensors
from hypothesis import given
from hypothesis import strategies as st

import ckptfmt
from ckptfmt import Checkpoint, DType, Manager, Optimizer, Tensor
from ckptfmt._model.blob import CHUNK, Generated, InMemory
from ckptfmt._model.pieces import Grid, Tiled
from ckptfmt._storage.files import FileBlob
from ckptfmt._storage.parallel_reads import read_all


def at(step):
    weight = np.arange(60, dtype="f4").reshape(10, 6) + step
    return Checkpoint(
        weights={"w": weight, "tied": weight, "same": np.ones(20, "f4"), "none": np.ones((0, 3))},
        optimizers={"main": Optimizer(slots={"w": {"m": -weight, "step": np.array(step)}})},
        step=step,
        state={"history": np.arange(40.0), 3: ()},
    )


def shards_in(folder):
    return sorted(folder.glob("shard-*"))


def flip_last_byte(path):
    path.write_bytes(path.read_bytes()[:-1] + bytes([path.read_bytes()[-1] ^ 1]))


@pytest.mark.parametrize("size", [1, 20, 50, 100, "1kB"])
def test_shards_keep_to_their_size_and_open_in_safetensors(tmp_path, size):
    ckptfmt.save(at(1), tmp_path / "run", max_shard_size=size)
    assert ckptfmt.diff(tmp_path / "run", at(1)).equal
    assert ckptfmt.load(tmp_path / "run").aliases == {"tied": "w"}
    pieces = []
    for path in shards_in(tmp_path / "run"):
        found = dict(safetensors.deserialize(path.read_bytes()))
        assert sum(len(piece["data"]) for piece in found.values()) <= max(
            8, {"1kB": 1000}.get(size, size)
        )
        pieces += [bytes(found["w"]["data"])] if "w" in found else []
    assert b"".join(pieces) == at(1).weights["w"].tobytes()


@pytest.mark.parametrize("size", [7, 1000])
def test_every_dtype(tmp_path, size):
    weights = {dtype.value: np.ones((3, 3), dtype.numpy()) for dtype in DType}
    ckptfmt.save(Checkpoint(weights=weights), tmp_path, max_shard_size=size)
    assert ckptfmt.diff(tmp_path, Checkpoint(weights=weights)).equal


def test_equal_content_gives_equal_folders(tmp_path):
    for name in "ab":
        ckptfmt.save(at(1), tmp_path / name, max_shard_size=100)
    a, b = ({p.name: p.read_bytes() for p in (tmp_path / name).iterdir()} for name in "ab")
    assert a == b


@given(st.data())
def test_any_grid_reads_like_the_array(data):
    lengths = data.draw(st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=3), max_size=3))
    grid, dtype = Grid(tuple(map(tuple, lengths))), data.draw(st.sampled_from(["u1", "f4", "c16"]))
    array = np.arange(np.prod(grid.shape, dtype=int)).astype(dtype).reshape(grid.shape)

    def piece(cell):
        return InMemory(array[grid.box(cell).slices].tobytes())

    blob = Tiled(grid, array.itemsize, piece, is_random_access=True)
    tensor = Tensor._lazy(Tensor(array).dtype, grid.shape, blob)
    assert b"".join(tensor.chunks()) == tensor.tobytes() == array.tobytes()
    start = data.draw(st.integers(0, array.nbytes))
    stop = data.draw(st.integers(start, array.nbytes))
    assert bytes(blob.read(start, stop - start)) == array.tobytes()[start:stop]
    forward = st.builds(slice, *[st.none() | st.integers(-9, 9)] * 2, st.integers(1, 3))
    index = tuple(data.draw(forward | st.integers(-n, n - 1)) for n in grid.shape)
    assert np.array_equal(tensor[index], array[index])
    read_all([(blob, memoryview(filled := bytearray(array.nbytes)))])
    assert filled == array.tobytes()


def test_a_slice_is_read_and_verified_without_the_rest(tmp_path):
    weight = at(0).weights["w"].numpy()
    ckptfmt.save(Checkpoint(weights={"w": weight}), tmp_path, max_shard_size=12)
    for path in shards_in(tmp_path)[::2]:  # The left half of every row.
        flip_last_byte(path)
    tensor = ckptfmt.load(tmp_path).weights["w"]
    assert np.array_equal(tensor[2:9, 3:], weight[2:9, 3:])
    with pytest.raises(ckptfmt.InvalidFileError, match="shard-00004.*'w' is damaged"):
        tensor[2, 2]


@pytest.mark.parametrize("how", ["chunks", "read_all", "column"])
def test_no_chunk_is_read_twice(tmp_path, monkeypatch, how):
    weight = np.zeros((5 * CHUNK // 1000, 1000), "u1")
    ckptfmt.save(Checkpoint(weights={"w": weight}), tmp_path, max_shard_size=int(2.3 * CHUNK))
    tensor, sizes, read = ckptfmt.load(tmp_path).weights["w"], [], FileBlob.read_into
    monkeypatch.setattr(FileBlob, "read_into", lambda *a: (sizes.append(len(a[1])), read(*a)))
    if how == "read_all":
        monkeypatch.setattr("ckptfmt._storage.leases._MOST_LEASES", 0)  # A map is not counted.
        read_all([(tensor._blob, weight.reshape(-1).data)])
    else:
        list(tensor.chunks()) if how == "chunks" else tensor[:, 5]
    assert weight.nbytes < sum(sizes) < 1.01 * weight.nbytes


def test_damage_anywhere_is_found(tmp_path):
    ckptfmt.save(Checkpoint(weights={"w": np.ones(4, "f4")}), tmp_path, max_shard_size=8)
    for path in tmp_path.iterdir():
        good = path.read_bytes()
        flipped = (
            good[:n] + bytes([good[n] ^ 1 << n % 8]) + good[n + 1 :] for n in range(len(good))
        )
        for bad in (*flipped, good[:-1], good + b" ", b""):
            path.write_bytes(bad)
            assert not ckptfmt.validate(tmp_path)
        path.write_bytes(good)
    assert ckptfmt.validate(tmp_path)


def test_a_part_is_never_taken_for_the_whole(tmp_path):
    ckptfmt.save(at(1), tmp_path, max_shard_size=400)
    first, second, *_ = shards_in(tmp_path)
    with pytest.raises(ckptfmt.UnsupportedError, match="one shard"):
        ckptfmt.load(first)
    second.unlink()
    with pytest.raises(ckptfmt.InvalidFileError, match=f"{second.name}' is missing"):
        ckptfmt.load(tmp_path)
    (tmp_path / "ckptfmt.json").unlink()
    with pytest.raises(ckptfmt.InvalidFileError, match="did not finish"):
        ckptfmt.load(tmp_path)


@pytest.mark.parametrize("new", [None, 50, 300])
@pytest.mark.parametrize("old", [None, 50])
def test_saving_over_an_old_one(tmp_path, old, new):
    def fail():
        raise KeyboardInterrupt

    def listing():
        return sorted(path.relative_to(tmp_path) for path in tmp_path.rglob("*"))

    ckptfmt.save(at(1), path := tmp_path / "run", max_shard_size=old)
    before, last = listing(), Tensor._lazy(DType.UINT8, (9,), Generated(9, fail))
    with pytest.raises(KeyboardInterrupt):
        ckptfmt.save(Checkpoint(weights={**at(2).weights, "last": last}), path, max_shard_size=new)
    assert listing() == before
    with ckptfmt.load(path) as opened:
        ckptfmt.save(at(2), path, max_shard_size=new)
        assert ckptfmt.diff(opened, at(1)).equal
    assert ckptfmt.diff(path, at(2)).equal
    assert os.listdir(tmp_path) == ["run"]
    if old or new:
        listed = json.loads((path / "ckptfmt.json").read_text())["shards"]
        assert set(os.listdir(path)) == {"ckptfmt.json", *(shard["name"] for shard in listed)}


@pytest.mark.parametrize(("old", "new"), [("ckptfmt", "safetensors"), ("safetensors", "ckptfmt")])
def test_two_formats_never_share_a_folder(tmp_path, old, new):
    ckptfmt.save(at(1), tmp_path, format=old, max_shard_size=100)
    with pytest.raises(ckptfmt.RefusedError, match=f"holds a {old} checkpoint"):
        ckptfmt.save(at(2), tmp_path, format=new, max_shard_size=100)
    assert ckptfmt.load(tmp_path).step == 1


def save_often(path, step):
    for _ in range(10):
        ckptfmt.save(at(step), path, max_shard_size=80)


def test_two_processes_leave_one_whole_folder(tmp_path):
    processes = multiprocessing.get_context("forkserver")
    savers = [processes.Process(target=save_often, args=(tmp_path, step)) for step in (1, 2)]
    for action in ("start", "join"):
        for saver in savers:
            getattr(saver, action)()
    assert [saver.exitcode for saver in savers] == [0, 0]
    assert ckptfmt.diff(tmp_path, at(ckptfmt.load(tmp_path).step)).equal


def test_more_shards_than_open_files(tmp_path):
    ckptfmt.save(Checkpoint(weights={"w": np.arange(300)}), tmp_path / "a")
    for arguments in ("a b --max-shard-size 8 --no-fsync", "b c"):
        command = ["sh", "-c", f'ulimit -n 100 && "$0" -m ckptfmt convert {arguments}']
        subprocess.run([*command, sys.executable], cwd=tmp_path, check=True)
    assert (tmp_path / "c").read_bytes() == (tmp_path / "a").read_bytes()


def test_every_command_takes_a_folder(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ckptfmt.save(at(1), "one")
    ckptfmt.save(at(2), "two")
    run("convert", "one", "many", "--max-shard-size", "100B")
    run("convert", "two", "many", "--max-shard-size", "100B", status=1)
    one, many = (json.loads(run("inspect", p, "--json", "--stats").stdout) for p in ("one", "many"))
    assert many == {**one, "path": "many"}
    run("schema", "many", "-o", "schema.toml")
    run("validate", "many", "many/", "many/ckptfmt.json", "--schema", "schema.toml", "--strict")
    run("diff", "one", "many")
    run("reset", "many", "two", "-o", "reset")
    assert Path("reset").is_dir()
    run("reset", "many", "two", "-o", "many", "--force")
    run("diff", "two", "many")
    assert "not a size" in run("convert", "one", "x", "--max-shard-size", "0", status=2).output


def test_a_manager_prunes_folders_and_clears_unfinished_ones(tmp_path):
    manager = Manager(tmp_path, keep_last=2, max_shard_size=100)
    for step in (1, 2, 9):  # As a writer does that sets no marker on an unfinished save.
        ckptfmt.save(at(step), manager.path(step), max_shard_size=100)
    (manager.path(9) / "ckptfmt.json").unlink()
    (manager.path(2) / "notes.txt").write_text("notes")
    with pytest.warns(ckptfmt.CheckpointWarning, match="skipped.*no ckptfmt.json"):
        assert (manager.steps(), manager.load().step) == ([1, 2], 2)
    for step in (3, 4):
        manager.save(at(step))
    assert sorted(tmp_path.iterdir()) == [manager.path(step) for step in (2, 3, 4)]
    assert os.listdir(manager.path(2)) == ["notes.txt"]
    flip_last_byte(shards_in(manager.path(4))[0])
    with pytest.warns(ckptfmt.CheckpointWarning, match="skipped"):
        assert manager.load().step == 3


def test_a_folder_of_saves_is_not_taken_for_its_one_single_file(tmp_path):
    Manager(tmp_path).save(at(1))
    Manager(tmp_path, max_shard_size=100).save(at(2))
    assert ckptfmt.load(tmp_path).step == 2


def test_a_manager_prunes_a_link_and_not_what_it_leads_to(tmp_path):
    old, new = Manager(tmp_path / "old", max_shard_size=100), Manager(tmp_path, keep_last=1)
    new.path(1).symlink_to(old.save(at(1)))
    new.load().close()
    new.save(at(2))
    assert (new.steps(), old.load().step) == ([2], 1)


def test_a_file_that_cant_be_examined_is_not_taken_for_a_device(tmp_path):
    ckptfmt.save(at(1), path := tmp_path / "run")
    real = os.stat
    for failing in range(1, 8):
        calls = iter(range(1, 1000))

        def stat(*arguments, calls=calls, failing=failing, **options):
            if next(calls) == failing:
                raise OSError(errno.ESTALE, "Stale file handle")
            return real(*arguments, **options)

        with pytest.MonkeyPatch.context() as patch, suppress(ckptfmt.StorageError):
            patch.setattr(os, "stat", stat)
            ckptfmt.save(at(1), path, max_shard_size=100)
        assert ckptfmt.diff(path, at(1)).equal
