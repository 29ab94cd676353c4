"""What it takes to turn a live optimizer into a saved one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ckptfmt._frameworks.keras.algorithms import ACCUMULATION, PRODUCT, switches_of
from ckptfmt._frameworks.keras.optimizers import PENDING_BATCHES, RATE
from ckptfmt._model.compare import same
from ckptfmt._model.errors import quote_names
from ckptfmt._model.findings import Caution, Conflict, Finding, Note
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.tensor import Tensor, same_bits
from ckptfmt._reset.undo import Undo
from ckptfmt.keras._optimizers import LiveOptimizer, settings_of
from ckptfmt.keras._variables import Writes, lazy


@dataclass(frozen=True)
class OptimizerUpdate:
    """The attributes and the variables of a live optimizer that are to be set."""

    optimizer: LiveOptimizer
    settings: Mapping[str, Any]
    writes: Writes

    def set_attributes(self, undo: Undo) -> list[Caution]:
        """Set the hyperparameters, and warn of those that the optimizer then doesn't use."""
        if not self.settings:
            return []
        inner = self.optimizer.inner
        for key, value in self.settings.items():
            undo.append(partial(setattr, inner, key, getattr(inner, key)))
            setattr(inner, key, value)
        in_use = settings_of(inner)
        ignored = [key for key, value in self.settings.items() if in_use[key] != value]
        if not ignored:
            return []
        name = self.optimizer.name
        return [
            Caution(f"optimizer {name!r} keeps its own {quote_names(ignored)}, which can't be set")
        ]


def plan_update(
    optimizer: LiveOptimizer, new: Optimizer, *, keep_hyperparameters: bool
) -> tuple[OptimizerUpdate, list[Finding]]:
    """Work out how a live optimizer becomes `new`, and what stands in the way."""
    planner = _Planner(optimizer, new, keep_hyperparameters)
    settings = planner.settings()
    writes = planner.writes(settings)
    return OptimizerUpdate(optimizer, settings, writes), planner.findings


class _Planner:
    """Looks up the new value of each attribute and variable, and gathers the findings."""

    def __init__(
        self, optimizer: LiveOptimizer, new: Optimizer, keep_hyperparameters: bool
    ) -> None:
        self._optimizer, self._new, self._keeps_settings = optimizer, new, keep_hyperparameters
        self._old = optimizer.view.groups[0].hyperparameters
        self._offered = {} if keep_hyperparameters else new.groups[0].hyperparameters
        self.findings: list[Finding] = []

    def _warn(self, text: str) -> None:
        self.findings.append(Caution(f"optimizer {self._optimizer.name!r} {text}"))

    def settings(self) -> dict[str, Any]:
        """Return the hyperparameters that differ and can be set."""
        old, switches = self._old, switches_of(self._optimizer.algorithm)
        settings, kept = {}, []
        for key, value in self._offered.items():
            if key == RATE or key not in old or _are_alike(old[key], value):
                continue
            # Which variables there are was settled when it was built, and no config is ever run.
            needs_other_slots = key in switches and bool(value) != bool(old[key])
            is_config = isinstance(value, Mapping) or isinstance(old[key], Mapping)
            if needs_other_slots or is_config or key not in vars(self._optimizer.inner):
                kept.append(key)
            else:
                settings[key] = value
        if kept:
            self._warn(f"keeps its own {quote_names(kept)}; build it with the source's")
        if unknown := [key for key, value in self._offered.items() if key not in old and value]:
            name = self._optimizer.name
            self.findings.append(Note(f"optimizer {name!r} has no {quote_names(unknown)}"))
        return settings

    def writes(self, settings: Mapping[str, Any]) -> Writes:
        """Return each variable that gets a new value, with that value."""
        optimizer, writes = self._optimizer, []
        rate = None if self._keeps_settings else self._rate()
        for variable in optimizer.variables:
            place = optimizer.places[id(variable)]
            is_rate = place == ("shared", optimizer.name, RATE)
            value = rate if is_rate else self._value(place, settings)
            if value is not None:
                writes.append((self._fitted(value, variable), variable))
        casts = [
            variable.name
            for value, variable in writes
            if value.ndim and value.dtype != lazy(variable).dtype
        ]
        if casts:
            names = quote_names(casts, 3)
            self._warn(f"holds {names} in another dtype than the source, so they are cast")
        return writes

    def _rate(self) -> Tensor | None:
        old, stated = self._old.get(RATE), self._offered.get(RATE)
        if isinstance(old, Mapping) or isinstance(stated, Mapping):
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

    def _value(self, place: Sequence[str], settings: Mapping[str, Any]) -> Any:
        match place:
            case ("slot", _, parameter, slot):
                return self._new.slots.get(parameter, {}).get(slot)
            case ("shared", _, key):
                return self._new.shared.get(key)
            case ("product", _):
                return self._product()
        return self._iteration(settings)

    def _product(self) -> Any:
        """Return the momentum product, which the checkpoint has for each parameter."""
        products = [slots[PRODUCT] for slots in self._new.slots.values() if PRODUCT in slots]
        if not products:
            return 1
        if not all(same_bits(products[0], other) for other in products[1:]):
            self.findings.append(
                Conflict(
                    f"The parameters of optimizer {self._optimizer.name!r} would differ in "
                    f"{PRODUCT}, of which Keras has one for all"
                )
            )
        return products[0]

    def _iteration(self, settings: Mapping[str, Any]) -> int | None:
        """Return Keras's counter, which counts batches under gradient accumulation."""
        if self._new.step is None:
            self._warn("keeps its own step, since the source has none")
            return None
        every = settings.get(ACCUMULATION, self._old.get(ACCUMULATION)) or 1
        pending = self._new.shared.get(PENDING_BATCHES, 0)
        if pending >= every:
            self.findings.append(
                Conflict(
                    f"The source has accumulated {pending} batches, but optimizer "
                    f"{self._optimizer.name!r} updates after {every}"
                )
            )
        return int(self._new.step * every + pending)

    def _fitted(self, value: Any, variable: Any) -> Tensor:
        """Return a value as a tensor, and object if its variable can't hold it."""
        tensor = value if type(value) is Tensor else Tensor(np.array(value))
        shape = tuple(variable.shape)
        fits = tensor.shape == shape or (tensor.size == 1 and not shape)
        if type(value) is int and "int" in variable.dtype:
            fits &= value <= np.iinfo(variable.dtype).max
        if not fits:
            self.findings.append(Conflict(f"{variable.path!r} has no room for {value}"))
        return tensor


def _are_alike(first: Any, second: Any) -> bool:
    return same(_essence(first), _essence(second))


def _essence(setting: Any) -> Any:
    """Return a setting without what varies from one process or release to the next."""
    if isinstance(setting, Mapping):
        labels = ("name", "module", "registered_name", "shared_object_id")
        return {key: _essence(setting[key]) for key in sorted(setting) if key not in labels}
    return setting


def _described(rate: Any) -> str:
    if not isinstance(rate, Mapping):
        return f"{rate:.7g}" if isinstance(rate, float) else str(rate)
    config, settings = _essence(rate.get("config")), ""
    if isinstance(config, dict) and rate.get("class_name") != "__lambda__":
        settings = ", ".join(f"{key}={value}" for key, value in config.items())
    return f"{rate.get('class_name')}({settings})"
