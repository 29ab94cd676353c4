"""A tree's skeleton, and how to put a checkpoint's values back into it.

The skeleton has the tree's containers, empty ones too, and in place of each value a reference: a
tuple that says where in the checkpoint the value went. It is the only record of the structure of an
optax chain. Files store it in their origin, so these forms must stay as they are:

    ("weight", name)
    ("step" or "epoch", holder, dtype)
    ("state", *path)
    ("slot", optimizer, parameter, slot)
    ("pending", optimizer, parameter, slot, dtype, shape)   a pending gradient; zeros if absent
    ("count", optimizer, holder, dtype)                     the optimizer's step
    ("setting", optimizer, group, key, holder, dtype)       a hyperparameter
    ("shared", optimizer, key, step)                        `step` is the optimizer's, when read
    ("other count", optimizer, key, step)                   shared, and 0 in a fresh optimizer
    ("mini step", optimizer, key, step)                     shared, and 0 if nothing is pending

`holder` and `dtype` are what `paths.storage_of` gives.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckptfmt._frameworks.flax.paths import Reference, children, node_at
from ckptfmt._model.arithmetic import rounded
from ckptfmt._model.checkpoint import Checkpoint, layout_of
from ckptfmt._model.counters import counter_like, shared_counter
from ckptfmt._model.dtypes import BY_NAME, DType
from ckptfmt._model.errors import RefusedError
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.roles import Role
from ckptfmt._model.tensor import Tensor, filled
from ckptfmt._model.tree import Path, path_text

# The key of the origin's layout that has the skeleton.
SKELETON = "skeleton"


@dataclass(frozen=True)
class FilledTree:
    """A skeleton with a checkpoint's values in it.

    Attributes:
        gaps: the paths for which the checkpoint has no value. The tree has None there.
        placed: the parts of the checkpoint that the tree has a place for, each as one of
            ("weight", name), ("step",), ("epoch",), ("state", *path), ("count", optimizer),
            ("slot", optimizer, parameter, slot), ("shared", optimizer, key) and
            ("setting", optimizer, key, repr(value)).
    """

    tree: Any
    gaps: list[str]
    placed: set[tuple[Any, ...]]


def tree_layout(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the layout of a checkpoint that came from a tree; empty for any other."""
    return layout_of(checkpoint, "flax") or layout_of(checkpoint, "orbax")


def references(skeleton: Any, path: Path = ()) -> dict[Path, Reference]:
    """Return a skeleton's references, by their paths in the tree."""
    if type(skeleton) is tuple and skeleton:
        return {path: skeleton}
    by_path: dict[Path, Reference] = {}
    for key, child in children(skeleton).items():
        by_path |= references(child, (*path, key))
    return by_path


def implied_step(optimizers: Mapping[str, Optimizer]) -> int | None:
    """Return the step of a tree that has none of its own: the one that its optimizers share."""
    steps = [optimizer.step for optimizer in optimizers.values()]
    return shared_counter(step for step in steps if step is not None)


def holds(dtype: DType, value: Any) -> bool:
    """Tell whether numbers survive a cast. Only a float may be rounded, and none may overflow."""
    values = np.asarray(value)
    if values.dtype.hasobject or (values.dtype.kind == "c" and dtype.kind != "complex"):
        return False
    try:
        rounded(np.atleast_1d(values), dtype, "")
    except RefusedError:
        return False
    return True


def fill(checkpoint: Checkpoint, skeleton: Any) -> FilledTree:
    """Put a checkpoint's values into a skeleton, which may be another checkpoint's."""
    filler = _Filler(checkpoint)
    tree = filler.fill(skeleton, ())
    return FilledTree(tree, filler.gaps, filler.placed)


class _Filler:
    """Looks up references in one checkpoint, and keeps the accounts of a `FilledTree`."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self.gaps: list[str] = []
        self.placed: set[tuple[Any, ...]] = set()

    def fill(self, node: Any, path: Path) -> Any:
        if type(node) is dict:
            return {key: self.fill(child, (*path, key)) for key, child in node.items()}
        if type(node) is list:
            return [self.fill(child, (*path, index)) for index, child in enumerate(node)]
        if node is None:
            return None
        try:
            return self._look_up(node)
        except (LookupError, TypeError, ValueError):  # The skeleton came from a file, too.
            self.gaps.append(path_text(path))
            return None

    def _look_up(self, reference: Reference) -> Any:
        checkpoint = self._checkpoint
        match reference:
            case ("weight", name):
                self.placed.add(("weight", name))
                return checkpoint.weights[name]
            case ("step" | "epoch" as part, holder, dtype):
                self.placed.add((part,))
                return _stored_as(getattr(checkpoint, part), holder, dtype)
            case ("state", *path):
                self.placed.add(("state", *path))
                return node_at(checkpoint.state, tuple(path))
            case ("slot", name, parameter, slot):
                return self._slot(name, parameter, slot)
            case ("pending", name, parameter, slot, dtype, shape):
                try:
                    return self._slot(name, parameter, slot)
                except KeyError:
                    if name not in checkpoint.optimizers:
                        raise
                    return filled(BY_NAME[dtype], shape, 0)
            case ("count", name, holder, dtype):
                step = checkpoint.optimizers[name].step
                self.placed.add(("count", name))
                return _stored_as(checkpoint.step if step is None else step, holder, dtype)
            case ("setting", name, group, key, holder, dtype):
                number = checkpoint.optimizers[name].groups[group].hyperparameters[key]
                self.placed.add(("setting", name, key, repr(number)))
                return _stored_as(number, holder, dtype)
            case (kind, name, key, old_step):
                return self._shared(kind, name, key, old_step)
        raise LookupError(reference)

    def _slot(self, name: str, parameter: str, slot: str) -> Any:
        optimizer = self._checkpoint.optimizers[name]
        if parameter not in optimizer.slots and str(parameter).startswith("#"):
            parameter = optimizer.parameters[int(parameter[1:])]  # It has been bound since.
        self.placed.add(("slot", name, parameter, slot))
        return optimizer.slots[parameter][slot]

    def _shared(self, kind: str, name: str, key: str, old_step: int | None) -> Any:
        optimizer = self._checkpoint.optimizers[name]
        self.placed.add(("shared", name, key))
        value = optimizer.shared[key]
        was_made_fresh = optimizer.step == 0 and old_step != 0
        if kind == "other count" and was_made_fresh:
            return counter_like(value, 0)
        if kind == "mini step" and not _has_pending_gradients(optimizer):
            return counter_like(value, 0)
        return value


def _has_pending_gradients(optimizer: Optimizer) -> bool:
    names = (slot for slots in optimizer.slots.values() for slot in slots)
    return any(optimizer.roles.get(slot) == Role.GRADIENT for slot in names)


def _stored_as(number: Any, holder: str, dtype: str) -> Any:
    """Return a number in the form that the tree had for it, which `storage_of` described."""
    if not isinstance(number, int | float):
        raise TypeError(number)
    if holder == "python":
        return float(number) if dtype == "float" else number
    if not holds(BY_NAME[dtype], number):
        raise RefusedError(f"{number} doesn't fit the {dtype} that the tree has for it")
    array = np.array(number, BY_NAME[dtype].numpy())
    return Tensor(array) if holder == "array" else array[()]
