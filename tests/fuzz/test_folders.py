"""Forged folders with true seals: each is read as the spec says, or is refused quickly."""

import json
import os
import random

import pytest

import ckptfmt
from ckptfmt._model import limits
from ckptfmt._native import folder_layout, shards
from spec import minimal_reader
from spec.cases import forge
from tests.fuzz.targets import folder_seeds, write_folder

EDGES = [0, 1, 2, 3, -1, 2**31, 2**55, 2**63 - 1, None, "", [], [[]], "w", "int4", "complex128"]


def places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def mutated(seed, chance):
    """A seed with values changed in what its manifest or its headers say of the pieces."""
    lines = seed.split(b"\n")
    for _ in range(chance.randint(1, 2)):
        at = chance.choice([0, chance.choice([0, *range(1, len(lines), 2)])])
        root = json.loads(lines[at])
        parts = [root] if at else [root.get(key) for key in ("tensors", "grids", "shards")]
        if candidates := [place for part in parts for place in places(part)]:
            (holder, key), (donor, other) = chance.choice(candidates), chance.choice(candidates)
            match chance.randrange(4):
                case 0:
                    del holder[key]
                case 1 if isinstance(holder, list):
                    holder.insert(chance.randrange(len(holder)), holder[key])
                case 2:
                    holder[key] = json.loads(json.dumps(donor[other]))
                case _:
                    holder[key] = chance.choice(EDGES)
        lines[at] = forge.compact(root).encode()
    return b"\n".join(lines)


def weights_by_the_spec(path):
    weights = minimal_reader.read(path)["weights"]
    return {name: tensor.values.tobytes() for name, tensor in weights.items()}


def compare_readers(path):
    """Return the rule that the library finds broken, if any."""
    try:
        with ckptfmt.load(path, format="ckptfmt") as checkpoint:
            ckptfmt.save(checkpoint, copy := path.with_name("copy.ckptfmt"), fsync=False)
    except ckptfmt.InvalidFileError as error:
        if error.rule != "manifest-schema":
            with pytest.raises(minimal_reader.Refused):
                minimal_reader.read(path)
        return error.rule or pytest.fail(f"no rule is named: {error}")
    assert weights_by_the_spec(copy) == weights_by_the_spec(path)
    return None


def test_both_readers_agree_on_mutated_folders():
    seeds, chance = list(folder_seeds()), random.Random(0)
    outcomes = {
        compare_readers(write_folder(mutated(chance.choice(seeds), chance))) for _ in range(600)
    }
    assert {None, "tensor-grid", "shard-match", "tensor-digests"} < outcomes


def written(case, path):
    for name, data in case.items():
        (path / name).write_bytes(data)
    return path


def many_tensors(count, files):
    return forge.folder(
        files,
        tensors=[forge.cut(str(n), "uint8", [len(files)]) for n in range(count)],
        weights=[{"name": str(n), "tensor": n} for n in range(count)],
        grids=[forge.grid([[1] * len(files)], list(range(len(files))))],
    )


def test_a_bad_shard_is_parsed_once_however_many_tensors_it_has(tmp_path, monkeypatch):
    file = forge.shard({f"other {n}": ("U8", [1], b"a") for n in range(50)})
    read, names = shards.read, []
    monkeypatch.setattr(shards, "read", lambda blob, name: names.append(name) or read(blob, name))
    report = ckptfmt.validate(written(many_tensors(50, [file]), tmp_path))
    assert ({finding.id for finding in report.findings}, len(names)) == ({"shard-match"}, 1)


def test_more_pieces_than_the_shards_could_list_are_refused_on_opening(tmp_path, monkeypatch):
    monkeypatch.delattr(folder_layout.Grid, "cells")
    with pytest.raises(ckptfmt.InvalidFileError) as caught:
        ckptfmt.load(written(many_tensors(100, forge.HALVES), tmp_path))
    assert caught.value.rule == "shard-match"


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir], ids=["pipe", "folder"])
@pytest.mark.parametrize(("member", "rule"), [(0, "folder-manifest"), (1, "shard-file")])
def test_a_member_that_is_no_file_is_not_opened(tmp_path, make, member, rule):
    path = written(case := forge.folder(), tmp_path) / list(case)[member]
    path.unlink()
    make(path)
    with pytest.raises(ckptfmt.InvalidFileError) as caught:
        ckptfmt.load(tmp_path, format="ckptfmt")
    assert caught.value.rule == rule


def test_a_shard_that_links_out_of_the_folder_is_refused(tmp_path):
    (folder := tmp_path / "run").mkdir()
    path = written(case := forge.folder(), folder) / list(case)[1]
    path.symlink_to(path.rename(tmp_path / "outside"))
    with pytest.raises(ckptfmt.InvalidFileError, match="not a file in its folder"):
        ckptfmt.load(folder)


def test_a_manifest_over_the_limit_is_refused(tmp_path):
    os.truncate(written(forge.folder(), tmp_path) / "ckptfmt.json", limits.MANIFEST_BYTES + 1)
    with pytest.raises(ckptfmt.InvalidFileError) as caught:
        ckptfmt.load(tmp_path)
    assert caught.value.rule == "folder-manifest"
