"""Telling the settings that a user has changed from a learning rate that training has moved."""

from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

import keras

from ckptfmt._frameworks.keras.layout import NAME
from ckptfmt._frameworks.keras.optimizers import RATE
from ckptfmt._live.changed_settings import BUILT_WITH, change, differ, put_back
from ckptfmt._model.checkpoint import Checkpoint, layout_of
from ckptfmt._model.findings import Finding
from ckptfmt.keras._optimizer_update import OptimizerUpdate
from ckptfmt.keras._optimizers import unwrapped
from ckptfmt.keras._variables import read

# Keras forgets the rate that an optimizer was built with. None stands for a scheduled one.
_FIRST_RATES: WeakKeyDictionary[Any, float | None] = WeakKeyDictionary()


def first_rate(optimizer: Any, models: Iterable[Any] = ()) -> float | None:
    """Return the earliest rate that an optimizer is known to have had, and remember it."""
    inner = unwrapped(optimizer)
    if inner not in _FIRST_RATES:
        rate = inner._learning_rate
        first = float(read(rate)) if isinstance(rate, keras.Variable) else None
        for model in models:
            logs = getattr(getattr(model, "history", None), "history", {})
            if getattr(model, "optimizer", None) is optimizer and (logged := logs.get(RATE)):
                first = float(logged[0])  # A callback moves the rate.
        _FIRST_RATES[inner] = first
    return _FIRST_RATES[inner]


def note_first_rates(*values: Any) -> None:
    """Remember the rates of these optimizers, and of these models', before training moves them."""
    for value in values:
        members = value.values() if isinstance(value, dict) else value
        if isinstance(value, dict | list | tuple):
            note_first_rates(*members)
        elif isinstance(optimizer := getattr(value, "optimizer", value), keras.Optimizer):
            first_rate(optimizer, [value])


def inherit_first_rate(optimizer: Any, source: Checkpoint, source_name: str) -> None:
    """Have an optimizer's saves tell the first rate of the run that it continues."""
    if (first := layout_of(source, NAME).get(BUILT_WITH, {}).get(source_name)) is not None:
        _FIRST_RATES[optimizer] = first


def changed(update: OptimizerUpdate, source: Checkpoint, source_name: str) -> list[Finding]:
    """Warn of the settings that the user has changed, and that an update puts back."""
    optimizer = update.optimizer
    present = optimizer.view.groups[0].hyperparameters
    changes = [change(key, present[key], saved) for key, saved in update.settings.items()]
    for value, variable in update.writes:
        if variable is optimizer.inner._learning_rate:
            rate, saved = float(read(variable)), float(value.numpy().item())
            first = layout_of(source, NAME).get(BUILT_WITH, {}).get(source_name, saved)
            if differ(rate, saved) and differ(rate, first):
                changes.insert(0, change(RATE, rate, saved))
    return put_back(f"optimizer {optimizer.name!r}", changes)
