"""The next save clears what a killed one left, and nothing that a live one needs."""

import itertools
import multiprocessing
import os
import re
import tempfile
import threading

import numpy as np
import pytest

import ckptfmt
from ckptfmt._storage.output import WriteOptions, writing
from ckptfmt.converters.onnx import _files as onnx_files

processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["ckptfmt"])

OUTPUTS = {
    **{f"a.{suffix}": {} for suffix in ("ckptfmt", "h5", "onnx")},
    "shards.ckptfmt": {"max_shard_size": 3000},
    "a.safetensors.index.json": {"max_shard_size": 3000},
    "folder": {"format": "huggingface", "max_shard_size": 3000},
}
KILLED = 9


def save(path, value):
    weights = {name: np.full(2000, value, np.uint8) for name in "ab"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(onnx_files, "EXTERNAL_FROM", 0)
        ckptfmt.save(ckptfmt.Checkpoint(weights=weights), path, fsync=False, **OUTPUTS[path.name])


def values_at(path):
    with ckptfmt.load(path) as checkpoint:
        return {int(tensor[0]) for tensor in checkpoint.weights.values()}


def save_until_rename(path, count):
    renames, replace = itertools.count(1), os.replace
    os.replace = lambda *paths: os._exit(KILLED) if next(renames) == count else replace(*paths)
    save(path, count)


def names_under(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


@pytest.mark.parametrize("name", OUTPUTS)
def test_a_save_is_killed_at_each_rename(tmp_path, name):
    save(path := tmp_path / name, 0)
    tidy = names_under(tmp_path)
    for count in itertools.count(1):
        saver = processes.Process(target=save_until_rename, args=(path, count))
        saver.start()
        saver.join()
        if saver.exitcode != KILLED:
            break
        assert names_under(tmp_path) != tidy
        assert values_at(path) == {0}
        save(path, 0)
        assert names_under(tmp_path) == tidy
    assert (saver.exitcode, values_at(path)) == (0, {count})
    assert count > 1


def test_the_drafts_of_streams_and_of_other_files(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    for target in ("draft", "other"):
        (tmp_path / f".{target}.0123456789ab.ckptfmt-tmp").touch()
    with open(os.devnull, "wb") as stream:
        ckptfmt.save(ckptfmt.Checkpoint(step=1), stream)
    assert os.listdir(tmp_path) == [".other.0123456789ab.ckptfmt-tmp"]


def test_a_live_writers_file_is_spared(tmp_path):
    with writing(path := tmp_path / "a.ckptfmt", WriteOptions()) as output:
        output.write([b"slow"])
        save(path, 1)
    assert path.read_bytes() == b"slow"


def test_a_live_writers_folder_is_spared(tmp_path):
    with writing(path := tmp_path / "folder", WriteOptions()) as output:
        output.as_folder(lambda name: True)
        with output.member("a") as member:
            member.write([b"slow"])
        save(path, 1)
    assert names_under(tmp_path) == ["folder", "folder/a"]


def write_with_side_file(path, name, meanwhile=lambda: None):
    with writing(path, WriteOptions()) as output:
        output.supersede(output.old_side_files(re.compile(r"side-\w+")))
        output.keep(output.side_file(), name)
        meanwhile()
        output.write([name.encode()])


def test_writers_with_side_files_take_turns(tmp_path):
    path = tmp_path / "main"
    second = threading.Thread(target=write_with_side_file, args=(path, "side-second"))

    def let_the_second_try():
        second.start()
        second.join(0.2)
        assert (tmp_path / "side-first").exists()

    write_with_side_file(path, "side-first", let_the_second_try)
    second.join()
    assert (path.read_text(), names_under(tmp_path)) == ("side-second", ["main", "side-second"])


def test_a_save_that_interrupts_another_neither_waits_nor_loses_its_files(tmp_path):
    def handle_a_signal():
        write_with_side_file(tmp_path / "main", "side-same")
        raise SystemExit

    with pytest.raises(SystemExit):
        write_with_side_file(tmp_path / "main", "side-same", handle_a_signal)
    assert names_under(tmp_path) == ["main", "side-same"]


def test_a_thread_does_not_wait_for_itself_at_a_folder(tmp_path):
    with writing(path := tmp_path / "shards.ckptfmt", WriteOptions()) as output:
        output.enter("ckptfmt.json")
        with pytest.raises(ckptfmt.RefusedError, match="in the middle of a save"):
            save(path, 1)


def test_the_source_is_never_superseded(tmp_path):
    (source := tmp_path / "source").touch()
    options = WriteOptions(sources=(str(source),))
    refused = pytest.raises(ckptfmt.RefusedError, match="delete the source")
    with refused, writing(tmp_path / "main", options) as output:
        output.write([b"new"])
        output.supersede(["source"])
    assert names_under(tmp_path) == ["source"]


def test_a_file_that_would_shadow_the_save_must_go(tmp_path):
    for name in ("litter", "shadow"):
        (tmp_path / name).mkdir()  # No call that deletes a file deletes these.
    failure = pytest.raises(ckptfmt.StorageError, match="'shadow', which would load in place")
    with writing(tmp_path / "main", WriteOptions()) as output:
        output.write([b"new"])
        output.supersede(["litter"])
    with failure, writing(tmp_path / "main", WriteOptions()) as output:
        output.write([b"new"])
        output.supersede(["shadow"], required=True)
