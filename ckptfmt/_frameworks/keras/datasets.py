"""Finding the value of each of a Keras 3 file's datasets in a checkpoint."""

import json
from typing import Any

import numpy as np

from ckptfmt._frameworks.keras import algorithms
from ckptfmt._frameworks.keras.algorithms import ACCUMULATION, GRADIENT, PRODUCT
from ckptfmt._frameworks.keras.layout import VARIABLES, Place, compiled_optimizer, part_of
from ckptfmt._frameworks.keras.optimizers import PENDING_BATCHES, RATE
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.compare import same
from ckptfmt._model.counters import as_counter
from ckptfmt._model.dtypes import DType
from ckptfmt._model.errors import RefusedError, quote_names
from ckptfmt._model.flat import slot_name
from ckptfmt._model.optimizer import Optimizer, position_name
from ckptfmt._model.strides import Shape
from ckptfmt._model.tensor import Tensor, describe, filled
from ckptfmt._storage.loss import Loss, of_optimizer

WAY_OUT = (
    "Have Keras save the model, with its optimizer built, and run "
    "`ckptfmt reset fresh.keras SOURCE -o OUT.keras`"
)


class Filling:
    """A checkpoint, poured into the layout that it was read from.

    Attributes:
        datasets: path → tensor.
        config: the config's text, with the checkpoint's hyperparameters.
        homeless: what the layout has no place for.
    """

    def __init__(self, checkpoint: Checkpoint, layout: dict[str, Any]) -> None:
        self._checkpoint = checkpoint
        self._used: set[Place] = set()
        self._settings: dict[str, Any] = {}
        self.homeless: list[str] = []
        self.config: str | None = layout["config"] and self._configured(layout["config"])
        self.datasets: dict[str, Tensor] = {}
        misfits = []
        for path, (place, dtype, shape) in layout["places"].items():
            value = self._value(place, DType(dtype), shape)
            if isinstance(value, Tensor) and value.shape == shape:
                self.datasets[path] = value
            else:
                found = describe(value) if isinstance(value, Tensor) else "nothing"
                misfits.append(f"{' '.join(place)} of shape {list(shape)}, and finds {found}")
        if misfits:
            others = f" ({len(misfits) - 1} more don't fit)" if misfits[1:] else ""
            raise RefusedError(f"the Keras model needs {misfits[0]}{others}. {WAY_OUT}")
        self.homeless += [self._loss(place) for place in self._places() if place not in self._used]

    def _loss(self, place: Place) -> str:
        (kind, name, *keys), text = place, " ".join(place)
        if kind == "optimizer":
            return of_optimizer(text, self._checkpoint.optimizers[name])
        if kind == "shared":
            return of_optimizer(text, self._checkpoint.optimizers[name].shared.get(keys[0]))
        return Loss(text, weights=int(kind == "weight"))

    def _configured(self, text: str) -> str:
        config, optimizer = json.loads(text), self._checkpoint.optimizers.get("main")
        entry = compiled_optimizer(config)
        if optimizer is None or not entry:
            return text
        self._settings = part_of(entry, "config")
        old, algorithm = dict(self._settings), algorithms.algorithm_of(entry)
        for group in optimizer.groups[:1]:
            self._settings |= {k: v for k, v in group.hyperparameters.items() if k in old}
        if algorithm and optimizer.algorithm not in (algorithm, None):
            raise RefusedError(
                f"the config is for {algorithm}, not {optimizer.algorithm}. {WAY_OUT}"
            )
        if algorithm and _structure(algorithm, old) != _structure(algorithm, self._settings):
            changed = [key for key in old if not same(old[key], self._settings[key])]
            raise RefusedError(
                f"with its new {quote_names(changed)}, the optimizer has other variables. {WAY_OUT}"
            )
        return text if same(old, self._settings) else json.dumps(config)

    def _value(self, place: Place, dtype: DType, shape: Shape) -> Any:
        kind, name, *keys = place
        self._used.add(place)
        if kind == "weight":
            return self._checkpoint.weights.get(name)
        if kind == "state":
            return part_of(self._checkpoint.state.get(VARIABLES)).get(name)
        optimizer = self._checkpoint.optimizers.get(name)
        if optimizer is None:
            return None
        self._used.add(("optimizer", name))
        if kind == "step":
            return self._iteration(name, optimizer, dtype)
        if kind == "shared":
            return _shared(optimizer, keys[0])
        if kind == "product":
            self._used |= {("slot", name, parameter, PRODUCT) for parameter in optimizer.slots}
            first, *others = [own.get(PRODUCT) for own in optimizer.slots.values()] or [None]
            return first if all(same(first, other) for other in others) else None
        parameter, slot = keys
        if parameter not in optimizer.slots:  # It may have been bound since.
            positions = {position_name(at): p for at, p in enumerate(optimizer.parameters)}
            parameter = positions.get(parameter, parameter)
        self._used.add((kind, name, parameter, slot))
        absent = filled(dtype, shape, 0) if slot == GRADIENT else None
        return optimizer.slots.get(parameter, {}).get(slot, absent)

    def _iteration(self, name: str, optimizer: Optimizer, dtype: DType) -> Tensor | None:
        settings = dict(self._settings if name == "main" else {})
        for group in optimizer.groups:
            settings |= group.hyperparameters
        if optimizer.step is None:
            return None
        self._used.add(("shared", name, PENDING_BATCHES))
        count = optimizer.step * (as_counter(settings.get(ACCUMULATION)) or 1)
        if any(GRADIENT in own for own in optimizer.slots.values()):
            count += optimizer.shared.get(PENDING_BATCHES, 0)
        if count > np.iinfo(dtype.numpy()).max:
            raise RefusedError(f"step {optimizer.step} doesn't fit Keras's {dtype} counter")
        return Tensor(np.array(count, dtype.numpy()))

    def _places(self) -> list[Place]:
        """All that the checkpoint has."""
        checkpoint = self._checkpoint
        places: list[Place] = [("weight", name) for name in checkpoint.weights]
        places += [("state", str(key)) for key in part_of(checkpoint.state.get(VARIABLES))]
        for name, optimizer in checkpoint.optimizers.items():
            if ("optimizer", name) not in self._used:
                is_configured = name == "main" and self._settings
                if optimizer.slots or optimizer.shared or optimizer.step or not is_configured:
                    places.append(("optimizer", name))
                continue
            places += [("shared", name, str(key)) for key in optimizer.shared]
            places += [("step", name)] * (optimizer.step is not None)
            self.homeless += [
                of_optimizer(f"slot {slot_name(name, parameter, slot)!r}", value)
                for parameter, own in optimizer.slots.items()
                for slot, value in own.items()
                if ("slot", name, parameter, slot) not in self._used
            ]
            self.homeless += self._homeless_settings(name, optimizer)
        return places

    def _homeless_settings(self, name: str, optimizer: Optimizer) -> list[str]:
        held = self._settings if name == "main" else {}
        # Without a config these were assumed, and the file never had them.
        assumed = () if held else algorithms.switches_of(optimizer.algorithm)
        return [
            of_optimizer(f"hyperparameter {key!r} of optimizer {name!r}", value)
            for group in optimizer.groups
            for key, value in group.hyperparameters.items()
            if key not in assumed and not (key in held and same(held[key], value))
        ]


def _structure(algorithm: str, settings: dict[str, Any]) -> object:
    return algorithms.blocks_of(algorithm, settings), isinstance(settings.get(RATE), dict)


def _shared(optimizer: Optimizer, key: str) -> Any:
    value = optimizer.shared.get(key)
    if key != RATE or not isinstance(value, Tensor):
        return value
    for group in optimizer.groups:
        stated = group.hyperparameters.get(RATE)
        if isinstance(stated, float) and not same(filled(value.dtype, (), stated), value):
            raise RefusedError(
                f"the learning rate is {stated} among the hyperparameters, but "
                f"{value.numpy()} in the shared state, which Keras goes by; set both"
            )
    return value
