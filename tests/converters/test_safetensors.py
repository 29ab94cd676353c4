"""safetensors files and shards, written and read by the library."""

import io
import json
from dataclasses import replace

import numpy as np
import pytest
import safetensors
import safetensors.numpy
import safetensors.torch
import torch

import ckptfmt
from ckptfmt import Checkpoint, CheckpointError, InvalidFileError, UsageError
from tests.converters.helpers import (
    SHARDS,
    anatomy,
    assert_is_torch_tensor,
    assert_same_checkpoint,
    convert,
    flip_bit_in,
    notes_on,
    save,
    there_and_back,
    training_checkpoint,
)
from tests.converters.libraries import INDEX


def metadata_in(path):
    with safetensors.safe_open(path, "np") as file:
        return file.metadata()


def write_index(folder, weight_map):
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


@pytest.fixture
def published(tmp_path):
    folder = tmp_path / "published"
    folder.mkdir()
    safetensors.numpy.save_file({"a": np.full(2, 1), "c": np.full(2, 3)}, folder / "1.safetensors")
    safetensors.numpy.save_file({"b": np.full(2, 2)}, folder / "2.safetensors")
    write_index(folder, {"a": "1.safetensors", "b": "2.safetensors", "c": "1.safetensors"})
    return folder


def test_the_dtypes_that_numpy_lacks(tmp_path):
    bits = torch.arange(8, dtype=torch.uint8).reshape(2, 4)
    names = [dtype.value for dtype in ckptfmt.DType if dtype.bits >= 8 and not dtype.in_numpy]
    saved = {name: bits.clone().view(getattr(torch, name)) for name in names}
    saved["pairs"] = bits.clone().view(torch.float4_e2m1fn_x2)
    safetensors.torch.save_file(saved, source := tmp_path / "source")
    weights = ckptfmt.load(source).weights
    for name in names:
        assert_is_torch_tensor(weights[name], saved[name])
    written = safetensors.torch.load_file(convert(source, tmp_path / "out.safetensors"))
    for back in (written, torch.load(there_and_back(source))):
        assert anatomy({name: back[name] for name in saved}) == anatomy(saved)


@pytest.mark.parametrize("original", [None, {"format": "flax", "note": "é"}])
def test_metadata_comes_back_by_way_of_another_format(tmp_path, original):
    safetensors.numpy.save_file({"w": np.ones(2)}, tmp_path / "source", original)
    middle = convert(tmp_path / "source", tmp_path / "middle.npz")
    written = metadata_in(convert(middle, tmp_path / "out.safetensors"))
    del written["ckptfmt.manifest"]
    assert written == (original or {"format": "pt"})


def test_an_ignored_manifest_is_not_passed_on(tmp_path):
    source = save(training_checkpoint(), tmp_path / "source.safetensors")
    flip_bit_in(source, b'"ckptfmt')
    output = convert(source, tmp_path / "out.safetensors", ignore_manifest=True)
    assert_same_checkpoint(ckptfmt.load(output), ckptfmt.load(source, ignore_manifest=True))


@pytest.mark.parametrize("entry", ["", INDEX], ids=["folder", "index"])
def test_published_shards(published, entry):
    weights = ckptfmt.load(published / entry).weights
    assert [(name, tensor[0]) for name, tensor in weights.items()] == [("a", 1), ("b", 2), ("c", 3)]


def test_other_files_in_the_folder_are_mentioned(published):
    (published / "tf_model.h5").write_text("")
    assert "tf_model.h5" in notes_on(published)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"d": "2.safetensors"}, "'d', which the shards lack"),
        ({"c": "2.safetensors"}, "holds 'c'"),
        ({"b": "3.safetensors"}, "3.safetensors"),
        ({"b": "../published/2.safetensors"}, "not a file in its folder"),
    ],
)
def test_an_index_that_disagrees_with_its_shards(published, change, message):
    write_index(published, json.loads((published / INDEX).read_text())["weight_map"] | change)
    with pytest.raises(CheckpointError, match=message):
        ckptfmt.load(published)


def test_a_shard_cut_short_is_named(published):
    shard = published / "2.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(InvalidFileError, match="2.safetensors.*cut short"):
        ckptfmt.load(published)


def test_shards_keep_to_their_size_unless_one_tensor_is_larger(tmp_path):
    weights = {f"w{n}": np.ones(size, np.uint8) for n, size in enumerate([60, 40, 1, 300, 100])}
    folder = save(Checkpoint(weights=weights), tmp_path / "out", SHARDS, max_shard_size=100)
    shards = sorted(folder.glob("*.safetensors"))
    held = [sorted(safetensors.numpy.load_file(shard)) for shard in shards]
    assert held == [["w0", "w1"], ["w2"], ["w3"], ["w4"]]
    assert metadata_in(shards[0]) == {"format": "pt"}
    assert json.loads((folder / INDEX).read_text())["metadata"]["total_size"] == 501


def test_saving_again_removes_our_old_shards_and_no_others(published):
    original = set(published.iterdir())
    for checkpoint in (training_checkpoint(), Checkpoint(), Checkpoint(weights={"w": np.ones(2)})):
        save(checkpoint, published, SHARDS)
        listed = json.loads((published / INDEX).read_text())["weight_map"].values()
        assert set(published.iterdir()) == original | {published / name for name in listed}


def test_a_failed_save_leaves_the_old_shards(tmp_path):
    checkpoint = training_checkpoint()
    folder = save(checkpoint, tmp_path / "out", SHARDS)
    before = set(folder.iterdir())
    with ckptfmt.load(folder) as closed:
        unreadable = closed.state["rng"]
    with pytest.raises(UsageError, match="closed"):
        save(replace(checkpoint, weights={"w": np.ones(99)}, state={1: unreadable}), folder, SHARDS)
    assert set(folder.iterdir()) == before
    assert_same_checkpoint(ckptfmt.load(folder), checkpoint)


def test_shards_need_a_folder(tmp_path):
    for destination in (io.BytesIO(), tmp_path / "out.safetensors"):
        with pytest.raises(UsageError, match="folder"):
            save(training_checkpoint(), destination, SHARDS)
