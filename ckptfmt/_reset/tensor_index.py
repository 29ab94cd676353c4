"""The two sides of a reset, and the user's map between them."""

from collections.abc import Iterator, Mapping
from difflib import get_close_matches

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import RefusedError, UsageError
from ckptfmt._model.file_names import file_names
from ckptfmt._model.flat import Entry, entries, slot_name
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.roles import Role, role_of
from ckptfmt._model.variant import FIXED_SLOTS, what_to_assume
from ckptfmt._reset.policy import NameMap
from ckptfmt._reset.report import Item


class Side:
    """A checkpoint's weights and optimizer tensors, by flat name."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.entries = {e.name: e for e in entries(checkpoint) if e.part != "state"}
        self._slots = {
            (e.optimizer, e.parameter, e.slot): e for e in self.entries.values() if e.part == "slot"
        }
        self._file_names = {
            f: own for f, own in file_names(checkpoint).items() if f in self.entries
        }
        # Flat names go last, and so win.
        self.by_any_name = {own: self.entries[f] for f, own in self._file_names.items()}
        self.by_any_name |= self.entries

    def shown_name(self, entry: Entry) -> str:
        """The name that the tensor has in its file, where that is known."""
        return self._file_names.get(entry.name, entry.name)

    def slot(self, optimizer: str, parameter: str, slot: str) -> Entry | None:
        return self._slots.get((optimizer, parameter, slot))

    def item(self, entry: Entry) -> Item:
        if entry.part == "weight":
            is_buffer = self.checkpoint.kinds.get(entry.name) == "buffer"
            return Item(entry.name, "buffer" if is_buffer else "weight")
        if entry.part == "optimizer":
            return Item(self.shown_name(entry), "optimizer state")
        role = role_of(self.checkpoint.optimizers[entry.optimizer], entry.slot)
        return Item(self.shown_name(entry), (role or "accumulator").replace("_", " "))

    def is_counter(self, entry: Entry) -> bool:
        if entry.part == "slot":
            return role_of(self.checkpoint.optimizers[entry.optimizer], entry.slot) == Role.STEP
        return entry.part == "weight" and entry.name.rpartition(".")[2] == "num_batches_tracked"

    def place_for(self, name: str, value: Entry) -> Entry | None:
        """The tensor of this name, or a slot that an optimizer has not made yet."""
        if found := self.by_any_name.get(name):
            return found if found.part != "optimizer" else None
        slot = name.rpartition("/")[2]
        for own, optimizer in self.checkpoint.optimizers.items():
            for parameter in () if optimizer.variant.get(FIXED_SLOTS) else optimizer.parameters:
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
        old, new = next((pair for pair in readings if pair[0] in source.by_any_name), readings[0])
        value = source.by_any_name.get(old)
        if value is None:
            raise _no_such_tensor("source", old, source)
        place = target.place_for(new, value)
        if place is None:
            raise _no_such_tensor("target", new, target)
        if value.part == place.part == "slot":
            ours = target.checkpoint.optimizers[place.optimizer]
            if obstacle := unexplained(ours, source.checkpoint.optimizers[value.optimizer]):
                raise RefusedError(f"{old!r} can't be mapped to {new!r}. {obstacle}.")
        first, _ = pairs.setdefault(place.name, (value, place))
        if first.name != value.name:
            raise RefusedError(
                f"both {source.shown_name(first)!r} and {old!r} are mapped to {new!r}"
            )
    return list(pairs.values())


def unexplained(ours: Optimizer, theirs: Optimizer) -> str | None:
    """Slots whose meaning isn't known can go only to others like them."""
    needs = {"target": what_to_assume(ours), "source": what_to_assume(theirs)}
    sides = [side for side in needs if needs[side]]
    if len(sides) != 1:
        return None
    return (
        f"The {sides[0]}'s accumulators depend on settings that its file doesn't record. "
        f"Read it with {needs[sides[0]]}"
    )


def _splits(text: str) -> Iterator[tuple[str, str]]:
    """A name may itself contain "="."""
    return ((text[:at], text[at + 1 :]) for at, char in enumerate(text) if char == "=")


def _no_such_tensor(which: str, name: str, side: Side) -> RefusedError:
    close = get_close_matches(name, list(side.by_any_name)[:10_000], 1)
    hint = f"did you mean {close[0]!r}?" if close else "`ckptfmt inspect` lists the names"
    return RefusedError(f"the map names {name!r}, which the {which} doesn't have; {hint}")
