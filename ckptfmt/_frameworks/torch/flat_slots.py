"""Optimizers that train one flat copy of all the parameters, as fairseq's does in fp16."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import accumulate
from math import prod
from typing import Any

from ckptfmt._frameworks.torch.owners import Models, candidates
from ckptfmt._model.blob import Generated
from ckptfmt._model.compare import same
from ckptfmt._model.errors import RefusedError
from ckptfmt._model.optimizer import Group, Optimizer, position_name
from ckptfmt._model.tensor import Tensor

_SHARED = "flat"
_WHOLE = position_name(0)
_FAIRSEQ_BUFFER = re.compile(r"(^|\.)(version|_float_tensor)$")


def is_flat(saved: dict[Any, Any]) -> bool:
    ids = [id for group in saved.get("param_groups", ()) for id in group["params"]]
    if len(ids) != 1 or len(saved["param_groups"]) != 1 or _SHARED in saved:
        return False
    slots = saved["state"].get(ids[0])
    vectors = [v for v in slots.values() if _is_vector(v)] if isinstance(slots, dict) else []
    shapes = {vector.shape for vector in vectors}
    return len(shapes) == 1 and all(v.ndim == 1 and v.dtype.bits >= 8 for v in vectors)


def split(optimizer: Optimizer, models: Models, note: Callable[[str], None]) -> Optimizer:
    """Each parameter gets its part, if their sizes add up. Otherwise the vectors are shared."""
    slots = optimizer.slots.get(_WHOLE, {})
    shapes = {
        name: shape
        for model in candidates(models, ())
        for name, shape in model
        if name and not _FAIRSEQ_BUFFER.search(name)
    }
    ends = list(accumulate(map(prod, shapes.values()), initial=0))
    if {value.size for value in slots.values() if _is_vector(value)} != {ends[-1]}:
        note("the optimizer's flat slots don't span all the weights, so they are kept whole")
        return replace(optimizer, slots={}, shared={**optimizer.shared, _SHARED: dict(slots)})
    note("the optimizer's flat slots were split among the weights, in module order")
    return replace(
        optimizer,
        groups=[Group(list(shapes), optimizer.groups[0].hyperparameters)],
        slots={
            name: {slot: _part(value, start, shape) for slot, value in slots.items()}
            for (name, shape), start in zip(shapes.items(), ends, strict=False)
        },
        binding="inferred",
    )


def join(optimizer: Optimizer) -> Optimizer:
    shared = dict(optimizer.shared)
    slots = shared.pop(_SHARED, None)
    if slots is None:
        parts = [optimizer.slots.get(name, {}) for name in optimizer.parameters]
        names = dict.fromkeys(slot for own in parts for slot in own)
        slots = {slot: _joined(slot, [own.get(slot) for own in parts]) for slot in names}
    if len(optimizer.groups) != 1:
        raise RefusedError("a flat optimizer has one group of parameters, and this has not")
    groups = [Group([_WHOLE], optimizer.groups[0].hyperparameters)]
    return replace(optimizer, groups=groups, slots={_WHOLE: slots} if slots else {}, shared=shared)


def _is_vector(value: Any) -> bool:
    return type(value) is Tensor and value.ndim > 0


def _part(value: Any, start: int, shape: tuple[int, ...]) -> Any:
    if not _is_vector(value):
        return value
    window = value._blob.window(value.dtype.nbytes((start,)), value.dtype.nbytes(shape))
    return Tensor._lazy(value.dtype, shape, window)


def _joined(slot: str, parts: list[Any]) -> Any:
    if not any(map(_is_vector, parts)) and all(same(part, parts[0]) for part in parts):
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
