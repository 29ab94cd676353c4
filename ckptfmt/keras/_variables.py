"""Reading and writing Keras's variables."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import keras
import numpy as np

from ckptfmt._model.blob import computed
from ckptfmt._model.dtypes import Array, from_numpy
from ckptfmt._model.errors import UsageError
from ckptfmt._model.tensor import Tensor

# Each value with the variable that is to take it.
Writes = list[tuple[Tensor, Any]]


def read(variable: Any) -> Array:
    # Without 64-bit mode, JAX holds a float64 variable as float32.
    return np.asarray(keras.ops.convert_to_numpy(variable), variable.dtype, order="C")


def lazy(variable: Any) -> Tensor:
    """The variable's values as they are when they are read."""
    dtype = None if variable.dtype == "string" else from_numpy(np.dtype(variable.dtype))
    if dtype is None:
        raise UsageError(f"{variable.path!r} is of {variable.dtype}, which no tensor can be")
    shape = tuple(variable.shape)
    return Tensor._lazy(dtype, shape, computed(dtype.nbytes(shape), partial(read, variable)))


def distinct(objects: Iterable[Any]) -> list[Any]:
    """By identity, since variables compare element by element."""
    return list({id(item): item for item in objects}.values())


def write(writes: Writes) -> None:
    """All is read first: the source may be damaged, or be made of these very variables."""
    values = {id(variable): (variable, value.numpy()) for value, variable in writes}
    while values:
        _, (variable, array) = values.popitem()
        variable.assign(array.reshape(variable.shape).astype(variable.dtype, copy=False))
