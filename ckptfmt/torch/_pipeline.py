"""The random generators inside a data loader: in its samplers, datasets and transforms."""

from collections import deque
from collections.abc import Iterator, Mapping
from functools import partial
from types import MethodType, ModuleType
from typing import Any

from torch.utils.data import DataLoader, Dataset, Sampler

from ckptfmt._live.generators import Accessors
from ckptfmt._model.errors import RefusedError
from ckptfmt.torch import _rng

_GENERATORS = "generators"
# A longer list is judged by its first item, since it may be the data itself.
_MOST_SEARCHED_ITEMS = 64


def generator_states(loader: Any) -> dict[str, Any]:
    """Return the states of a loader's generators, as an entry for its state dict."""
    return {_GENERATORS: [get() for get, _ in _generators(loader)]}


def set_generator_states(loader: Any, state: Mapping[str, Any]) -> None:
    """Set a loader's generators, if the state dict has an entry for them."""
    if _GENERATORS not in state:
        return
    generators, saved = _generators(loader), state[_GENERATORS]
    if len(saved) != len(generators):
        raise RefusedError(f"the loader had {len(saved)} generators, and now has {len(generators)}")
    for (_, put), generator_state in zip(generators, saved, strict=True):
        put(generator_state)


def _generators(loader: Any) -> list[Accessors]:
    """Search a loader's pipeline breadth first. Saved states are paired by this order."""
    generators, seen, pending = [], {id(loader)}, deque([loader])
    while pending:
        for part in _parts(pending.popleft()):
            if id(part) in seen:
                continue
            seen.add(id(part))
            if accessors := _rng.accessors(part):
                generators.append(accessors)
            else:
                pending.append(part)
    return generators


def _parts(stage: Any) -> Iterator[Any]:
    """Yield the generators and the further stages that a stage of the pipeline refers to."""
    if isinstance(stage, DataLoader):  # Its iterator comes and goes, and so is not looked into.
        yield from filter(_is_part, _attributes(stage))
        return
    for value in _referents(stage):
        if _is_part(value):
            yield value
        elif isinstance(value, list | tuple | dict):
            items = value.values() if isinstance(value, dict) else value
            if len(items) <= _MOST_SEARCHED_ITEMS or _is_part(next(iter(items))):
                yield from filter(_is_part, items)
        else:  # Going deeper into any object would lead through the whole program.
            yield from filter(_rng.accessors, _attributes(value))


def _referents(stage: Any) -> list[Any]:
    if isinstance(stage, partial):
        return [stage.func, *stage.args, *stage.keywords.values()]
    if isinstance(stage, MethodType):
        return [stage.__self__]
    return _attributes(stage)


def _attributes(value: Any) -> list[Any]:
    if isinstance(value, type | ModuleType):
        return []
    return list(getattr(value, "__dict__", {}).values())


def _is_part(value: Any) -> bool:
    """Tell whether a value is a generator, or a stage that may hold one."""
    is_stage = isinstance(value, Dataset | Sampler | DataLoader) or callable(value)
    return is_stage or _rng.accessors(value) is not None
