"""The flattened state dicts of torch.distributed.checkpoint, in which each value has a path.

A folder's layout has, under `LAYOUT_KEY`, what `flattening` needs to give it the same keys again:

- "whole": the paths of the containers that were saved as one value.
- "optimizers": path → its "kind" and, if that is `FLATTENED`, each parameter's "param_names".
- "side_files": a file's name → its entries' keys in the root → their keys in it; None if bare.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from ckptfmt._frameworks.torch import algorithms, layout
from ckptfmt._frameworks.torch.containers import value_at
from ckptfmt._frameworks.torch.conventions import convention_of
from ckptfmt._frameworks.torch.survey import survey
from ckptfmt._frameworks.torch.vocabulary import tensor_in
from ckptfmt._model import limits
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.compare import same
from ckptfmt._model.counters import as_counter
from ckptfmt._model.errors import InvalidFileError, UnsupportedError, quote_names
from ckptfmt._model.flat import tree_name
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.roles import Role
from ckptfmt._model.tree import Path
from ckptfmt._storage.format import ReadResult

_FLATTENED_OPTIMIZER_KEY = re.compile(r"(state|param_groups)\..+\.")
_MEGATRON_OPTIMIZER = re.compile(r"(chained_\d+\.)?optimizer\.")
_MEGATRON_SLOT = re.compile(r"((?:chained_\d+\.)?optimizer)\.state\.([^.]+)\.(.+)")
# Entries whose counters count for the whole run, unlike a scheduler's or a loader's.
_PROGRESS_KEYS = ("app", "train_state", "trainer_state", "training_state", "trainer", "state")

LAYOUT_KEY = "flat_keys"
NESTED, FLATTENED, MEGATRON = "nested", "flattened", "megatron"

Items = Iterable[tuple[Path, Any]]


def checkpoint_of(items: Items) -> Checkpoint:
    """Return the checkpoint in a state dict that torch's planner has flattened."""
    return _root_to_checkpoint(_Unflattener().unflatten(items), {}, {}).checkpoint


def to_checkpoint(items: Items, side_files: Mapping[str, Any]) -> ReadResult:
    """Return the checkpoint in a folder of any trainer's, with notes on what was assumed.

    Args:
        items: the flattened values, each with its path.
        side_files: a file's name → the object in it, for what was saved without sharding.
    """
    unflattener = _Unflattener()
    saved_root = unflattener.unflatten(items)
    root, extra_state = _with_megatron_optimizers(saved_root)
    gathered = {(key,): {"kind": MEGATRON} for key in root if key not in saved_root}
    notes = []
    if unflattener.flattened:
        notes.append(
            "its optimizer was flattened, so parameters with equal settings were taken for a group"
        )
    if extra_state:
        names = quote_names(extra_state)
        notes.append(f"optimizer entries that name no weight were kept as state: {names}")

    side_keys: dict[str, dict[Any, Any]] = {name: {} for name in side_files}
    for file_name, saved in side_files.items():
        entries = saved if isinstance(saved, dict) else {file_name: saved}
        for key, value in entries.items():
            root_key = f"{file_name}/{key}" if key in root else key
            (extra_state if key in root else root)[root_key] = value
            side_keys[file_name][root_key] = key if entries is saved else None

    nested = {path: {"kind": NESTED} for path in survey(root, convention_of(root)).optimizers}
    forms = nested | unflattener.flattened | gathered
    flat_layout = {"whole": unflattener.whole, "optimizers": forms, "side_files": side_keys}
    result = _root_to_checkpoint(root, extra_state, {LAYOUT_KEY: flat_layout})
    return replace(result, notes=(*notes, *result.notes))


def _root_to_checkpoint(
    root: dict[Any, Any], extra_state: dict[str, Any], extra_layout: dict[str, Any]
) -> ReadResult:
    """Read a dict as any saved object, but look for its counters inside stateful objects too."""
    result = layout.to_checkpoint(root)
    paths = _counter_paths(root)
    holder_keys = root if len(root) == 1 else _PROGRESS_KEYS
    for key in holder_keys:
        inner = _counter_paths(root.get(key))
        paths = {counter: (key, *path) for counter, path in inner.items()} | paths
    counters: dict[str, Any] = {name: as_counter(value_at(root, p)) for name, p in paths.items()}
    state = {**result.checkpoint.state, **extra_state}

    origin = result.checkpoint.origin
    assert origin is not None
    deep_paths = {counter: path for counter, path in paths.items() if len(path) > 1}
    origin = replace(origin, layout={**origin.layout, "counters": deep_paths, **extra_layout})
    optimizers = {name: _with_master_role(o) for name, o in result.checkpoint.optimizers.items()}
    checkpoint = replace(
        result.checkpoint, optimizers=optimizers, state=state, origin=origin, **counters
    )
    return replace(result, checkpoint=checkpoint)


def _with_master_role(optimizer: Optimizer) -> Optimizer:
    """Recognise one of torch's optimizers with master copies among its slots, as we write them."""
    slot_names = {slot for slots in optimizer.slots.values() for slot in slots}
    master = Role.MASTER.value
    if master not in slot_names:
        return optimizer
    settings = [group.hyperparameters for group in optimizer.groups]
    algorithm = algorithms.identify(settings, slot_names - {master})
    if algorithm is None:
        return optimizer
    roles = {slot: role for slot, role in algorithms.ROLES[algorithm].items() if slot in slot_names}
    variant = algorithms.variant(algorithm, settings)
    return replace(optimizer, algorithm=algorithm, variant=variant, roles={**roles, master: master})


def _counter_paths(saved: Any) -> dict[str, Path]:
    return survey(saved, convention_of(saved)).counters


def is_entered(value: Any) -> bool:
    """Tell whether torch's planner takes a value apart: a dict, or a list with one or a tensor."""
    if type(value) is list:
        return any(tensor_in(item) is not None or is_entered(item) for item in value)
    return isinstance(value, dict)


class _Branch(dict[Any, Any]):
    """A container that the paths imply, as against a dict that was saved whole."""


class _Unflattener:
    """The way from paths back to the dict that was saved, with optimizers in their usual form.

    Attributes:
        whole: the paths of the containers that were not taken apart.
        flattened: path → the layout of each flattened optimizer, whose groups had to be guessed.
    """

    def __init__(self) -> None:
        self.whole: list[Path] = []
        self.flattened: dict[Path, dict[str, Any]] = {}

    def unflatten(self, items: Items) -> dict[Any, Any]:
        root = _Branch()
        for path, value in items:
            if len(path) > limits.NESTING:
                raise UnsupportedError(f"its keys are nested more than {limits.NESTING} deep")
            holder = root
            for key in path[:-1]:
                if type(holder) is _Branch:
                    holder = holder.setdefault(key, _Branch())
            if type(holder) is not _Branch or path[-1] in holder:
                raise InvalidFileError(f"it has two entries for {tree_name(path)!r}")
            holder[path[-1]] = value
            if is_entered(value):
                self.whole.append(path)
        return dict(self._to_containers(root, ())) if root else {}

    def _to_containers(self, value: Any, path: Path) -> Any:
        """Return a tree with a list or a dict in place of each branch."""
        if type(value) is not _Branch:
            return value
        items = {key: self._to_containers(child, (*path, key)) for key, child in value.items()}
        # Only lists give int keys. An empty dict in one leaves a gap.
        if all(type(key) is int and 0 <= key < 8 * len(items) for key in items):
            return [items.get(index) for index in range(max(items) + 1)]
        optimizer = _unflattened_optimizer(items)
        if optimizer is not None:
            param_names = {
                key.removeprefix("param_groups.").removesuffix(".param_names"): names
                for key, names in items.items()
                if key.startswith("param_groups.") and key.endswith(".param_names")
            }
            self.flattened[path] = {"kind": FLATTENED, "param_names": param_names}
            return optimizer
        return _with_integer_ids(items)


def _with_integer_ids(saved: dict[Any, Any]) -> dict[Any, Any]:
    """Return an optimizer's state dict as it was before flattening, or another dict as it is.

    Flattening turns the int keys of its state into text, and drops the state if it is empty.
    """
    groups, state = saved.get("param_groups"), saved.get("state", {})
    if type(groups) is not list or type(state) is not dict:
        return saved
    ids = {}
    for group in groups:
        if type(group) is dict and type(group.get("params")) is list:
            for id in group["params"]:
                if type(id) is int and id.bit_length() <= 64:
                    ids[str(id)] = id
    return {**saved, "state": {ids.get(key, key): slots for key, slots in state.items()}}


def _unflattened_optimizer(saved: dict[Any, Any]) -> dict[str, Any] | None:
    """Return the state dict of a flattened optimizer, or None for any other dict.

    Its keys are "state.<parameter>.<slot>" and "param_groups.<parameter>.<setting>".
    """
    if not all(type(key) is str and _FLATTENED_OPTIMIZER_KEY.match(key) for key in saved):
        return None
    settings: dict[str, dict[str, Any]] = {}
    for key, value in saved.items():
        if key.startswith("param_groups."):
            parameter, _, setting = key.removeprefix("param_groups.").rpartition(".")
            settings.setdefault(parameter, {})[setting] = value

    state: dict[str, dict[str, Any]] = {}
    for key, value in saved.items():
        if key.startswith("state."):
            # A slot's name may have dots too, but no parameter lies inside another.
            parameter = key.removeprefix("state.")
            while parameter and parameter not in settings:
                parameter = parameter.rpartition(".")[0]
            if not parameter:
                return None
            state.setdefault(parameter, {})[key[len(f"state.{parameter}.") :]] = value
    return {"state": state, "param_groups": _regrouped(settings)}


def _regrouped(settings: dict[str, dict[str, Any]]) -> list[dict[str, Any]]:
    """Return a group for each run of parameters whose settings are the same."""
    runs: list[tuple[dict[str, Any], list[str]]] = []
    for parameter, values in settings.items():
        values = {key: value for key, value in values.items() if key != "param_names"}
        if not runs or not same(runs[-1][0], values):
            runs.append((values, []))
        runs[-1][1].append(parameter)
    return [{**values, "params": parameters} for values, parameters in runs]


def _with_megatron_optimizers(root: dict[Any, Any]) -> tuple[dict[Any, Any], dict[str, Any]]:
    """Gather Megatron's slots, called "optimizer.state.<slot>.<weight>", into state dicts.

    Returns:
        The root with those state dicts, and the optimizers' other entries. These are taken out
        of the root, since their flat buffers would pass for weights.
    """
    gathered, other_entries = {}, {}
    states: dict[str, dict[str, dict[str, Any]]] = {}
    for key, value in root.items():
        if type(key) is not str or not _MEGATRON_OPTIMIZER.match(key):
            gathered[key] = value
            continue
        if match := _MEGATRON_SLOT.fullmatch(key):
            optimizer, slot, weight = match.groups()
            if weight in root and optimizer not in root:
                states.setdefault(optimizer, {}).setdefault(weight, {})[slot] = value
                continue
        other_entries[key] = value
    for optimizer, state in states.items():
        gathered[optimizer] = {"state": state, "param_groups": [{"params": list(state)}]}
    return gathered, other_entries
