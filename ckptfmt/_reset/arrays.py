"""A dict of NumPy arrays as the target of a reset."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.dtypes import Array
from ckptfmt._model.errors import UsageError
from ckptfmt._model.findings import Caution
from ckptfmt._reset.target import Plan, Target, View
from ckptfmt._reset.undo import Undo


class ArraysTarget(Target):
    """Arrays by name, which are overwritten in place."""

    def __init__(self, arrays: Mapping[str, Any]) -> None:
        for name, array in arrays.items():
            if not isinstance(array, np.ndarray) or not array.flags.writeable:
                raise UsageError(f"{name!r} is not a writable NumPy array")
        self._arrays = arrays
        self._values: dict[str, Array] = {}

    def view(self, source: Checkpoint, undo: Undo) -> View:
        return View(Checkpoint(weights=self._arrays), source)

    def stage(self, plan: Plan, undo: Undo) -> list[Caution]:
        # All is read first: the source may be damaged, or be made of these very arrays.
        self._values = {name: tensor.numpy() for name, tensor in plan.changed_weights().items()}
        return []

    def commit(self) -> None:
        for name, values in self._values.items():
            np.copyto(self._arrays[name], values)
