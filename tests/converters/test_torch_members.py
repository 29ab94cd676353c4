"""A torch file stores each tensor once."""

import zipfile

import numpy as np
import pytest
import torch

import ckptfmt
from ckptfmt import Checkpoint, Group, Optimizer


@pytest.mark.parametrize("slots", [["exp_avg"], ["exp_avg", "grad"]])
def test_the_pickle_and_the_manifest_share_the_slots(tmp_path, slots):
    optimizer = Optimizer(
        groups=[Group(["w"])],
        slots={"w": {slot: np.full(64, 7, "uint8") for slot in slots}},
        roles={"grad": "gradient"},
    )
    path = tmp_path / "run.pt"
    ckptfmt.save(Checkpoint(weights={"w": np.ones(64)}, optimizers={"main": optimizer}), path)
    with zipfile.ZipFile(path) as archive:
        assert sum("/data/" in name for name in archive.namelist()) == 1 + len(slots)
    assert list(torch.load(path)["optimizer"]["state"][0]) == ["exp_avg"]

    # Opening reads no slot, and so can't see this damage.
    path.write_bytes(path.read_bytes().replace(bytes([7]) * 64, bytes(64)))
    with ckptfmt.load(path) as checkpoint, pytest.raises(ckptfmt.InvalidFileError, match="damaged"):
        checkpoint.optimizers["main"].slots["w"]["exp_avg"].numpy()
