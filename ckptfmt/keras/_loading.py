"""Putting a state into a live optimizer."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ckptfmt._frameworks.keras.algorithms import ACCUMULATION, PRODUCT, switches_of
from ckptfmt._frameworks.keras.optimizers import PENDING_BATCHES, RATE
from ckptfmt._live.undo import Undo
from ckptfmt._model.compare import same
from ckptfmt._model.errors import quote_names
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.tensor import Tensor, same_bits
from ckptfmt._reset.report import ResetReport
from ckptfmt.keras._optimizers import LiveOptimizer, settings_of
from ckptfmt.keras._variables import Writes, lazy


class Loading:
    """What it takes to turn a live optimizer into `new`. What stands in the way is reported.

    Attributes:
        settings: the attributes to set.
        writes: the variables to set.
    """

    def __init__(
        self, optimizer: LiveOptimizer, new: Optimizer, keeps_settings: bool, report: ResetReport
    ) -> None:
        self._optimizer, self._new, self._report = optimizer, new, report
        self._old = optimizer.view.groups[0].hyperparameters
        self._offered = {} if keeps_settings else new.groups[0].hyperparameters
        self.settings = self._settings()
        self.writes: Writes = []
        rate = None if keeps_settings else self._rate()
        for variable in optimizer.variables:
            place = optimizer.places[id(variable)]
            value = rate if place == ("shared", optimizer.name, RATE) else self._value(place)
            if value is not None:
                self._write(value, variable)
        casts = [
            variable.name
            for value, variable in self.writes
            if value.ndim and value.dtype != lazy(variable).dtype
        ]
        if casts:
            self._warn(
                f"holds {quote_names(casts, 3)} in another dtype than the source, so they are cast"
            )

    def set_attributes(self, undo: Undo) -> None:
        inner = self._optimizer.inner
        for key, value in self.settings.items():
            undo.append(partial(setattr, inner, key, getattr(inner, key)))
            setattr(inner, key, value)
        now = settings_of(inner) if self.settings else {}
        if ignored := [key for key, value in self.settings.items() if now[key] != value]:
            self._warn(f"keeps its own {quote_names(ignored)}, which can't be set")

    def _warn(self, text: str) -> None:
        self._report.warnings.append(f"optimizer {self._optimizer.name!r} {text}")

    def _settings(self) -> dict[str, Any]:
        inner, old = self._optimizer.inner, self._old
        switches = switches_of(self._optimizer.algorithm)
        settings, kept = {}, []
        for key, value in self._offered.items():
            if key == RATE or key not in old or _are_alike(old[key], value):
                continue
            # Which variables there are was settled when it was built, and no config is ever run.
            is_fixed = key in switches and bool(value) != bool(old[key])
            if is_fixed or dict in (type(value), type(old[key])) or key not in vars(inner):
                kept.append(key)
            else:
                settings[key] = value
        if kept:
            self._warn(f"keeps its own {quote_names(kept)}; build it with the source's")
        if unknown := [key for key, value in self._offered.items() if key not in old and value]:
            self._report.notes.append(
                f"optimizer {self._optimizer.name!r} has no {quote_names(unknown)}"
            )
        return settings

    def _rate(self) -> Tensor | None:
        old, stated = self._old.get(RATE), self._offered.get(RATE)
        if dict in (type(old), type(stated)):
            if stated is not None and not _are_alike(old, stated):
                self._warn(
                    f"keeps its learning rate, {_described(old)}, though the source's is "
                    f"{_described(stated)}; a schedule is code, and is never restored"
                )
            return None
        variable: Tensor | None = self._new.shared.get(RATE)
        if variable is self._optimizer.view.shared.get(RATE) and isinstance(stated, int | float):
            return Tensor(np.array(stated))
        return variable

    def _value(self, place: Sequence[str]) -> Any:
        match place:
            case ("slot", _, parameter, slot):
                return self._new.slots.get(parameter, {}).get(slot)
            case ("shared", _, key):
                return self._new.shared.get(key)
            case ("product", _):
                return self._product()
        return self._iteration()

    def _product(self) -> Any:
        first, *others = [own[PRODUCT] for own in self._new.slots.values() if PRODUCT in own] or [1]
        if not all(same_bits(first, other) for other in others):
            self._report.conflicts.append(
                f"The parameters of optimizer {self._optimizer.name!r} would differ in "
                f"{PRODUCT}, of which Keras has one for all."
            )
        return first

    def _iteration(self) -> int | None:
        """Under gradient accumulation, Keras counts batches."""
        if self._new.step is None:
            self._warn("keeps its own step, since the source has none")
            return None
        every = self.settings.get(ACCUMULATION, self._old.get(ACCUMULATION)) or 1
        pending = self._new.shared.get(PENDING_BATCHES, 0)
        if pending >= every:
            self._report.conflicts.append(
                f"The source has accumulated {pending} batches, but optimizer "
                f"{self._optimizer.name!r} updates after {every}."
            )
        return int(self._new.step * every + pending)

    def _write(self, value: Any, variable: Any) -> None:
        tensor = value if type(value) is Tensor else Tensor(np.array(value))
        shape = tuple(variable.shape)
        fits = tensor.shape == shape or (tensor.size == 1 and not shape)
        if type(value) is int and "int" in variable.dtype:
            fits &= value <= np.iinfo(variable.dtype).max
        if not fits:
            self._report.conflicts.append(f"{variable.path!r} has no room for {value}.")
        self.writes.append((tensor, variable))


def _are_alike(a: Any, b: Any) -> bool:
    return same(_essence(a), _essence(b))


def _essence(setting: Any) -> Any:
    """Without what varies from one process or release to the next."""
    if isinstance(setting, Mapping):
        labels = ("name", "module", "registered_name", "shared_object_id")
        return {key: _essence(setting[key]) for key in sorted(setting) if key not in labels}
    return setting


def _described(rate: Any) -> str:
    if not isinstance(rate, dict):
        return f"{rate:.7g}" if isinstance(rate, float) else str(rate)
    config = _essence(rate.get("config"))
    is_plain = isinstance(config, dict) and rate.get("class_name") != "__lambda__"
    settings = ", ".join(f"{k}={v}" for k, v in config.items()) if is_plain else ""
    return f"{rate.get('class_name')}({settings})"
