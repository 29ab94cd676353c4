"""Optimizers that train one flat copy of all the parameters, as fairseq's does in fp16."""

import re
from collections.abc import Iterator
from dataclasses import replace
from math import prod
from typing import Any

from ckptfmt._frameworks.torch.owners import Models, candidates
from ckptfmt._model.blob import Generated
from ckptfmt._model.compare import same
from ckptfmt._model.errors import RefusedError
from ckptfmt._model.optimizer import Group, Optimizer, position_name
from ckptfmt._model.strides import Shape
from ckptfmt._model.tensor import Tensor

# The entry of `Optimizer.shared` that has the vectors which could not be split.
_UNSPLIT = "flat"
# The name of the one parameter that such an optimizer has.
_FLAT_PARAMETER = position_name(0)
_FAIRSEQ_BUFFER = re.compile(r"(^|\.)(version|_float_tensor)$")


def is_flat(saved: dict[Any, Any]) -> bool:
    """Tell whether a state dict has one parameter, whose slots are vectors of one length."""
    groups = saved.get("param_groups", ())
    if len(groups) != 1 or len(groups[0]["params"]) != 1 or _UNSPLIT in saved:
        return False
    slots = saved["state"].get(groups[0]["params"][0])
    if not isinstance(slots, dict):
        return False
    arrays = [value for value in slots.values() if _is_array(value)]
    if len({array.shape for array in arrays}) != 1:
        return False
    return all(array.ndim == 1 and array.dtype.bits >= 8 for array in arrays)


def split(optimizer: Optimizer, models: Models) -> tuple[Optimizer, str]:
    """Give each weight its part of the flat slots, or share them whole if the sizes don't add up.

    Returns:
        The optimizer, and a note that says which of the two was done.
    """
    flat_slots = optimizer.slots.get(_FLAT_PARAMETER, {})
    shapes = {
        name: shape
        for model in candidates(models, ())
        for name, shape in model
        if name and not _FAIRSEQ_BUFFER.search(name)
    }
    total_size = sum(map(prod, shapes.values()))
    if {value.size for value in flat_slots.values() if _is_array(value)} != {total_size}:
        shared = {**optimizer.shared, _UNSPLIT: dict(flat_slots)}
        note = "the optimizer's flat slots don't span all the weights, so they are kept whole"
        return replace(optimizer, slots={}, shared=shared), note

    slots = {}
    start = 0
    for name, shape in shapes.items():
        slots[name] = {slot: _part(value, start, shape) for slot, value in flat_slots.items()}
        start += prod(shape)
    groups = [Group(list(shapes), optimizer.groups[0].hyperparameters)]
    note = "the optimizer's flat slots were split among the weights, in module order"
    return replace(optimizer, groups=groups, slots=slots, binding="inferred"), note


def join(optimizer: Optimizer) -> Optimizer:
    """Return the optimizer of one flat parameter that `split` took apart."""
    shared = dict(optimizer.shared)
    flat_slots = shared.pop(_UNSPLIT, None)
    if flat_slots is None:
        all_slots = [optimizer.slots.get(name, {}) for name in optimizer.parameters]
        flat_slots = {}
        for slot in dict.fromkeys(slot for slots in all_slots for slot in slots):
            flat_slots[slot] = _joined(slot, [slots.get(slot) for slots in all_slots])
    if len(optimizer.groups) != 1:
        raise RefusedError("a flat optimizer has one group of parameters, and this has not")
    return replace(
        optimizer,
        groups=[Group([_FLAT_PARAMETER], optimizer.groups[0].hyperparameters)],
        slots={_FLAT_PARAMETER: flat_slots} if flat_slots else {},
        shared=shared,
    )


def _is_array(value: Any) -> bool:
    """Tell whether a slot is a tensor with axes, unlike a counter."""
    return type(value) is Tensor and value.ndim > 0


def _part(value: Any, start: int, shape: Shape) -> Any:
    """Return one weight's part of a flat slot. Of a counter, each weight gets the whole."""
    if not _is_array(value):
        return value
    window = value._blob.window(value.dtype.nbytes((start,)), value.dtype.nbytes(shape))
    return Tensor._lazy(value.dtype, shape, window)


def _joined(slot: str, parts: list[Any]) -> Any:
    """Return the flat slot that has all the parameters' parts, or their common counter."""
    if not any(map(_is_array, parts)) and all(same(part, parts[0]) for part in parts):
        return parts[0]
    if not all(type(part) is Tensor and part.dtype == parts[0].dtype for part in parts):
        raise RefusedError(
            f"the optimizer keeps one {slot!r} for all parameters, and theirs cannot be joined: "
            "some lack it, or differ in its dtype or its value"
        )

    def generate() -> Iterator[memoryview]:
        for part in parts:
            yield from part.chunks()

    blob = Generated(sum(part.nbytes for part in parts), generate)
    return Tensor._lazy(parts[0].dtype, (sum(part.size for part in parts),), blob)
