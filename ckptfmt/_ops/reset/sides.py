"""The two sides of a reset, and the user's map between them."""

from collections.abc import Iterator, Mapping
from difflib import get_close_matches

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import RefusedError, UsageError
from ckptfmt._model.flat import Entry, entries, slot_name
from ckptfmt._model.roles import Role, role_of
from ckptfmt._ops.reset.account import Item
from ckptfmt._ops.reset.policy import NameMap


class Side:
    """A checkpoint's weights and optimizer tensors, by flat name."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.entries = {e.name: e for e in entries(checkpoint) if e.part != "state"}
        self._slots = {
            (e.optimizer, e.parameter, e.slot): e for e in self.entries.values() if e.part == "slot"
        }

    def slot(self, optimizer: str, parameter: str, slot: str) -> Entry | None:
        return self._slots.get((optimizer, parameter, slot))

    def item(self, entry: Entry) -> Item:
        if entry.part == "weight":
            is_buffer = self.checkpoint.kinds.get(entry.name) == "buffer"
            return Item(entry.name, "buffer" if is_buffer else "weight")
        if entry.part == "optimizer":
            return Item(entry.name, "optimizer state")
        role = role_of(self.checkpoint.optimizers[entry.optimizer], entry.slot)
        return Item(entry.name, (role or "accumulator").replace("_", " "))

    def is_counter(self, entry: Entry) -> bool:
        if entry.part == "slot":
            return role_of(self.checkpoint.optimizers[entry.optimizer], entry.slot) == Role.STEP
        return entry.part == "weight" and entry.name.rpartition(".")[2] == "num_batches_tracked"

    def place_for(self, name: str, value: Entry) -> Entry | None:
        """The tensor of this name, or a slot that an optimizer has not made yet."""
        if name in self.entries:
            return self.entries[name] if self.entries[name].part != "optimizer" else None
        slot = name.rpartition("/")[2]
        for own, optimizer in self.checkpoint.optimizers.items():
            for parameter in optimizer.parameters:
                if slot_name(own, parameter, slot) == name:
                    like = self.checkpoint.weights.get(parameter, value.tensor)
                    return Entry(name, like, "slot", own, parameter, slot)
        return None


def resolve_map(names: NameMap, source: Side, target: Side) -> list[tuple[Entry, Entry]]:
    """Pairs of a source's tensor and its place in the target."""
    pairs: dict[str, tuple[Entry, Entry]] = {}
    for item in names.items() if isinstance(names, Mapping) else names:
        readings = list(_splits(item)) if isinstance(item, str) else [item]
        if not readings:
            raise UsageError(f"a map is OLD=NEW, not {item!r}")
        old, new = next((pair for pair in readings if pair[0] in source.entries), readings[0])
        if old not in source.entries:
            raise _no_such_tensor("source", old, source)
        place = target.place_for(new, source.entries[old])
        if place is None:
            raise _no_such_tensor("target", new, target)
        if new in pairs and pairs[new][0].name != old:
            raise RefusedError(f"both {pairs[new][0].name!r} and {old!r} are mapped to {new!r}")
        pairs[new] = source.entries[old], place
    return list(pairs.values())


def _splits(text: str) -> Iterator[tuple[str, str]]:
    """A name may itself contain "="."""
    return ((text[:at], text[at + 1 :]) for at, char in enumerate(text) if char == "=")


def _no_such_tensor(which: str, name: str, side: Side) -> RefusedError:
    close = get_close_matches(name, list(side.entries)[:10_000], 1)
    hint = f"did you mean {close[0]!r}?" if close else "`ckptfmt inspect` lists the names"
    return RefusedError(f"the map names {name!r}, which the {which} doesn't have; {hint}")
