"""Giving a module's loading hooks their say.

They are first tried, and all that they did is taken back, to learn which names they accept. If the
restore goes ahead they run for good, on what they would get from `load_state_dict`.
"""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from ckptfmt._live.filler import detached_copy
from ckptfmt._model.errors import quote_names
from ckptfmt._model.tensor import Tensor
from ckptfmt._reset.undo import Undo, take_back
from ckptfmt.torch import _rng, _subclasses, _tensors
from ckptfmt.torch._deferred import DeferredCopies
from ckptfmt.torch._modules import LiveModule
from ckptfmt.torch._tensors import Writes

# In the layout of a save's origin: each submodule's path → its version, unless that is the first.
VERSIONS = "versions"
FIRST_VERSION = {"version": 1}
# The hooks of these only rename, or see to what a restore sees to anyway.
_STOCK = (
    "torch.nn.modules.",
    "torch.nn.utils.parametrizations",
    "torch.distributed.",
    "torch._dynamo.",
    "bitsandbytes.",
)

Versions = Mapping[str, Any]


@dataclass(frozen=True)
class Verdict:
    """What a module's hooks make of a source's weights, by the names that the module has.

    Attributes:
        renamed: a name of the module's → the source's weight that it takes as it is.
        made: the names whose values the hooks work out.
        consumed: the source's weights that they take for that, or drop.
        excused: the names that they let go without a value.
        strays: names that they have made up, and that the module lacks.
    """

    renamed: Mapping[str, str] = field(default_factory=dict)
    made: frozenset[str] = frozenset()
    consumed: Mapping[str, Tensor] = field(default_factory=dict)
    excused: frozenset[str] = frozenset()
    strays: frozenset[str] = frozenset()


def _hooks(module: nn.Module) -> Iterator[Any]:
    for submodule in module.modules():
        for method in ("_load_from_state_dict", "load_state_dict"):
            if getattr(type(submodule), method) is not getattr(nn.Module, method):
                yield getattr(type(submodule), method)
        yield from submodule._load_state_dict_pre_hooks.values()
        yield from submodule._load_state_dict_post_hooks.values()


def has_hooks_of_its_own(module: nn.Module) -> bool:
    """Tell whether loading a state dict runs code that may do more than copy."""
    homes = (getattr(getattr(hook, "hook", hook), "__module__", "") for hook in _hooks(module))
    return any(not str(home).startswith(_STOCK) for home in homes)


def try_hooks(module: LiveModule, offered: Mapping[str, Tensor], versions: Versions) -> Verdict:
    """Learn what a module accepts of weights that don't fit it as they are. Nothing changes."""
    places = module.places()
    offered = {
        name: v for name, v in offered.items() if name in places or name not in module.tensors
    }
    unfit = {
        name
        for name, value in offered.items()
        if name not in places or value.shape != tuple(places[name].shape)
    }
    wanting = (places.keys() - offered.keys()) | (unfit & places.keys())
    if not (unfit or wanting) or not any(_hooks(module.live)):
        return Verdict()

    undo: Undo = [partial(_rng.set_global_state, _rng.global_state())]
    outcome = _Outcome()
    try:
        copies = _prepared(module, undo)
        # The refusal of a state dict that doesn't fit is the pairing's to word.
        with suppress(Exception):
            entries = {name: copies.blank(name, value) for name, value in offered.items()}
            _load(module, entries, versions, copies, outcome)
        now = dict(_named_tensors(module.live))
        replaced = {name for name in wanting if now.get(module.key(name)) is not places[name]}
        resized = {
            name
            for name in unfit & places.keys()
            if getattr(now.get(module.key(name)), "shape", None) == offered[name].shape
        }
    finally:
        take_back(undo)
    if outcome.missing is None:
        return Verdict()

    renamed: dict[str, str] = {}
    made, excused = set(resized), set()
    unplaced, settled = unfit - places.keys(), wanting - outcome.missing - resized
    for name in filter(settled.__contains__, places):
        source = copies.sources.get(id(places[name]))
        if source in unplaced and source not in renamed.values():
            renamed[name] = str(source)
        elif source in places and places[str(source)] is places[name]:
            continue  # It is tied to one that the source has.
        elif id(places[name]) in copies.sources or name in replaced:
            made.add(name)
        elif name not in offered:
            excused.add(name)
    taken = (unplaced - outcome.unexpected - set(renamed.values())) | made
    consumed = {name: value for name, value in offered.items() if name in taken}
    strays = outcome.unexpected - offered.keys()
    return Verdict(renamed, frozenset(made), consumed, frozenset(excused), frozenset(strays))


def run_hooks(
    module: LiveModule,
    values: Mapping[str, Tensor],
    others: Mapping[str, Any],
    verdict: Verdict,
    versions: Versions,
    undo: Undo,
) -> Writes:
    """Load a module by its `load_state_dict`, and return the plain copies that are left to make.

    Args:
        values: the new values of its tensors. Any that it lacks stay.
        others: the new values of its other entries.
    """
    copies = _prepared(module, undo)
    places, outcome = module.places(), _Outcome()
    entries = {name: value for name, value in module.entries.items() if name not in verdict.made}
    for name, value in values.items():
        if name in verdict.made:
            continue
        if name in places or name in module.derived:
            del entries[name]
            source = verdict.renamed.get(name, name)
            entries[source] = copies.blank(name, value)
        else:
            copies.defer(value, module.tensors[name])
    for name in module.quantization:
        del entries[name]
    entries |= {name: copies.blank(name, value) for name, value in verdict.consumed.items()}
    entries |= _tensors.sharded_like(dict(module.others), dict(others))
    _load(module, entries, versions, copies, outcome)
    unloaded = {name: values[name] for name in values if name in outcome.unexpected}
    return [*copies.finish(), *_unloaded_writes(module, unloaded)]


def _unloaded_writes(module: LiveModule, values: Mapping[str, Tensor]) -> Writes:
    """Set the entries that a module saves and doesn't load, if they are in memory of its own."""
    if not values:
        return []
    writes, lost, again = [], [], LiveModule(module.live).tensors
    for name, value in values.items():
        live = module.tensors[name]
        if _tensors.place_in_memory(live) == _tensors.place_in_memory(again[name]):
            writes.append((value, live))
        elif not _tensors.same_values(again[name], _tensors.read(value)):
            lost.append(name)
    if lost:
        raise ValueError(f"it saves {quote_names(lost)}, and has no way to load other values")
    return writes


class _Outcome:
    """The names that `load_state_dict` found missing and unexpected, once it has got that far."""

    def __init__(self) -> None:
        self.missing: set[str] | None = None
        self.unexpected: set[str] = set()


def _load(
    module: LiveModule,
    entries: dict[str, Any],
    versions: Versions,
    copies: DeferredCopies,
    outcome: _Outcome,
) -> None:
    """Call `load_state_dict`. The entries are emptied, so that only the module can hold a blank."""
    state_dict: Any = OrderedDict((module.key(name), value) for name, value in entries.items())
    state_dict._metadata = module.metadata(versions)
    entries.clear()

    def note(_: nn.Module, keys: Any) -> None:
        outcome.missing = set(map(module.name, keys.missing_keys))
        outcome.unexpected = set(map(module.name, keys.unexpected_keys))
        keys.missing_keys.clear()  # The policies of the restore decide on them.
        keys.unexpected_keys.clear()

    live: Any = module.live
    with live.register_load_state_dict_post_hook(note), copies:
        live.load_state_dict(state_dict)
    state_dict.clear()


def _prepared(module: LiveModule, undo: Undo) -> DeferredCopies:
    """Note how to take back whatever a hook may do to a module, and return the context for it."""
    tensors = []
    for submodule in module.live.modules():
        for table in (
            vars(submodule),
            submodule._parameters,
            submodule._buffers,
            submodule._modules,
        ):
            undo.append(partial(_refill, table, dict(table)))
            tensors += [value for value in table.values() if isinstance(value, torch.Tensor)]
        if type(submodule).set_extra_state is not nn.Module.set_extra_state:
            undo.append(
                partial(submodule.set_extra_state, detached_copy(submodule.get_extra_state()))
            )
    parts = (part for tensor in tensors for part in _subclasses.parts_of(tensor).values())
    return DeferredCopies(parts, undo)


def _named_tensors(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    yield from module.named_parameters(remove_duplicate=False)
    yield from module.named_buffers(remove_duplicate=False)


def _refill(table: Any, contents: dict[str, Any]) -> None:
    table.clear()
    table.update(contents)
