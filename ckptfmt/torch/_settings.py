"""Finding the settings that a user has changed since the save, so that none goes back unseen."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

import torch

from ckptfmt._live import changed_settings, configs
from ckptfmt._model.compare import differences, same
from ckptfmt._model.findings import Finding
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.tree import ATOMS, path_text, rebuild
from ckptfmt.torch import _schedulers, _tensors

# Groups also hold running values, such as counts, which no user chose.
_CHOSEN = (
    *("lr", "initial_lr", "max_lr", "min_lr", "betas", "momentum", "max_momentum", "base_momentum"),
    *("eps", "weight_decay", "dampening", "nesterov", "amsgrad", "alpha", "rho", "maximize"),
    *("centered", "lr_decay", "warmup_steps"),
)
# A setting that a scheduler moves → the key that shows that one does.
_SCHEDULED = {"lr": "initial_lr", "betas": "base_momentum", "momentum": "base_momentum"}
_MOVED = ("lr", "betas", "momentum", "weight_decay")
_POSITIONS = ("optimizer", "last_epoch", "last_step", "epoch", "step", "lr")


def built_with(optimizer: Any) -> dict[str, Any]:
    """Return what an optimizer's constructor was given, of the settings that loops move."""
    defaults = getattr(optimizer, "defaults", {})
    settings = {key: _leaves(defaults[key]) for key in _MOVED if key in defaults}
    return {key: leaves for key, leaves in settings.items() if set(map(type, leaves)) <= ATOMS}


def put_back(holder: str, changes: list[str]) -> list[Finding]:
    """Warn that a restore undoes these changes, if there are any."""
    return [changed_settings.put_back(holder, changes)] if changes else []


def of_optimizer(live: Optimizer, new: Optimizer, at_first: Mapping[str, Any]) -> list[str]:
    """Describe the settings that differ, unless the saved run had only moved on from the live.

    Args:
        at_first: the settings that the saved optimizer was built with, as far as they are known.
    """
    changes = []
    for live_group, new_group in zip(live.groups, new.groups, strict=False):
        present, saved = live_group.hyperparameters, new_group.hyperparameters
        for key in _CHOSEN:
            if key not in present or key not in saved or _SCHEDULED.get(key) in present:
                continue
            # Where the saved run had a scheduler and this one has none, its peak is the setting.
            first = saved.get("initial_lr", at_first.get(key)) if key == "lr" else at_first.get(key)
            if _differ(present[key], saved[key]) and _differ(present[key], first):
                changes.append(_change(key.removeprefix("initial_"), present[key], saved[key]))
    return changes


def of_scheduler(scheduler: Any, saved: Any) -> list[str]:
    """Describe the arguments of a scheduler's constructor that differ from the saved ones."""
    scheduler = _schedulers.unwrapped(scheduler)
    present = scheduler.state_dict()
    if not isinstance(saved, dict) or not isinstance(present, dict):
        return []
    changes = []
    parameters = inspect.signature(type(scheduler).__init__).parameters
    for name in (name for name in parameters if name not in _POSITIONS):
        for key in {name, f"_{name}", f"{name}s"} & saved.keys() & present.keys():
            if key != "_schedulers":
                changes += of_config(present[key], saved[key], name)
                continue
            for member, state in zip(scheduler._schedulers, saved[key], strict=False):
                changes += of_scheduler(member, state)
    return changes


def of_config(live: Any, saved: Any, *path: str) -> list[str]:
    """Describe where two configs differ. Their private fields and their classes don't count."""
    return [
        _change(path_text(where) or "its value", present, old)
        for where, present, old in differences(_plain(live), _plain(saved), path)
        if not any(str(key).startswith("_") for key in where) and _differ(present, old)
    ]


def _plain(config: Any) -> Any:
    def plain(value: Any) -> Any:
        value = configs.as_plain(value)
        if configs.is_namespace(value):
            return dict(vars(value))
        if isinstance(value, dict):
            return dict(value)
        return list(value) if type(value) is tuple else value

    def is_final(value: Any) -> bool:
        return not isinstance(value, dict | list)

    return _tensors.to_tree(rebuild(config, (), plain, is_final=is_final), ("settings",))


def _leaves(value: Any) -> list[Any]:
    """Return the values that a setting is made of, with numbers in place of tensors of one."""
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in _leaves(item)]
    if isinstance(value, Tensor) and value.size == 1:
        return [value.numpy().item()]
    return [value.item() if torch.is_tensor(value) and value.numel() == 1 else value]


def number(setting: Any) -> float | None:
    """Return a setting as one number, if it is that."""
    leaves = _leaves(setting)
    return float(leaves[0]) if len(leaves) == 1 and isinstance(leaves[0], int | float) else None


def _differ(first: Any, second: Any) -> bool:
    """Tell whether two settings differ by more than a rounding to single precision."""
    leaves, others = _leaves(first), _leaves(second)
    return len(leaves) != len(others) or not all(map(_agree, leaves, others))


def _agree(first: Any, second: Any) -> bool:
    if not (isinstance(first, int | float) and isinstance(second, int | float)):
        return same(first, second)
    are_integers = isinstance(first, int) and isinstance(second, int)
    return first == second or (not are_integers and math.isclose(first, second, rel_tol=1e-7))


def _change(name: str, present: Any, saved: Any) -> str:
    def shown(value: Any) -> str:
        is_number = isinstance(value, Tensor) and value.size == 1
        return repr(value.numpy().item() if is_number else value)[:60]

    return f"{name} was {shown(saved)} and is {shown(present)} here"
