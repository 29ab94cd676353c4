"""Putting a checkpoint's values back into the tree that it was read from."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ckptfmt._frameworks.flax.from_tree import implied_step
from ckptfmt._frameworks.flax.paths import Reference
from ckptfmt._frameworks.flax.settings import ASSUMED
from ckptfmt._model.arithmetic import rounded
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.counters import counter_like
from ckptfmt._model.dtypes import BY_NAME, DType
from ckptfmt._model.errors import RefusedError
from ckptfmt._model.flat import slot_name
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.roles import Role
from ckptfmt._model.tensor import Tensor, filled
from ckptfmt._model.tree import Path, path_text
from ckptfmt._storage.loss import Loss, of_optimizer


class Refilling:
    """Fills a skeleton, and keeps track of what found a place.

    Attributes:
        gaps: the places for which the checkpoint has no value.
    """

    def __init__(self, checkpoint: Checkpoint, skeleton: Any) -> None:
        self._checkpoint = checkpoint
        self._placed: set[Reference] = set()
        self.gaps: list[str] = []
        self.tree = self._fill(skeleton, ())

    @property
    def has_every_weight(self) -> bool:
        return all(("weight", name) in self._placed for name in self._checkpoint.weights)

    def _fill(self, node: Any, path: Path) -> Any:
        if type(node) is dict:
            return {key: self._fill(child, (*path, key)) for key, child in node.items()}
        if type(node) is list:
            return [self._fill(child, (*path, at)) for at, child in enumerate(node)]
        if node is None:
            return None
        try:
            return self._value(node)
        except (LookupError, TypeError, ValueError):  # The skeleton came from a file, too.
            self.gaps.append(path_text(path))
            return None

    def _value(self, reference: Reference) -> Any:
        checkpoint = self._checkpoint
        match reference:
            case ("weight", name):
                self._placed.add(reference)
                return checkpoint.weights[name]
            case ("step" | "epoch" as part, holder, dtype):
                self._placed.add((part,))
                return _held(getattr(checkpoint, part), holder, dtype)
            case ("state", *path):
                self._placed.add(reference)
                value = checkpoint.state
                for key in path:
                    value = value[key]
                return value
            case (kind, name, *place):
                return self._of_optimizer(name, checkpoint.optimizers[name], (kind, *place))
        raise LookupError(reference)

    def _of_optimizer(self, name: str, optimizer: Optimizer, place: Reference) -> Any:
        match place:
            case ("slot" | "pending", parameter, slot, *zeros):
                if parameter not in optimizer.slots and str(parameter).startswith("#"):
                    parameter = optimizer.parameters[int(parameter[1:])]  # It was bound since.
                self._placed.add(("slot", name, parameter, slot))
                if zeros and slot not in optimizer.slots.get(parameter, {}):
                    return filled(BY_NAME[zeros[0]], zeros[1], 0)
                return optimizer.slots[parameter][slot]
            case ("count", holder, dtype):
                self._placed.add(("count", name))
                step = self._checkpoint.step if optimizer.step is None else optimizer.step
                return _held(step, holder, dtype)
            case ("setting", group, key, holder, dtype):
                number = optimizer.groups[group].hyperparameters[key]
                self._placed.add(("setting", name, key, repr(number)))
                return _held(number, holder, dtype)
            case (kind, key, old_step):
                self._placed.add(("shared", name, key))
                value = optimizer.shared[key]
                is_fresh = kind == "other count" and optimizer.step == 0 != old_step
                if is_fresh or (kind == "mini step" and not _has_pending(optimizer)):
                    return counter_like(value, 0)
                return value
        raise LookupError(place)

    def values_left(self) -> Iterator[str]:
        """What has no place in the tree, besides weights and counters."""
        for name, optimizer in self._checkpoint.optimizers.items():
            for parameter, slots in optimizer.slots.items():
                for slot, value in slots.items():
                    if ("slot", name, parameter, slot) not in self._placed:
                        yield of_optimizer(slot_name(name, parameter, slot), value)
            for key, value in optimizer.shared.items():
                if ("shared", name, key) not in self._placed:
                    yield of_optimizer(f"{key!r} of optimizer {name!r}", value)
            for group in optimizer.groups:
                for key, value in group.hyperparameters.items():
                    is_placed = ("setting", name, key, repr(value)) in self._placed
                    if not is_placed and not _is_assumed(optimizer, key):
                        yield of_optimizer(f"hyperparameter {key!r} of optimizer {name!r}", value)
        yield from self._state_left(self._checkpoint.state, ("state",))

    def _state_left(self, node: Any, path: Path) -> Iterator[str]:
        for key, child in node.items():
            if (*path, key) in self._placed:
                continue
            if type(child) is dict and child:
                yield from self._state_left(child, (*path, key))
            else:
                yield path_text((*path, key))

    def counters_left(self) -> Iterator[str]:
        checkpoint, placed = self._checkpoint, self._placed
        counted = {n: own for n, own in checkpoint.optimizers.items() if ("count", n) in placed}
        if ("step",) not in placed and checkpoint.step not in (None, implied_step(counted)):
            yield Loss(f"step {checkpoint.step}", step=True)
        if ("epoch",) not in placed and checkpoint.epoch is not None:
            yield f"epoch {checkpoint.epoch}"
        for name, optimizer in checkpoint.optimizers.items():
            if name not in counted and optimizer.step not in (None, checkpoint.step):
                yield f"the step of optimizer {name!r}"


def _is_assumed(optimizer: Optimizer, key: str) -> bool:
    """Whether a hyperparameter is one that the tree never held."""
    assumed = optimizer.variant.get(ASSUMED)
    return type(assumed) is list and key in assumed


def _has_pending(optimizer: Optimizer) -> bool:
    slots = (slot for own in optimizer.slots.values() for slot in own)
    return any(optimizer.roles.get(slot) == Role.GRADIENT for slot in slots)


def holds(dtype: DType, value: Any) -> bool:
    """Whether numbers survive a cast. Only a float may be rounded, and none may overflow."""
    values = np.asarray(value)
    if values.dtype.hasobject or (values.dtype.kind == "c" and dtype.kind != "complex"):
        return False
    try:
        rounded(np.atleast_1d(values), dtype, "")
    except RefusedError:
        return False
    return True


def _held(number: Any, holder: str, dtype: str) -> Any:
    if not isinstance(number, int | float):
        raise TypeError(number)
    if holder == "python":
        return float(number) if dtype == "float" else number
    if not holds(BY_NAME[dtype], number):
        raise RefusedError(f"{number} doesn't fit the {dtype} that the tree has for it")
    array = np.array(number, BY_NAME[dtype].numpy())
    return Tensor(array) if holder == "array" else array[()]
