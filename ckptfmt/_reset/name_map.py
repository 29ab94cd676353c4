"""The user's map from tensors of the source to places in the target."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import NamedTuple

from ckptfmt._model.errors import RefusedError, UsageError
from ckptfmt._model.flat import Entry, slot_name
from ckptfmt._model.variant import Variant
from ckptfmt._optimizers.counterparts import unexplained_slots
from ckptfmt._optimizers.tensor_index import TensorIndex
from ckptfmt._reset.decision import text_of
from ckptfmt._reset.policy import NameMap


class Mapped(NamedTuple):
    """A tensor of the source, and the place in the target that the user gave it."""

    source: Entry
    target: Entry


def resolve_map(names: NameMap, target: TensorIndex, source: TensorIndex) -> list[Mapped]:
    """Look up both ends of each of a map's entries, and refuse one that can't be followed."""
    by_place: dict[str, Mapped] = {}
    for item in names.items() if isinstance(names, Mapping) else names:
        old, new = _split(item, source) if isinstance(item, str) else item
        value = source.by_any_name.get(old)
        if value is None:
            raise _no_such_tensor("source", old, source)
        place = _place_for(new, value, target)
        if place is None:
            raise _no_such_tensor("target", new, target)
        if value.part == place.part == "slot":
            conflict = unexplained_slots(
                target.checkpoint.optimizers[place.optimizer],
                source.checkpoint.optimizers[value.optimizer],
            )
            if conflict is not None:
                raise RefusedError(f"{old!r} can't be mapped to {new!r}. {text_of(conflict)}.")
        first = by_place.setdefault(place.name, Mapped(value, place)).source
        if first.name != value.name:
            raise RefusedError(
                f"both {source.shown_name(first)!r} and {old!r} are mapped to {new!r}"
            )
    return list(by_place.values())


def _split(text: str, source: TensorIndex) -> tuple[str, str]:
    """Split "OLD=NEW". A name may itself contain "=", so the source's names decide where."""
    readings = [(text[:at], text[at + 1 :]) for at, char in enumerate(text) if char == "="]
    if not readings:
        raise UsageError(f"a map is OLD=NEW, not {text!r}")
    return next((reading for reading in readings if reading[0] in source.by_any_name), readings[0])


def _place_for(name: str, value: Entry, target: TensorIndex) -> Entry | None:
    """Return the weight or slot of this name, even a slot that its optimizer has yet to make."""
    if entry := target.by_any_name.get(name):
        return None if entry.part == "optimizer" else entry
    slot = name.rpartition("/")[2]
    for optimizer_name, optimizer in target.checkpoint.optimizers.items():
        if Variant.of(optimizer).fixed_slots:
            continue
        for parameter in optimizer.parameters:
            if slot_name(optimizer_name, parameter, slot) == name:
                like = target.checkpoint.weights.get(parameter, value.tensor)
                return Entry(name, like, "slot", optimizer_name, parameter, slot)
    return None


def _no_such_tensor(side: str, name: str, index: TensorIndex) -> RefusedError:
    close = get_close_matches(name, list(index.by_any_name)[:10_000], 1)
    hint = f"did you mean {close[0]!r}?" if close else "`ckptfmt inspect` lists the names"
    return RefusedError(f"the map names {name!r}, which the {side} doesn't have; {hint}")
