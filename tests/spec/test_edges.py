"""The writer keeps the rules, and the reader meets whatever is sealed with an error of ours."""

import io
import json
import random
import zipfile

import h5py
import numpy as np
import onnx
import pytest
import safetensors

import ckptfmt
from ckptfmt import Checkpoint
from spec import generate, minimal_reader
from spec.cases.forge import BLANK, forge, mapping, node

VALID = generate.FOLDER / "conformance/valid"
RULES = set(json.loads((VALID.parent / "index.json").read_text())["invalid"].values())


def nested(value, levels):
    return nested([value], levels - 1) if levels else value


@pytest.mark.skipif(np.__version__ < "2", reason="NumPy 1 has no more dimensions than we do")
@pytest.mark.parametrize(("part", "dtype"), [("weights", "f4"), ("state", "f4"), ("state", "U1")])
def test_too_many_dimensions_are_not_written(part, dtype):
    checkpoint = Checkpoint(**{part: {"a": np.zeros([1] * 33, dtype)}})
    with pytest.raises(ckptfmt.UnsupportedError, match="33 dimensions"):
        ckptfmt.save(checkpoint, io.BytesIO())


def test_a_structured_array_cannot_make_a_tree_too_deep_to_read():
    checkpoint = Checkpoint(state={"a": nested(np.zeros(1, "i4,f4"), 98)})
    with pytest.raises(ckptfmt.UnsupportedError, match="nested more than 100"):
        ckptfmt.save(checkpoint, io.BytesIO())


@pytest.mark.parametrize(
    ("value", "rule"),
    [
        (node("int", hex="1\n"), "manifest-schema"),
        (node("float", value="1\n"), "manifest-schema"),
        (node("bytes", data="YQ"), "manifest-schema"),
        (node("numpy", dtype="<m8[0s]", shape=None, data="AAAAAAAAAAA="), "tree-value"),
        (node("numpy", dtype="int8", shape=[1] * 33, data="AA=="), "tree-value"),
    ],
)
def test_malformed_leaves(value, rule):
    with pytest.raises(ckptfmt.InvalidFileError) as caught:
        ckptfmt.load(io.BytesIO(forge(state=mapping(["a", value]))))
    assert caught.value.rule == rule


def places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@pytest.mark.parametrize("name", ["training", "values", "records"])
def test_both_readers_agree_on_shuffled_manifests(name, tmp_path):
    file, rng = (VALID / f"{name}.ckptfmt").read_bytes(), random.Random(0)
    start = 8 + int.from_bytes(file[:8], "little")
    entries = json.loads(file[8:start])
    text = entries.pop("__metadata__")["ckptfmt.manifest"]
    path, outcomes = tmp_path / "shuffled.ckptfmt", set()
    for _ in range(300):
        manifest = json.loads(text)
        holder, key = rng.choice(list(places(manifest)))
        donor, other = rng.choice(list(places(json.loads(text))))
        holder[key] = donor[other]
        path.write_bytes(
            forge(entries=entries, data=file[start:], **manifest | {"checksum": BLANK})
        )
        # Contents may make no sense, and still break no rule of the format.
        broken = {finding.id for finding in ckptfmt.validate(path).findings} & RULES
        outcomes |= broken or {"valid"}
        if not broken:
            minimal_reader.read(path)
        elif broken.isdisjoint({"manifest-schema", "tree-keys"}):
            with pytest.raises(minimal_reader.Refused):
                minimal_reader.read(path)
    assert {"valid", "manifest-schema"} < outcomes


def in_safetensors(path):
    with safetensors.safe_open(path, "numpy") as file:
        return file.metadata()["ckptfmt.manifest"], file.keys()


def in_shards(path):
    index = json.loads(path.read_bytes())
    return index["metadata"]["ckptfmt.manifest"], index["weight_map"]


def in_torch(path):
    with zipfile.ZipFile(path) as archive:
        members = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    return members.pop("ckptfmt.json"), members.keys() - {"version"}


def in_onnx(path):
    model = onnx.load(path)
    [text] = [entry.value for entry in model.metadata_props if entry.key == "ckptfmt.manifest"]
    return text, [tensor.name for tensor in model.graph.initializer]


def in_hdf5(path):
    with h5py.File(path) as file:
        return file["/__ckptfmt__"][()].tobytes(), set(file) - {"__ckptfmt__"}


def in_npz(path):
    with np.load(path) as file:
        return file["__ckptfmt__"].tobytes(), set(file) - {"__ckptfmt__"}


@pytest.mark.parametrize(
    ("suffix", "container", "find", "copies"),
    [
        ("safetensors", "safetensors", in_safetensors, ["b"]),
        ("safetensors.index.json", "safetensors", in_shards, ["b"]),
        ("pt", "torch", in_torch, None),
        ("onnx", "onnx", in_onnx, ["b"]),
        ("h5", "hdf5", in_hdf5, ["b"]),
        ("npz", "npz", in_npz, ["b"]),
    ],
)
def test_other_containers_carry_the_manifest_as_described(
    tmp_path, suffix, container, find, copies
):
    path, tied = tmp_path / f"model.{suffix}", np.ones(2, np.float32)
    ckptfmt.save(Checkpoint(weights={"a": tied, "b": tied}, step=7), path)
    text, keys = find(path)
    assert minimal_reader.is_sealed(text.encode() if isinstance(text, str) else text, 25)
    manifest = json.loads(text)
    assert (manifest["container"], manifest["tensors"][0].get("copies")) == (container, copies)
    assert set(keys) == {k for entry in manifest["tensors"] for k in minimal_reader.keys_of(entry)}
