"""The weight that each of an optimizer's positions stands for: by identity, name or shape."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ckptfmt._frameworks.torch import algorithms
from ckptfmt._frameworks.torch.vocabulary import PARAMETER
from ckptfmt._model.binding import Candidate, possible_owners
from ckptfmt._model.checkpoint import fits, is_preconditioner
from ckptfmt._model.strides import Shape
from ckptfmt._model.tensor import Tensor

# A model's name prefix → its weights, under their full names.
Models = Mapping[str, Mapping[str, Tensor]]
# For each position, its weight if that is known.
Names = Sequence[str | None]
# One position's slots, by their names.
_Slots = Mapping[str, Any]

_BUFFER = re.compile(r"(^|\.)(running_mean|running_var|num_batches_tracked|weight_u|_u|_v)$")
_PARAMETER = re.compile(r"(^|\.)(weight|bias)$")
# What DistributedDataParallel and torch.compile put into a name.
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod)\.")
_FACTORS = {"row_var", "col_var", "mu_product"}
_FULL_SHAPED = {slot for roles in algorithms.ROLES.values() for slot in roles} - _FACTORS


def by_identity(parameters: Sequence[Tensor], models: Models) -> Names:
    """Find each position's weight, given the very tensors that the optimizer trains."""
    first_names = _first_names(_all_weights(models))
    return [first_names.get(tensor._identity) for tensor in parameters]


def by_name(names: list[str], slots: Sequence[_Slots], models: Models) -> Names:
    """Find the weights that recorded names stand for, whatever prefix either side has."""
    unknown = [None] * len(names)
    if len(set(names)) < len(names):
        return unknown
    weights = _all_weights(models)
    first_names = _first_names(weights)

    # The optimizer was given the names of a whole model, or else those of one of its modules.
    model_prefixes = {"", *models}
    ending = _unwrapped(names[0])
    module_prefixes = {
        name.removesuffix(ending)
        for name in map(_unwrapped, weights)
        if name.endswith(f".{ending}")
    }
    attempts: list[tuple[set[str], Callable[[str], str]]] = [
        (model_prefixes, str),
        (model_prefixes, _unwrapped),
        (module_prefixes, _unwrapped),
    ]
    for prefixes, normalize in attempts:
        lookup = {normalize(name): first_names[t._identity] for name, t in weights.items()}
        readings = set()
        for prefix in prefixes:
            reading = tuple(lookup.get(normalize(prefix + name)) for name in names)
            is_complete = None not in reading and len(set(reading)) == len(reading)
            if is_complete and _slots_fit(slots, reading, weights):
                readings.add(reading)
        if len(readings) == 1:
            return readings.pop()
        if readings:
            return unknown

    # The file may hold some of the weights, or none. The names are still what was recorded.
    if len(models) <= 1 and _slots_fit(slots, names, weights):
        return names
    return unknown


def by_shape(groups: Sequence[Sequence[_Slots]], models: Models, strays: Sequence[Shape]) -> Names:
    """Find the weights that shapes and order leave no doubt about, given each position's slots."""
    shapes = [[_owner_shape(slots) for slots in group] for group in groups]
    possibilities = possible_owners(shapes, candidates(models, strays))
    return [names.pop() if len(names) == 1 else None for names in possibilities]


def candidates(models: Models, strays: Sequence[Shape]) -> list[list[Candidate]]:
    """Return the tensors that an optimizer may train: a list of strays, and one for each model."""
    lists: list[list[Candidate]] = [[(None, shape) for shape in strays]]
    seen: set[object] = set()
    for weights in models.values():
        lists.append([])
        for name, tensor in _trainable(weights).items():
            if tensor.dtype.inexact and tensor._identity not in seen:
                seen.add(tensor._identity)
                lists[-1].append((name, tensor.shape))
    return [tensors for tensors in lists if tensors]


def _trainable(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a model's parameters if they are marked, and otherwise all but its known buffers."""
    marked = {name: tensor for name, tensor in weights.items() if PARAMETER in tensor._tags}
    # keep_vars=True marks every parameter. A few that were added by hand say nothing.
    if marked and not any(_PARAMETER.search(name) for name in weights if name not in marked):
        return marked
    return {name: tensor for name, tensor in weights.items() if not _BUFFER.search(name)}


def _all_weights(models: Models) -> dict[str, Tensor]:
    return {name: tensor for weights in models.values() for name, tensor in weights.items()}


def _first_names(weights: Mapping[str, Tensor]) -> dict[object, str]:
    """Return a weight's identity → the first of the names that are tied to it."""
    first_names: dict[object, str] = {}
    for name, tensor in weights.items():
        first_names.setdefault(tensor._identity, name)
    return first_names


def _unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name)


def _slots_fit(slots: Sequence[_Slots], names: Names, weights: Mapping[str, Tensor]) -> bool:
    """Tell whether each position's slots fit its weight, wherever the file has that weight."""
    for position_slots, name in zip(slots, names, strict=True):
        if name is None or name not in weights:
            continue
        shape = weights[name].shape
        for slot, value in position_slots.items():
            if type(value) is not Tensor or fits(value.shape, shape):
                continue
            if slot in _FULL_SHAPED or not is_preconditioner(value.shape, shape):
                return False
    return True


def _owner_shape(slots: _Slots) -> Shape | None:
    """Return the shape of the weight that these slots belong to, if they tell."""
    shapes = {slot: value.shape for slot, value in slots.items() if type(value) is Tensor}
    for slot, shape in shapes.items():
        if slot in _FULL_SHAPED:
            return shape
    if "row_var" in shapes and "col_var" in shapes:  # torch's Adafactor
        return shapes["row_var"][:-1] + shapes["col_var"][-1:]
    if "exp_avg_sq_row" in shapes and "exp_avg_sq_col" in shapes:  # fairseq's and transformers'
        return shapes["exp_avg_sq_row"] + shapes["exp_avg_sq_col"][-1:]
    distinct = set(shapes.values()) - {()}
    return distinct.pop() if len(distinct) == 1 else None
