"""Writes sb3.tar.xz: python make_sb3.py. It needs stable-baselines3 2.9.

NAME.zip is a save, and NAME.npz has "weight|NAME" and "slot|OPTIMIZER|NAME" from the live objects.
The second is Adam's first moment.
"""

import os
import tarfile
import tempfile
from operator import attrgetter
from pathlib import Path

import numpy as np
import stable_baselines3 as sb3

OFF_POLICY = {"learning_starts": 8, "buffer_size": 32}
CASES = {
    "ppo": (sb3.PPO, "Pendulum-v1", {"n_steps": 8}),
    "sac": (sb3.SAC, "Pendulum-v1", OFF_POLICY),
    "td3": (sb3.TD3, "Pendulum-v1", OFF_POLICY),
    "dqn": (sb3.DQN, "CartPole-v1", OFF_POLICY),
}


def truth_of(model):
    state_dicts, variables = model._get_torch_save_params()
    weights = model.policy.state_dict(keep_vars=True)
    weights |= {name: getattr(model, name) for name in variables}
    truth = {f"weight|{name}": value.detach().numpy() for name, value in weights.items()}
    names = {id(value): name for name, value in weights.items()}
    for optimizer in set(state_dicts) - {"policy"}:
        for parameter, slots in attrgetter(optimizer)(model).state.items():
            truth[f"slot|{optimizer}|{names[id(parameter)]}"] = slots["exp_avg"].numpy()
    return truth


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    archive_path = Path(__file__).resolve().with_name("sb3.tar.xz")
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(archive_path, "w:xz") as archive:
        os.chdir(scratch)
        for case, (algorithm, task, settings) in CASES.items():
            small = {"policy_kwargs": {"net_arch": [3, 3]}, "batch_size": 4, "seed": 0}
            model = algorithm("MlpPolicy", task, **small, **settings).learn(16)
            # These pickled classes and functions would name the paths of this installation.
            model.save(f"{case}.zip", exclude=["policy_class", "lr_schedule", "clip_range"])
            np.savez(f"{case}.npz", **truth_of(model))
            for suffix in ("zip", "npz"):
                archive.add(f"{case}.{suffix}", filter=anonymous)
