"""From flat keys back to the dict that was saved, with its optimizers in torch's usual form."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from ckptfmt._frameworks.torch.conventions import convention_of
from ckptfmt._frameworks.torch.layout import split
from ckptfmt._frameworks.torch.survey import survey, value_at
from ckptfmt._model import limits
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.compare import same
from ckptfmt._model.counters import as_counter
from ckptfmt._model.errors import InvalidFileError, UnsupportedError
from ckptfmt._model.flat import tree_name
from ckptfmt._model.tree import Path

Note = Callable[[str], None]

_MEGATRON_OPTIMIZER = re.compile(r"(chained_\d+\.)?optimizer\.")
_MEGATRON_SLOT = re.compile(r"((?:chained_\d+\.)?optimizer)\.state\.([^.]+)\.(.+)")


class _Branch(dict[Any, Any]):
    """A container that the paths imply, as against a dict that was saved whole."""


def nested(values: Iterable[tuple[Path, Any]], note: Note) -> dict[Any, Any]:
    root = _Branch()
    for path, value in values:
        if len(path) > limits.NESTING:
            raise UnsupportedError(f"its keys are nested more than {limits.NESTING} deep")
        holder = root
        for key in path[:-1]:
            holder = holder.setdefault(key, _Branch()) if type(holder) is _Branch else holder
        if type(holder) is not _Branch or path[-1] in holder:
            raise InvalidFileError(f"it has two entries for {tree_name(path)!r}")
        holder[path[-1]] = value
    return dict(_finished(root, note)) if root else {}


def _finished(value: Any, note: Note) -> Any:
    if type(value) is not _Branch:
        return value
    items = {key: _finished(child, note) for key, child in value.items()}
    # Only lists give int keys. An empty dict in one leaves a gap.
    if all(type(key) is int and 0 <= key < 8 * len(items) for key in items):
        return [items.get(index) for index in range(max(items) + 1)]
    return _with_ids(_unflattened(items, note))


def _with_ids(saved: dict[Any, Any]) -> dict[Any, Any]:
    """Flattening turns an optimizer's int keys into text, and drops its state if that is empty."""
    groups, state = saved.get("param_groups"), saved.get("state", {})
    if type(groups) is not list or type(state) is not dict:
        return saved
    listed = [group.get("params") if type(group) is dict else None for group in groups]
    ids = {
        str(id): id
        for own in listed
        for id in (own if type(own) is list else ())
        if type(id) is int and id.bit_length() <= 64
    }
    return {**saved, "state": {ids.get(key, key): slots for key, slots in state.items()}}


def _unflattened(saved: dict[Any, Any], note: Note) -> dict[Any, Any]:
    """A flattened optimizer has "state.<name>.<slot>" and "param_groups.<name>.<setting>"."""
    if not all(type(key) is str and re.match(r"(state|param_groups)\..+\.", key) for key in saved):
        return saved
    settings: dict[str, dict[str, Any]] = {}
    for key, value in saved.items():
        if key.startswith("param_groups."):
            name, _, setting = key.removeprefix("param_groups.").rpartition(".")
            settings.setdefault(name, {})[setting] = value
    state: dict[str, dict[str, Any]] = {}
    for key, value in saved.items():
        if key.startswith("state."):
            # A slot's name may have dots too, but no parameter lies inside another.
            name = rest = key.removeprefix("state.")
            while name and name not in settings:
                name = name.rpartition(".")[0]
            if not name:
                return saved
            state.setdefault(name, {})[rest[len(name) + 1 :]] = value
    groups: list[tuple[dict[str, Any], list[str]]] = []
    for name, own in settings.items():
        own.pop("param_names", None)
        if not groups or not same(groups[-1][0], own):
            groups.append((own, []))
        groups[-1][1].append(name)
    note("its optimizer was flattened, so parameters with equal settings were taken for a group")
    return {"state": state, "param_groups": [{**own, "params": names} for own, names in groups]}


def megatron_optimizers(root: dict[Any, Any]) -> tuple[dict[Any, Any], dict[str, Any]]:
    """Megatron keeps no paths, and calls a slot "optimizer.state.<slot>.<weight>".

    Returns the root with those as state dicts, and without the optimizers' other entries,
    which come second: their flat buffers would pass for weights.
    """
    rest, others = {}, {}
    states: dict[str, dict[str, dict[str, Any]]] = {}
    for key, value in root.items():
        if type(key) is not str or not _MEGATRON_OPTIMIZER.match(key):
            rest[key] = value
        elif (found := _MEGATRON_SLOT.fullmatch(key)) and found[3] in root and found[1] not in root:
            states.setdefault(found[1], {}).setdefault(found[3], {})[found[2]] = value
        else:
            others[key] = value
    for name, state in states.items():
        rest[name] = {"state": state, "param_groups": [{"params": list(state)}]}
    return rest, others


# Entries that count for the whole run, unlike a scheduler's or a loader's.
_PROGRESS = ("app", "train_state", "trainer_state", "training_state", "trainer", "state")


def checkpoint_of(items: Iterable[tuple[Path, Any]]) -> Checkpoint:
    """From the values of a flattened state dict, each with its path."""
    root = nested(items, lambda note: None)
    return replace(split(root, lambda note: None), **nested_counters(root))


def nested_counters(root: dict[Any, Any]) -> dict[str, Any]:
    """The step and the epoch, from the top or else from inside a stateful object."""
    found: dict[str, Any] = {}
    for key in root if len(root) == 1 else _PROGRESS:
        found = _counters(root.get(key)) | found
    return found | _counters(root)


def _counters(saved: Any) -> dict[str, Any]:
    paths = survey(saved, convention_of(saved)).counters
    return {name: as_counter(value_at(saved, path)) for name, path in paths.items()}
