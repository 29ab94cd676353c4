"""Templates: trees with holes where their tensors were, so that a layout holds no data."""

from collections.abc import Mapping
from typing import Any

from ckptfmt._model.records import Global, Record
from ckptfmt._model.tensor import Tensor

_HOLE = Global("ckptfmt", "hole")
# The tag of a tensor that stands for a Python number.
NUMBER = "number"


class MisfitError(Exception):
    """The checkpoint has been changed, and no longer fits a template."""


def hole(key: Any, tensor: Tensor | Record) -> Record:
    """A record is a quantized tensor."""
    form = (tensor.shape, tensor._tags) if isinstance(tensor, Tensor) else (None, ())
    return Record(_HOLE, (key, *form))


def is_hole(value: Any) -> bool:
    return type(value) is Record and value.cls == _HOLE


def filling(value: Any, tensors: Mapping[Any, Any]) -> Any:
    """What goes into a hole; any other value as it is."""
    if not is_hole(value):
        return value
    key, shape, tags = value.args
    tensor = tensors.get(key)
    if shape is None and type(tensor) is Record:
        return tensor
    if type(tensor) is not Tensor or tensor.shape != shape:
        raise MisfitError
    return tensor.numpy().item() if NUMBER in tags else tensor._tagged(tags)
