"""Finding the settings that a user has changed since the save, so that none goes back unseen."""

import inspect
from collections.abc import Mapping, MutableMapping
from contextlib import suppress
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from ckptfmt._live import configs
from ckptfmt._live.changed_settings import between, change, differ, leaves
from ckptfmt._model.errors import CheckpointError
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.tree import ATOMS, rebuild
from ckptfmt.torch import _schedulers, _tensors

# Groups also hold running values, such as counts, which no user chose.
CHOSEN = (
    *("lr", "initial_lr", "max_lr", "min_lr", "betas", "momentum", "max_momentum", "base_momentum"),
    *("eps", "weight_decay", "dampening", "nesterov", "amsgrad", "alpha", "rho", "maximize"),
    *("centered", "lr_decay", "warmup_steps"),
)
# A setting that a scheduler moves → the key that shows that one does.
_SCHEDULED = {"lr": "initial_lr", "betas": "base_momentum", "momentum": "base_momentum"}
_MOVED = ("lr", "betas", "momentum", "weight_decay")
_POSITIONS = ("optimizer", "last_epoch", "last_step", "epoch", "step", "lr")
# The arguments that OneCycleLR and CyclicLR keep in another form.
_DERIVED = {
    "pct_start": ("_schedule_phases",),
    "anneal_strategy": ("_anneal_func_type",),
    "step_size_up": ("total_size", "step_ratio"),
}
# An optimizer that has gone back to a saved run's settings → those that that run was built with.
_INHERITED: MutableMapping[Any, dict[str, Any]] = WeakIdKeyDictionary()


def inherit(optimizer: Any, settings: Mapping[str, Any]) -> None:
    """Have an optimizer's saves tell the first settings of the run that it continues."""
    _INHERITED[optimizer] = dict(settings)


def built_with(optimizer: Any) -> dict[str, Any]:
    """Return what an optimizer's constructor was given, of the settings that loops move."""
    if optimizer in _INHERITED:
        return _INHERITED[optimizer]
    defaults = getattr(optimizer, "defaults", {})
    settings = {key: leaves(defaults[key]) for key in _MOVED if key in defaults}
    return {key: values for key, values in settings.items() if set(map(type, values)) <= ATOMS}


def of_optimizer(live: Optimizer, new: Optimizer, at_first: Mapping[str, Any]) -> list[str]:
    """Describe the settings that differ, unless the saved run had only moved on from the live.

    Args:
        at_first: the settings that the saved optimizer was built with, as far as they are known.
    """
    changes = []
    for live_group, new_group in zip(live.groups, new.groups, strict=False):
        present, saved = live_group.hyperparameters, new_group.hyperparameters
        for key in CHOSEN:
            if key not in present or key not in saved or _SCHEDULED.get(key) in present:
                continue
            # Where the saved run had a scheduler and this one has none, its peak is the setting.
            first = saved.get("initial_lr", at_first.get(key)) if key == "lr" else at_first.get(key)
            if differ(present[key], saved[key]) and differ(present[key], first):
                changes.append(change(key.removeprefix("initial_"), present[key], saved[key]))
    return changes


def of_scheduler(scheduler: Any, present: Any, saved: Any) -> list[str]:
    """Describe the arguments of a scheduler's constructor that differ between two of its states."""
    if not isinstance(saved, dict) or not isinstance(present, dict):
        return []
    scheduler, changes = _schedulers.unwrapped(scheduler), []
    for key, name in arguments(scheduler).items():
        if key not in saved or key not in present:
            continue
        if key == "_schedulers":
            for member in zip(scheduler._schedulers, present[key], saved[key], strict=False):
                changes += of_scheduler(*member)
        else:
            with suppress(CheckpointError):  # A trainer also pickles objects, such as functions.
                changes += of_config(present[key], saved[key], name)
    return changes


def arguments(scheduler: Any) -> dict[str, str]:
    """Return each key that a scheduler's state may have for an argument → the argument's name."""
    parameters = inspect.signature(type(scheduler).__init__).parameters
    return {
        key: name
        for name in parameters
        if name not in _POSITIONS
        for key in (name, f"_{name}", f"{name}s", *_DERIVED.get(name, ()))
    }


def of_config(live: Any, saved: Any, *path: str) -> list[str]:
    """Describe where two configs differ. Their private fields and their classes don't count."""
    return between(_plain(live), _plain(saved), *path)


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


def number(setting: Any) -> float | None:
    """Return a setting as one number, if it is that."""
    values = leaves(setting)
    return float(values[0]) if len(values) == 1 and isinstance(values[0], int | float) else None
