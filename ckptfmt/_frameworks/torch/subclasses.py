"""Records that stand for a tensor which is no plain one: a wrapper subclass, or one with no data.

A wrapper subclass has no storage. Its values are in the tensors among its attributes.
"""

from typing import Any

from ckptfmt._frameworks.torch import vocabulary
from ckptfmt._model.flat import Namer
from ckptfmt._model.records import Global, Record
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.tree import walk

REBUILD_WRAPPER = Global("torch._utils", "_rebuild_wrapper_subclass")
REBUILD_SPARSE = Global("torch._utils", "_rebuild_sparse_tensor")
_DISTRIBUTED = "torch.distributed."
# The name of a class that only wraps a tensor → the attribute that has the tensor.
TRANSPARENT = {
    "DTensor": "_local_tensor",
    "WeightWithDynamicFloat8CastTensor": "_tensor",
    "AsyncCollectiveTensor": "elem",
}


def wrapper_class(value: Any) -> Global | None:
    """Return the class of a wrapper subclass's instance, or None for any other value."""
    match value:
        case Record(cls=vocabulary.FROM_TYPE, args=(rebuild, Global() as cls, _, _)):
            return cls if type(rebuild) is Global and rebuild == REBUILD_WRAPPER else None
    return None


def parts_of(value: Any) -> dict[str, Tensor]:
    """Return a wrapper's tensors, each under the suffix that its name gets, such as ".scale".

    One that has the wrapper's own values gets no suffix. There are none for any other value, and
    for a wrapper whose values are not all there.
    """
    cls = wrapper_class(value)
    if cls is None:
        return {}
    if (whole := _wrapped_whole(value)) is not None:
        return {"": whole}
    if str(cls).startswith(_DISTRIBUTED):
        return {}
    parts, namer = {}, Namer()
    for path, inner in walk(value.args[3], (), atoms=False):
        if type(inner) is Tensor:
            attributes = [key for key in path if type(key) is str and key.isidentifier()]
            parts[namer.claim("." + (".".join(attributes) or "data"))] = inner
        elif _lacks_values(inner):
            return {}
    return parts


def is_sparse(value: Any) -> bool:
    return type(value) is Record and value.cls == REBUILD_SPARSE


def why_unreadable(value: Any) -> str | None:
    """Say what a tensor is whose values can't be had, or return None for any other value."""
    if type(value) is not Record:
        return None
    for _, inner in walk(value, (), atoms=False):
        if _lacks_values(inner):
            if str(wrapper_class(inner) or inner.cls).startswith(_DISTRIBUTED):
                return "one rank's pieces"
            return "tensors that were saved without values"
    if cls := wrapper_class(value):
        return f"of the tensor subclass {cls}"
    return None


def _lacks_values(value: Any) -> bool:
    """Tell whether a value is a meta or lazy tensor, or a piece of a distributed one."""
    if type(value) is not Record:
        return False
    name = str(wrapper_class(value) or value.cls)
    if name.startswith(_DISTRIBUTED) and name.endswith("Tensor"):
        return True
    return value.cls == vocabulary.META or name.startswith("torch.nn.parameter.Uninitialized")


def _wrapped_whole(wrapper: Record) -> Tensor | None:
    """Return the one tensor that has all of a wrapper's values as they are, if there is one."""
    _, cls, description, state = wrapper.args
    if cls.name not in TRANSPARENT or type(description) is not tuple or len(description) < 3:
        return None
    # A class with __slots__ has a pair of dicts for its state.
    attributes: dict[Any, Any] = {}
    for table in state if type(state) is tuple else (state,):
        if type(table) is dict:
            attributes |= table
    tensor = attributes.get(TRANSPARENT[cls.name])
    shape = description[2]
    if type(tensor) is not Tensor or type(shape) is not tuple or set(map(type, shape)) - {int}:
        return None
    records = (inner for _, inner in walk(state, (), atoms=False) if type(inner) is Record)
    is_summand = any(str(record.cls).endswith("Partial") for record in records)
    return tensor if tensor.shape == shape and not is_summand else None
