"""Changing a live run, whole or not at all."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from ckptfmt._live.undo import refusing, undone_on_error
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import quote_names, warn
from ckptfmt._model.graph import Live
from ckptfmt._model.roles import Role
from ckptfmt.torch import _gradients, _objects, _rng, _tensors
from ckptfmt.torch._filling import Filler
from ckptfmt.torch._run import MODEL, Run
from ckptfmt.torch._tensors import Writes


def open_model(model: torch.nn.Module) -> Live:
    run = Run(model, None, {})
    current = run.checkpoint()

    def put_back(result: Checkpoint) -> None:
        if others := run.modules[MODEL][0].others:
            warn(
                f"{quote_names(list(others))}: not dense tensors, so a reset leaves them as they are; "
                "ckptfmt.torch.restore sets them too"
            )
        apply(run, current, result, {}, {}, None)

    return Live(current, put_back)


def apply(
    run: Run,
    current: Checkpoint,
    result: Checkpoint,
    states: Mapping[str, Any],
    gradients: Mapping[str, Any],
    global_rng: Mapping[str, Any] | None,
    agree: Callable[[], object] = lambda: None,
) -> None:
    """Turn `current`, a view of the run, into `result`.

    `states` is by keyword, and `gradients`, which no optimizer sets, by weight name.

    All that can fail comes first, and is undone if any of it does, or if `agree` raises for
    another rank. Only then are the live
    tensors overwritten, and the global generators are set last, after all that draws from them.
    """
    writes: Writes = []
    with undone_on_error() as undo:
        undo.append(partial(_rng.set_global_state, _rng.global_state()))
        loads = _plan_modules(run, current, result, states, writes)
        filler = Filler(((live, result.weights[name]) for name, live in run.weights.items()), undo)
        for key, value in run.objects.items():
            if key in states:
                with _refusing(key):
                    filler.fill(value, states[key])
        for name, optimizer in run.optimizers.items():
            if result.optimizers[name] is not current.optimizers[name]:
                with _refusing(f"optimizer {name!r}"):
                    optimizer.load(result.optimizers[name], writes, undo)
        for name, gradient in gradients.items():
            with _refusing(f"the gradient of {name!r}"):
                _gradients.load(run.weights[name], gradient, writes, undo)
        _tensors.check_writes(writes)
        if global_rng is not None:
            with _refusing("the global generators"):
                _rng.set_global_state(global_rng)
        for key, entries in loads.items():
            module = run.modules[key][0]
            live = {name: (module.tensors | module.others)[name] for name in entries}
            with _refusing(key):
                _objects.set_state((live.copy, module.load), entries, undo)
        agree()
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


def _refusing(what: str) -> AbstractContextManager[None]:
    return refusing(f"the saved state doesn't suit {what}")
