"""Having an optimizer make its variables: in a way that can be undone, or in a twin."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import keras

from ckptfmt._live.undo import Undo, refusing
from ckptfmt.keras._optimizers import parameters_of, unwrapped
from ckptfmt.keras._variables import Writes, lazy


def build(optimizer: Any, parameters: Sequence[Any], undo: Undo) -> None:
    for layer in _layers(optimizer):
        attributes = dict(vars(layer))
        contents = [(v, v.copy()) for v in attributes.values() if type(v) in (list, dict)]
        undo.append(partial(_unbuild, layer, len(layer._variables), attributes, contents))
    with keras.name_scope(optimizer.name):
        optimizer.build(list(parameters))
    optimizer.built = True


def _layers(optimizer: Any) -> Iterator[Any]:
    """It and the optimizers that it wraps."""
    yield optimizer
    for value in vars(optimizer).values():
        for member in value if isinstance(value, list) else [value]:
            if isinstance(member, keras.Optimizer):
                yield from _layers(member)


def _unbuild(optimizer: Any, count: int, attributes: Any, contents: list[tuple[Any, Any]]) -> None:
    for variable in optimizer._variables[count:]:
        optimizer._untrack_variable(variable)
    for container, old in contents:
        container.clear()
        (container.extend if isinstance(container, list) else container.update)(old)
    vars(optimizer).clear()
    vars(optimizer).update(attributes)


def unbuilt_twin(name: str, optimizer: Any) -> Any:
    """Only an optimizer's own `build` knows what its variables start as."""
    what = f"optimizer {name!r} can't be made anew from its config; compile with a new one"
    rate = unwrapped(optimizer)._learning_rate
    classes = [*map(type, _layers(optimizer)), type(rate)]
    with refusing(what), keras.saving.custom_object_scope({c.__name__: c for c in classes}):
        return type(optimizer).from_config(optimizer.get_config())


def initial_values(optimizer: Any, twin: Any) -> Writes:
    """Some start as copies of the weights, so those must have been set."""
    twin.build(parameters_of(optimizer))
    return list(zip(map(lazy, twin.variables), optimizer.variables, strict=True))
