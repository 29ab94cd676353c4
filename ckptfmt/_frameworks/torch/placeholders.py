"""Templates: trees with placeholders where their tensors were, so that a layout holds no data."""

from collections.abc import Mapping
from typing import Any

from ckptfmt._model.records import Global, Record
from ckptfmt._model.tensor import Tensor

# Files hold this name.
_PLACEHOLDER = Global("ckptfmt", "hole")
# The tag of a tensor that stands for a Python number.
NUMBER = "number"


class MisfitError(Exception):
    """The checkpoint has been changed, and no longer fits a template."""


def placeholder(key: Any, tensor: Tensor | Record) -> Record:
    """Return a stand-in for the tensor, or the quantized tensor's record, that is under `key`."""
    if isinstance(tensor, Tensor):
        return Record(_PLACEHOLDER, (key, tensor.shape, tensor._tags))
    return Record(_PLACEHOLDER, (key, None, ()))


def is_placeholder(value: Any) -> bool:
    return type(value) is Record and value.cls == _PLACEHOLDER


def resolved(value: Any, tensors: Mapping[Any, Any]) -> Any:
    """Return what a placeholder stands for, or any other value as it is.

    Raises:
        MisfitError: `tensors` has nothing of the placeholder's shape under its key.
    """
    if not is_placeholder(value):
        return value
    key, shape, tags = value.args
    tensor = tensors.get(key)
    if shape is None and type(tensor) is Record:
        return tensor
    if type(tensor) is not Tensor or tensor.shape != shape:
        raise MisfitError
    if NUMBER in tags:
        return tensor.numpy().item()
    return tensor._tagged(tags)
