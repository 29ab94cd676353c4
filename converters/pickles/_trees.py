"""A pickle's containers as the dicts and lists of a JAX tree, with its arrays as tensors."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ckptfmt._model import limits
from ckptfmt._model.dtypes import from_numpy
from ckptfmt._model.errors import UnsupportedError
from ckptfmt._model.records import Global, Record
from ckptfmt._model.tensor import Tensor

# Paddle pickles a tensor as a call of this, with its name and its array.
_TUPLE = Global("builtins", "tuple")
_MAPPINGS = {"FrozenDict", "FlatMapping", "FlatMap"}
# A pickle has a named tuple's values without their names. These are optax's.
_OPTAX_FIELDS = {
    "EmptyState": (),
    "MaskedNode": (),
    "MaskedState": ("inner_state",),
    "PartitionState": ("inner_states",),
    "MultiTransformState": ("inner_states",),
    "TraceState": ("trace",),
    "ScaleByAdamState": ("count", "mu", "nu"),
    "ScaleByAmsgradState": ("count", "mu", "nu", "nu_max"),
    "ScaleByLionState": ("count", "mu"),
    "ScaleByRmsState": ("nu",),
    "ScaleByRssState": ("sum_of_squares",),
    "ScaleByScheduleState": ("count",),
}


class TreeMaker:
    """Makes one pickle's tree. An object that it doesn't know stays a record.

    Attributes:
        tensor_count: how many tensors it has met outside records.
    """

    def __init__(self) -> None:
        self.tensor_count = 0
        self._tensors: dict[int, Tensor] = {}
        self._opened: set[Record] = set()

    def tree(self, value: Any, depth: int = 0) -> Any:
        if depth > limits.NESTING:
            raise UnsupportedError(f"the pickle is nested more than {limits.NESTING} deep")
        if type(value) is np.ndarray and from_numpy(value.dtype) is not None:
            value = self._tensors.setdefault(id(value), Tensor(value))
        if type(value) is Tensor:
            self.tensor_count += 1
            return value
        if type(value) is Record and value not in self._opened:
            contents = _contents_of(value)
            if contents:  # Only once, since records may be shared without bounds.
                self._opened.add(value)
            value = value if contents is None else contents
        if isinstance(value, dict):
            return {key: self.tree(item, depth + 1) for key, item in value.items()}
        if type(value) in (list, tuple):
            items = [self.tree(item, depth + 1) for item in value]
            return items if any(_is_node(item) for item in items) else type(value)(items)
        return value


def _is_node(value: Any) -> bool:
    return type(value) in (dict, list, Tensor)


def _contents_of(record: Record) -> dict[Any, Any] | tuple[Any, ...] | None:
    """Return what a mapping, a named tuple or a TrainState holds; None for any other object."""
    if not isinstance(record.cls, Global):
        return None
    if record.cls.name in _MAPPINGS and [type(arg) for arg in record.args] == [dict]:
        return dict(record.args[0])
    if record.cls == _TUPLE and [type(arg) for arg in record.args] == [tuple]:
        return tuple(record.args[0])
    if record.cls.module.startswith("optax."):
        fields = _OPTAX_FIELDS.get(record.cls.name)
        if fields is None or len(fields) != len(record.args):
            return None
        return dict(zip(fields, record.args, strict=True))
    if type(record.state) is dict and "params" in record.state:
        return record.state
    is_named_tuple = record.new and record.state is None and not record.entries
    return record.args if is_named_tuple and record.args else None


def records_in(tree: Any) -> Iterator[Record]:
    """Yield the objects in a tree that stayed records, but none within those."""
    if type(tree) is Record:
        yield tree
    elif type(tree) in (dict, list, tuple):
        for item in tree.values() if type(tree) is dict else tree:
            yield from records_in(item)
