"""snnlab's folders, judged by two of its releases."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import ckptfmt
from ckptfmt import CheckpointError, Group, InvalidFileError, RefusedError, UnsupportedError
from tests.converters.helpers import (
    assert_is_torch_tensor,
    assert_same_checkpoint,
    convert,
    notes_on,
    read_all,
    save,
    training_checkpoint,
)
from tests.required import missing

pytestmark = pytest.mark.xdist_group("snnlab")

OLD, NEW = "0.1.1", "0.28.2"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A release → the folder of what it saved. Each release runs once, in its own process."""
    folders = {}

    def folder_of(version):
        library = Path(sys.prefix, "snnlab", version)
        if not library.is_dir():
            missing(f"snnlab {version} is not in {library}; `make test` installs it")
        if version not in folders:
            folder = tmp_path_factory.mktemp("snnlab")
            command = [sys.executable, "-P", Path(__file__).with_name("snnlab_run.py"), folder]
            subprocess.run(command, env={**os.environ, "PYTHONPATH": str(library)}, check=True)
            folders[version] = folder
        return folders[version]

    return folder_of


@pytest.fixture
def half(trained, tmp_path):
    """A copy of the checkpoint after two updates, which has a selected one inside."""
    return shutil.copytree(trained(NEW) / "half", tmp_path / "half")


def contents(folder):
    return {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


def edit(file, **changes):
    file.write_text(json.dumps({**json.loads(file.read_text()), **changes}))


each_release = pytest.mark.parametrize("version", [OLD, NEW])


@each_release
def test_two_updates_a_round_trip_and_two_more_equal_four(trained, version):
    report = torch.load(trained(version) / "report.pt")
    straight, first, second = report["straight"], report["first"], report["second"]
    for part in ("parameters", "optimizer"):
        torch.testing.assert_close(second[part], straight[part], rtol=0, atol=0)
    for name, value in straight["parameters"].items():
        assert not torch.equal(first["parameters"][name], value)
    assert len(straight["losses"]) == 4
    assert first["losses"] | second["losses"] == straight["losses"]
    before, after = report["rng"]
    assert before.numel() > 0
    assert torch.equal(before, after)


@each_release
def test_the_parts_are_found(trained, version):
    live = torch.load(trained(version) / "report.pt")["straight"]
    checkpoint = ckptfmt.load(trained(version) / "straight")
    assert (checkpoint.step, checkpoint.epoch) == (4, 1)
    assert checkpoint.weights.keys() == live["parameters"].keys()
    for name, value in live["parameters"].items():
        assert_is_torch_tensor(checkpoint.weights[name], value)
    optimizer = checkpoint.optimizers["main"]
    assert (optimizer.algorithm, optimizer.step, optimizer.binding) == ("adamw", 4, "recorded")
    assert optimizer.roles == {"exp_avg": "first_moment", "exp_avg_sq": "second_moment"}
    assert optimizer.slots.keys() == live["optimizer"].keys()
    for name, slots in live["optimizer"].items():
        for slot, value in slots.items():
            assert_is_torch_tensor(optimizer.slots[name][slot], value)


@each_release
@pytest.mark.parametrize("name", ["half", "unusual"])
def test_a_folder_comes_back_byte_for_byte(trained, tmp_path, version, name):
    original = trained(version) / name
    back = convert(convert(original, tmp_path / "native"), tmp_path / "back", "snnlab")
    assert contents(back) == contents(original)
    assert ("selected/manifest.json" in contents(back)) == (version == NEW)


@each_release
def test_snnlab_accepts_the_digests_of_new_values(trained, version):
    report = torch.load(trained(version) / "report.pt")
    for name, value in report["straight"]["parameters"].items():
        assert torch.equal(report["reset"][name], value)


def test_what_numpy_and_adamw_lack(trained):
    checkpoint = ckptfmt.load(trained(NEW) / "unusual")
    assert_is_torch_tensor(checkpoint.weights["half"], torch.arange(3).bfloat16())
    assert checkpoint.optimizers["main"].algorithm is None
    assert checkpoint.optimizers["main"].slots["mask"]["rate"] == 1.0


def test_the_algorithm_is_an_assumption(half):
    assert "taken for AdamW" in notes_on(half)
    assert ckptfmt.load(half, assume={"algorithm": "adam"}).optimizers["main"].algorithm == "adam"


def test_edits_to_the_selected_checkpoint_renew_its_pin(half):
    checkpoint = ckptfmt.load(half)
    state = {**checkpoint.state, "selected": {**checkpoint.state["selected"], "step": 9}}
    save(replace(checkpoint, state=state), half, "snnlab")
    assert ckptfmt.load(half).state["selected"]["step"] == 9

    del state["selected"]
    save(replace(checkpoint, state=state), half, "snnlab")
    assert "selected" not in ckptfmt.load(half).state
    assert contents(half).keys() == {"manifest.json", "tensors.npz"}


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        ("manifest.json", {"tensors_digest": "sha256:0"}),
        ("manifest.json", {"reporting_state": {}}),
        ("manifest.json", {"observation_state": {}}),
        ("manifest.json", {"selection_metadata": {}}),
        ("selected/manifest.json", {"completed_updates": 9}),
    ],
)
def test_each_digest_is_checked(half, file, changes):
    edit(half / file, **changes)
    with pytest.raises(InvalidFileError, match="its digest is sha256:"):
        ckptfmt.load(half)


def test_what_is_not_a_whole_checkpoint_is_named(half):
    edit(half / "manifest.json", schema_version=6)
    with pytest.raises(UnsupportedError, match="version 6"):
        ckptfmt.load(half)
    (half / "manifest.json").unlink()
    with pytest.raises(InvalidFileError, match="did not finish"):
        ckptfmt.load(half)


def test_what_it_cannot_hold_is_listed(half, tmp_path):
    checkpoint = ckptfmt.load(half)
    main = checkpoint.optimizers["main"]
    more = replace(
        checkpoint,
        optimizers={"main": replace(main, groups=[Group(main.slots, {"lr": 1})]), "other": main},
        state={**checkpoint.state, "pair": (1, 2), "array": np.ones(2)},
    )
    with pytest.raises(RefusedError, match="(?s)'other'.*hyperparameters.*pair.*array"):
        save(more, tmp_path / "out", "snnlab")
    assert not (tmp_path / "out").exists()
    save(more, tmp_path / "more")
    report = ckptfmt.convert(tmp_path / "more", tmp_path / "out", format="snnlab", allow_loss=True)
    assert report.slots == ckptfmt.convert(half, tmp_path / "plain").slots
    assert_same_checkpoint(ckptfmt.load(tmp_path / "out"), checkpoint)


def test_a_sub_folder_that_the_old_manifest_does_not_claim_is_not_deleted(half, tmp_path):
    selected = shutil.copytree(half / "selected", tmp_path / "selected")
    ckptfmt.convert(selected, half, format="snnlab")
    assert not (half / "selected").exists()
    shutil.copytree(selected, half / "selected")
    with pytest.raises(RefusedError, match="would delete 'selected/manifest.json'"):
        ckptfmt.convert(selected, half, format="snnlab")


def test_a_foreign_checkpoint_is_sent_to_reset(tmp_path):
    with pytest.raises(RefusedError, match=r"ckptfmt\.reset\(\)"):
        save(training_checkpoint(), tmp_path / "out", "snnlab")


@pytest.mark.parametrize("name", ["manifest.json", "tensors.npz", "selected/tensors.npz"])
def test_damage_raises_only_our_errors(half, name):
    data = (half / name).read_bytes()
    for at in range(0, len(data) - 1, len(data) // 60):
        (half / name).write_bytes(data[:at])
        with pytest.raises(CheckpointError):
            read_all(half)
        (half / name).write_bytes(data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :])
        try:
            read_all(half)
        except CheckpointError:
            continue
        assert name == "manifest.json"  # No digest covers all of it.
