"""Telling whose slot each of a live optimizer's variables is."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import keras

# The index of a parameter, and the slot's name.
Owner = tuple[int, str]


def owners(optimizer: Any, variables: Sequence[Any], parameters: Sequence[Any]) -> dict[int, Owner]:
    """By the id() of each variable that is a slot.

    Keras names a slot after its parameter's path, but paths needn't be unique, and a slot may be
    made without a name. Its place in a list that has an entry for each parameter then tells.
    """
    by_path = defaultdict(list)
    for index, parameter in enumerate(parameters):
        by_path[parameter.path.replace("/", "_")].append(index)
    listed = _listed(optimizer, len(parameters))
    found = {}
    for variable in variables:
        named = [
            (index, slot)
            for index, slot in _named(variable.name, by_path)
            if tuple(parameters[index].shape) == tuple(variable.shape)
        ]
        position = listed.get(id(variable))
        if len(named) > 1 and position:
            named = [owner for owner in named if owner[0] == position[0]][:1]
        if owner := named[0] if len(named) == 1 else position:
            found[id(variable)] = owner
    return found


def attribute_names(optimizer: Any) -> dict[int, str]:
    """For the variables that are attributes. Their own names may be numbered by the process."""
    return {
        id(value): key.lstrip("_")
        for key, value in vars(optimizer).items()
        if isinstance(value, keras.Variable)
    }


def _named(name: str, by_path: Mapping[str, list[int]]) -> list[Owner]:
    """Each way to read a name as a path and a slot, the longest path first."""
    cuts = [at for at in reversed(range(len(name))) if name[at] == "_"]
    return [(index, name[at + 1 :]) for at in cuts for index in by_path.get(name[:at], ())]


def _listed(optimizer: Any, count: int) -> dict[int, Owner]:
    return {
        id(member): (index, key.lstrip("_"))
        for key, value in vars(optimizer).items()
        if key != "_variables" and isinstance(value, list | tuple) and len(value) == count
        for index, member in enumerate(value)
    }
