"""Changing a live run, whole or not at all."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import CheckpointError, RefusedError
from ckptfmt._model.roles import Role
from ckptfmt._ops.reading import read_through
from ckptfmt._ops.reset.live import Live
from ckptfmt.torch import _objects, _rng, _tensors
from ckptfmt.torch._optimizers import Writes
from ckptfmt.torch._run import Run


def open_model(model: torch.nn.Module) -> Live:
    run = Run(model, None, {})
    current = run.checkpoint()
    return current, lambda result: apply(run, current, result, {}, None)


def apply(
    run: Run,
    current: Checkpoint,
    result: Checkpoint,
    states: Mapping[str, Any],
    global_rng: Mapping[str, Any] | None,
) -> None:
    """Turn `current`, a view of the run, into `result`. `states` is by keyword.

    All that can fail comes first, and is undone if any of it does. Only then are the live
    tensors overwritten, and the global generators are set last, after all that draws from them.
    """
    writes: Writes = []
    undo: list[Callable[[], object]] = [partial(_rng.set_global_state, _rng.global_state())]
    try:
        loads = _plan_modules(run, current, result, states, writes)
        for key, value in run.objects.items():
            if key in states and (accessors := _objects.accessors(value)):
                _set(key, *accessors, states[key], undo)
        for name, optimizer in run.optimizers.items():
            if result.optimizers[name] is not current.optimizers[name]:
                with _refusing(f"optimizer {name!r}"):
                    optimizer.load(result.optimizers[name], writes, undo)
        read_through(tensor for tensor, _ in writes)
        if global_rng is not None:
            with _refusing("the global generators"):
                _rng.set_global_state(global_rng)
        for key, entries in loads.items():
            module = run.modules[key][0]
            live = {name: (module.tensors | module.others)[name] for name in entries}
            _set(key, live.copy, module.load, entries, undo)
    except BaseException:
        for step in reversed(undo):
            with suppress(Exception):  # The first error is the one to report.
                step()
        raise
    _tensors.write(writes)
    if global_rng is not None:
        _rng.set_global_state(global_rng)


def _plan_modules(
    run: Run, current: Checkpoint, result: Checkpoint, states: Mapping[str, Any], writes: Writes
) -> dict[str, dict[str, Any]]:
    """Add the modules' own tensors to `writes`. Returns what the modules must load themselves."""
    changed = {n: t for n, t in result.weights.items() if t is not current.weights[n]}
    loads: dict[str, dict[str, Any]] = {}
    pending = {}
    for key, (module, prefix) in run.modules.items():
        if key in run.averages:
            slots = result.optimizers[key].slots
            values = {name: own[Role.AVERAGE] for name, own in slots.items() if Role.AVERAGE in own}
        else:
            values = {
                prefix + n: changed.pop(prefix + n) for n in module.tensors if prefix + n in changed
            }
        entries = dict(states.get(key, {}))
        for name, live in module.tensors.items():
            if (value := values.get(prefix + name)) is None:
                continue
            if module.kind(live):
                pending[_tensors.place_in_memory(live)] = value, live
            else:
                entries[name] = _tensors.read(value)
        loads |= {key: entries} if entries else {}
    writes += [*pending.values(), *((value, run.weights[name]) for name, value in changed.items())]
    return loads


def _set(
    key: str,
    get: Callable[[], Any],
    put: Callable[[Any], object],
    state: Any,
    undo: list[Callable[[], object]],
) -> None:
    with _refusing(key):
        undo.append(partial(put, _detached_copy(get())))
        put(state)


def _detached_copy(state: Any) -> Any:
    """A state dict may hold the very tensors and lists that loading overwrites."""
    try:
        return copy.deepcopy(state)
    except (TypeError, RuntimeError):
        return state


@contextmanager
def _refusing(what: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        raise RefusedError(
            f"the saved state doesn't suit {what}: {type(error).__name__}: {error}. "
            "Nothing was changed."
        ) from error
