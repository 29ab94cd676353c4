"""stable-baselines3's saves. samples/make_sb3.py wrote them, and their truth, with that library."""

import io
import tarfile
from pathlib import Path

import numpy as np
import pytest

import ckptfmt
from tests.converters.helpers import assert_same_array, assert_same_checkpoint, convert

# case → the step, and each optimizer's attribute → its name
CASES = {
    "ppo": (40, {"policy.optimizer": "main"}),
    "dqn": (2, {"policy.optimizer": "main"}),
    "td3": (8, {"actor.optimizer": "actor", "critic.optimizer": "critic"}),
    "sac": (
        8,
        {
            "actor.optimizer": "actor",
            "critic.optimizer": "critic",
            "ent_coef_optimizer": "ent_coef",
        },
    ),
}


def sample(name):
    with tarfile.open(Path(__file__).with_name("samples") / "sb3.tar.xz") as archive:
        return io.BytesIO(archive.extractfile(name).read())


@pytest.mark.parametrize("case", CASES)
def test_weights_and_slots_are_those_of_the_live_objects(tmp_path, case):
    step, names = CASES[case]
    with ckptfmt.load(sample(f"{case}.zip")) as checkpoint:
        found = {f"weight|{name}": tensor for name, tensor in checkpoint.weights.items()}
        for attribute, name in names.items():
            for weight, slots in checkpoint.optimizers[name].slots.items():
                found[f"slot|{attribute}|{weight}"] = slots["exp_avg"]
        truth = np.load(sample(f"{case}.npz"))
        assert found.keys() == set(truth)
        for key, tensor in found.items():
            assert_same_array(tensor, truth[key])
        assert (checkpoint.step, checkpoint.state["data"]["num_timesteps"]) == (step, 16)
        converted = convert(sample(f"{case}.zip"), tmp_path / "run.ckptfmt")
        assert_same_checkpoint(ckptfmt.load(converted), checkpoint)
