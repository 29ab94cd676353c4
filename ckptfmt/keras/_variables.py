"""Keras's variables, read and written on any backend."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import keras
import numpy as np

from ckptfmt._model.blob import computed
from ckptfmt._model.dtypes import Array, from_numpy
from ckptfmt._model.errors import UsageError
from ckptfmt._model.tensor import Tensor

# Each value with the variable that is to take it.
Writes = list[tuple[Tensor, Any]]

# The backends that have devices to synchronize and global generators → the module that serves them.
_BACKEND_SUPPORT = {"torch": "ckptfmt.torch.interop"}


def backend_support() -> ModuleType | None:
    """Return the module that handles this backend's devices and generators, if it needs one."""
    name = _BACKEND_SUPPORT.get(keras.config.backend())
    return None if name is None else import_module(name)


def read(variable: Any) -> Array:
    with _using_device_of(variable):
        values = keras.ops.convert_to_numpy(variable)
    # Without 64-bit mode, JAX holds a float64 variable as float32.
    return np.asarray(values, variable.dtype, order="C")


def lazy(variable: Any) -> Tensor:
    """Return a view of a variable, which has the values that it holds when the view is read."""
    dtype = None if variable.dtype == "string" else from_numpy(np.dtype(variable.dtype))
    if dtype is None:
        raise UsageError(f"{variable.path!r} is of {variable.dtype}, which no tensor can be")
    shape = tuple(variable.shape)
    return Tensor._lazy(dtype, shape, computed(dtype.nbytes(shape), partial(read, variable)))


def assign(variable: Any, array: Array) -> None:
    with _using_device_of(variable):
        variable.assign(array)


def distinct(objects: Iterable[Any]) -> list[Any]:
    """Return each object once, going by identity, since variables compare element by element."""
    return list({id(item): item for item in objects}.values())


def _using_device_of(variable: Any) -> AbstractContextManager[None]:
    support = backend_support()
    if support is None:
        return nullcontext()
    context: AbstractContextManager[None] = support.using_device_of(variable.value)
    return context
