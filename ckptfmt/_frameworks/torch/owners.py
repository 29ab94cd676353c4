"""Finding the weight that each of an optimizer's positions stands for."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ckptfmt._frameworks.torch import algorithms
from ckptfmt._frameworks.torch.vocabulary import PARAMETER
from ckptfmt._model.binding import Candidate, possible_owners
from ckptfmt._model.checkpoint import fits
from ckptfmt._model.strides import Shape
from ckptfmt._model.tensor import Tensor

# A model's name prefix → its weights, under their full names.
Models = Mapping[str, Mapping[str, Tensor]]
# For each position, its weight if that is known.
Names = Sequence[str | None]

_BUFFER = re.compile(r"(^|\.)(running_mean|running_var|num_batches_tracked|weight_u|_u|_v)$")
_PARAMETER = re.compile(r"(^|\.)(weight|bias)$")
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod)\.")
_FACTORS = {"row_var", "col_var", "mu_product"}
_FULL_SHAPED = {slot for roles in algorithms.ROLES.values() for slot in roles} - _FACTORS


def by_identity(parameters: Sequence[Tensor], models: Models) -> Names:
    """Where the file has the very tensors that the optimizer trains."""
    first_names = _first_names(models)
    return [first_names.get(tensor._identity) for tensor in parameters]


def by_shape(
    groups: Sequence[Sequence[Mapping[str, Any]]], models: Models, strays: Sequence[Shape]
) -> Names:
    """`groups` has the slots of each position."""
    shapes = [[_owner_shape(slots) for slots in group] for group in groups]
    owners = possible_owners(shapes, candidates(models, strays))
    return [own.pop() if len(own) == 1 else None for own in owners]


def by_name(names: list[str], slots: list[dict[str, Any]], models: Models) -> Names:
    """The weights that recorded names stand for, whatever prefix either side has."""
    nameless = [None] * len(names)
    if len(set(names)) < len(names):
        return nameless
    weights = {name: tensor for own in models.values() for name, tensor in own.items()}
    first_names = _first_names(models)
    canonical = {name: first_names[tensor._identity] for name, tensor in weights.items()}
    # The optimizer was given the names of a whole model, or else those of one of its modules.
    ending = _unwrapped(names[0])
    modules = {n.removesuffix(ending) for n in map(_unwrapped, weights) if n.endswith(f".{ending}")}
    whole_models = {"", *models}
    attempts: list[tuple[set[str], Callable[[str], str]]]
    attempts = [(whole_models, str), (whole_models, _unwrapped), (modules, _unwrapped)]
    for prefixes, spell in attempts:
        known = {spell(name): first for name, first in canonical.items()}
        readings = {tuple(known.get(spell(prefix + n)) for n in names) for prefix in prefixes}
        whole = [
            reading
            for reading in readings
            if len(set(reading) - {None}) == len(names)
            and all(_all_fit(own, weights[n]) for own, n in zip(slots, reading, strict=True) if n)
        ]
        if whole:
            return whole[0] if len(whole) == 1 else nameless
    # The file may hold some of the weights, or none. The names are still what was recorded.
    fitting = all(
        _all_fit(own, weights[n]) for own, n in zip(slots, names, strict=True) if n in weights
    )
    return names if fitting and len(models) <= 1 else nameless


def _first_names(models: Models) -> dict[object, str]:
    """A weight's identity → the first of its names."""
    weights = [item for own in models.values() for item in own.items()]
    return {tensor._identity: name for name, tensor in reversed(weights)}


def _unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name)


def _all_fit(slots: Mapping[str, Any], weight: Tensor) -> bool:
    return all(fits(s.shape, weight.shape) for s in slots.values() if type(s) is Tensor)


def candidates(models: Models, strays: Sequence[Shape]) -> list[list[Candidate]]:
    seen: set[object] = set()
    found: list[list[Candidate]] = [[(None, shape) for shape in strays]]
    for weights in models.values():
        # keep_vars=True marks every parameter. A few that were added by hand say nothing.
        unmarked = [name for name, tensor in weights.items() if PARAMETER not in tensor._tags]
        marked = len(unmarked) < len(weights) and not any(map(_PARAMETER.search, unmarked))
        own: list[Candidate] = []
        for name, tensor in weights.items():
            trainable = PARAMETER in tensor._tags if marked else not _BUFFER.search(name)
            if trainable and tensor.dtype.inexact and tensor._identity not in seen:
                seen.add(tensor._identity)
                own.append((name, tensor.shape))
        found.append(own)
    return [own for own in found if own]


def _owner_shape(slots: Mapping[str, Any]) -> Shape | None:
    """The shape of the weight that these slots belong to, if they tell."""
    shapes = {name: value.shape for name, value in slots.items() if type(value) is Tensor}
    if full := [shapes[name] for name in shapes if name in _FULL_SHAPED]:
        return full[0]
    if "row_var" in shapes and "col_var" in shapes:
        return shapes["row_var"][:-1] + shapes["col_var"][-1:]
    if "exp_avg_sq_row" in shapes and "exp_avg_sq_col" in shapes:
        return shapes["exp_avg_sq_row"] + shapes["exp_avg_sq_col"][-1:]
    distinct = set(shapes.values()) - {()}
    return distinct.pop() if len(distinct) == 1 else None
