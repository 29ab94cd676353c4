"""What a data loader's samplers, datasets and transforms shuffle by: generators and counters."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import MethodType, ModuleType
from typing import Any

from torch.utils.data import DataLoader, Dataset, Sampler

from ckptfmt._live.generators import Accessors
from ckptfmt._live.objects import has_state_dict
from ckptfmt._model.errors import RefusedError
from ckptfmt.torch import _rng

_GENERATORS, COUNTERS = "generators", "counters"
# What a stage that has `set_epoch` shuffles by. The last two are Accelerate's.
_COUNTER_NAMES = ("epoch", "iteration", "initial_seed")
# A longer list is judged by its first item, since it may be the data itself.
_MOST_SEARCHED_ITEMS = 64


def base_of(loader: Any) -> Any:
    """Return the DataLoader within one of Accelerate's, and any other loader as it is."""
    return getattr(loader, "base_dataloader", loader)


def has_position(loader: Any) -> bool:
    """Tell whether a loader has a state dict. Accelerate's has the methods even if it has none."""
    return has_state_dict(base_of(loader))


def generator_states(loader: Any) -> dict[str, Any]:
    """Return the states of a loader's generators and epoch counters, for its state dict."""
    return {_GENERATORS: [get() for get, _ in _generators(loader)], COUNTERS: counters(loader)}


def set_generator_states(loader: Any, state: Mapping[str, Any]) -> None:
    """Set a loader's generators and epoch counters, if the state dict has entries for them."""
    if _GENERATORS not in state:
        return
    generators, saved = _generators(loader), state[_GENERATORS]
    if COUNTERS not in state and len(saved) != len(generators):  # Release 0.1 saved these too.
        generators = _generators(loader, with_reseeded=True)
    if len(saved) != len(generators):
        raise RefusedError(f"the loader had {len(saved)} generators, and now has {len(generators)}")
    for (_, put), generator_state in zip(generators, saved, strict=True):
        put(generator_state)
    if COUNTERS in state:
        set_counters(loader, state[COUNTERS])


def random_state(loader: Any) -> dict[str, Any]:
    """Return the states of all the generators that a loader may draw from, the global ones too."""
    return {"global": _rng.global_state(), **generator_states(loader)}


def set_random_state(loader: Any, state: Mapping[str, Any]) -> None:
    _rng.set_global_state(state["global"])
    set_generator_states(loader, state)


def counters(loader: Any) -> list[dict[str, int]]:
    """Return the counters of each stage that shuffles by the number of the epoch."""
    return [_counters_of(stage) for stage in _counting_stages(loader)]


def set_counters(loader: Any, saved: list[dict[str, int]]) -> None:
    """Set the counters, unless the stages have changed, as with another number of processes."""
    counting = _counting_stages(loader)
    if [list(_counters_of(stage)) for stage in counting] != list(map(list, saved)):
        return
    for stage, values in zip(counting, saved, strict=True):
        for name, value in values.items():
            if name in vars(stage):
                setattr(stage, name, value)
            else:
                stage.set_epoch(value)


def _counting_stages(loader: Any) -> list[Any]:
    return [stage for stage in stages(loader) if hasattr(type(stage), "set_epoch")]


def _counters_of(stage: Any) -> dict[str, int]:
    values = {name: getattr(stage, "__dict__", {}).get(name) for name in _COUNTER_NAMES}
    if isinstance(getattr(type(stage), "epoch", None), property):
        values["epoch"] = stage.epoch
    return {name: value for name, value in values.items() if type(value) is int}


def _generators(loader: Any, *, with_reseeded: bool = False) -> list[Accessors]:
    """Return the generators' accessors. Saved states are paired by this order."""
    parts = stages(loader, with_reseeded=with_reseeded)
    return [accessors for part in parts if (accessors := _rng.accessors(part))]


def stages(
    loader: Any,
    *,
    is_final: Callable[[Any], bool] = lambda stage: False,
    with_reseeded: bool = False,
) -> Iterator[Any]:
    """Yield a loader, and breadth first the stages and generators of its pipeline.

    Args:
        is_final: tells the stages that are not to be looked into.
        with_reseeded: include the generator that Accelerate's sampler makes at its first pass,
            and seeds anew for each.
    """
    seen, pending = {id(loader)}, deque([loader])
    while pending:
        yield (stage := pending.popleft())
        if is_final(stage) or _rng.accessors(stage):
            continue
        reseeds = type(stage).__name__ == "SeedableRandomSampler"
        reseeded = getattr(stage, "generator", None) if reseeds and not with_reseeded else None
        for part in _parts(stage):
            if id(part) not in seen and part is not reseeded:
                seen.add(id(part))
                pending.append(part)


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
