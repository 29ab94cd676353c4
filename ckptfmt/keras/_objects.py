"""Keras's own kinds of values that are passed by keyword."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import keras
import numpy as np

from ckptfmt._live.generators import Accessors
from ckptfmt._live.objects import ObjectKinds
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.tree import rebuild
from ckptfmt.keras._variables import read


class _KerasKinds(ObjectKinds):
    def accessors(self, value: Any) -> Accessors | None:
        if isinstance(value, keras.Variable):
            return partial(read, value), value.assign
        if isinstance(value, keras.random.SeedGenerator):
            return self.accessors(value.state)
        if isinstance(value, keras.Metric):
            return variable_accessors(value.variables)
        return super().accessors(value)


KINDS = _KerasKinds()


def variable_accessors(variables: Sequence[Any]) -> Accessors:
    """Return accessors for the values of several variables, as a list of arrays."""

    def get_state() -> list[Any]:
        return [read(variable) for variable in variables]

    def put_state(arrays: Sequence[Any]) -> None:
        for variable, array in zip(variables, arrays, strict=True):
            variable.assign(np.asarray(array).astype(variable.dtype))

    return get_state, put_state


def state_of(value: Any, key: str) -> Any:
    """Return a value with each object's state in its place, and the backend's tensors as arrays."""

    def change(item: Any) -> Any:
        if KINDS.accessors(item):
            return change(KINDS.state_of(item))
        if keras.ops.is_tensor(item) and not isinstance(item, np.ndarray | np.generic):
            return np.asarray(keras.ops.convert_to_numpy(item))
        return item

    return rebuild(value, ("state", key), change)


def in_memory(state: Any) -> Any:
    """Return a copy of saved state that needs no open file."""

    def change(value: Any) -> Any:
        return np.array(value) if type(value) in (Tensor, np.ndarray) else value

    return rebuild(state, ("state",), change)
