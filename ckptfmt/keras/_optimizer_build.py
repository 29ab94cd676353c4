"""An optimizer's variables, made so that it can be undone, or made in a twin."""

from collections.abc import Iterator, Sequence
from typing import Any

import keras

from ckptfmt._reset.undo import Undo, refusing
from ckptfmt.keras._optimizers import parameters_of, unwrapped
from ckptfmt.keras._variables import Writes, lazy


def build(optimizer: Any, parameters: Sequence[Any], undo: Undo) -> None:
    """Have an optimizer make its variables for these parameters, as at its first step."""
    for layer in _layers(optimizer):
        undo.append(_Unbuilt(layer).put_back)
    with keras.name_scope(optimizer.name):
        optimizer.build(list(parameters))
    optimizer.built = True


def unbuilt_twin(name: str, optimizer: Any) -> Any:
    """Return a new optimizer of the same config. Only `build` knows what variables start as."""
    why = f"optimizer {name!r} can't be made anew from its config; compile with a new one"
    rate = unwrapped(optimizer)._learning_rate
    classes = {cls.__name__: cls for cls in map(type, [*_layers(optimizer), rate])}
    with refusing(why), keras.saving.custom_object_scope(classes):
        return type(optimizer).from_config(optimizer.get_config())


def initial_values(optimizer: Any, twin: Any) -> Writes:
    """Build the twin, and pair its values with the optimizer's variables.

    Some start as copies of the weights, so those must have been set.
    """
    twin.build(parameters_of(optimizer))
    return list(zip(map(lazy, twin.variables), optimizer.variables, strict=True))


def _layers(optimizer: Any) -> Iterator[Any]:
    """Yield an optimizer and those that it wraps."""
    yield optimizer
    for attribute in vars(optimizer).values():
        members = attribute if isinstance(attribute, list) else [attribute]
        for member in members:
            if isinstance(member, keras.Optimizer):
                yield from _layers(member)


class _Unbuilt:
    """An optimizer's attributes as they were before it was built."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._variable_count = len(optimizer._variables)
        self._attributes = dict(vars(optimizer))
        containers = [value for value in self._attributes.values() if type(value) in (list, dict)]
        self._contents = [(container, container.copy()) for container in containers]

    def put_back(self) -> None:
        optimizer = self._optimizer
        for variable in optimizer._variables[self._variable_count :]:
            optimizer._untrack_variable(variable)
        for container, contents in self._contents:
            container.clear()
            if isinstance(container, list):
                container.extend(contents)
            else:
                container.update(contents)
        vars(optimizer).clear()
        vars(optimizer).update(self._attributes)
