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
_SHORT = 64


def generator_states(loader: Any) -> dict[str, Any]:
    return {_GENERATORS: [get() for get, _ in _generators(loader)]}


def set_generator_states(loader: Any, state: Mapping[str, Any]) -> None:
    generators = _generators(loader)
    saved = state.get(_GENERATORS, [get() for get, _ in generators])
    if len(saved) != len(generators):
        raise RefusedError(f"the loader had {len(saved)} generators, and now has {len(generators)}")
    for (_, put), own in zip(generators, saved, strict=True):
        put(own)


def _generators(loader: Any) -> list[Accessors]:
    found, seen, pending = [], {id(loader)}, deque([loader])
    while pending:
        for part in _parts(pending.popleft()):
            if id(part) not in seen:
                seen.add(id(part))
                if accessors := _rng.accessors(part):
                    found.append(accessors)
                else:
                    pending.append(part)
    return found


def _parts(stage: Any) -> Iterator[Any]:
    """The generators and the further stages that a stage of the pipeline refers to."""
    if isinstance(stage, partial):
        values = [stage.func, *stage.args, *stage.keywords.values()]
    else:
        values = [stage.__self__] if isinstance(stage, MethodType) else _attributes(stage)
    if isinstance(stage, DataLoader):  # Its iterator comes and goes.
        yield from filter(_is_part, values)
        return
    for value in values:
        if _is_part(value):
            yield value
        elif isinstance(value, list | tuple | dict):
            items = value.values() if isinstance(value, dict) else value
            if len(items) <= _SHORT or _is_part(next(iter(items))):
                yield from filter(_is_part, items)
        else:  # Going deeper into any object would lead through the whole program.
            yield from filter(_rng.accessors, _attributes(value))


def _attributes(value: Any) -> list[Any]:
    is_code = isinstance(value, type | ModuleType)
    return [] if is_code else list(getattr(value, "__dict__", {}).values())


def _is_part(value: Any) -> bool:
    is_stage = isinstance(value, Dataset | Sampler | DataLoader) or callable(value)
    return is_stage or _rng.accessors(value) is not None
