"""A checkpoint while rules are changing it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.flat import slot_name
from ckptfmt._model.optimizer import Group, Optimizer
from ckptfmt._model.roles import AVERAGING
from ckptfmt._model.tensor import Tensor
from ckptfmt._rules.name_index import NameIndex
from ckptfmt._rules.patterns import Captures, Pattern

# Sorting by it keeps what a rule makes in the position of what it was made from.
SortKey = tuple[int, ...]


class Membership(NamedTuple):
    """Where a parameter stands in an optimizer: in which group, if any, and in what order."""

    group: int | None
    sort_key: SortKey


class SlotKey(NamedTuple):
    """The three parts of a slot's flat name."""

    optimizer: str
    parameter: str
    slot: str


class DraftOptimizer:
    """An optimizer while rules are changing its parameters and their slots."""

    def __init__(self, original: Optimizer) -> None:
        self.original = original
        self.roles = dict(original.roles)
        self.slots: dict[str, dict[str, Any]] = {
            parameter: dict(slots) for parameter, slots in original.slots.items()
        }
        group_of = {
            parameter: index
            for index, group in enumerate(original.groups)
            for parameter in group.parameters
        }
        self.members = {
            parameter: Membership(group_of.get(parameter), (position,))
            for position, parameter in enumerate(original.parameters)
        }

    def hyperparameters(self, parameter: str) -> Mapping[str, Any]:
        """Return the hyperparameters of a parameter's group."""
        group = self.members[parameter].group
        return {} if group is None else self.original.groups[group].hyperparameters

    def finished(self) -> Optimizer:
        """Return the optimizer as the rules have left it."""
        order = sorted(self.members, key=lambda parameter: self.members[parameter].sort_key)
        grouped = defaultdict(list)
        for parameter in order:
            grouped[self.members[parameter].group].append(parameter)
        used_slots = {slot for slots in self.slots.values() for slot in slots}
        return replace(
            self.original,
            groups=[
                Group(grouped[index], group.hyperparameters)
                for index, group in enumerate(self.original.groups)
            ],
            slots={
                parameter: self.slots[parameter] for parameter in order if self.slots.get(parameter)
            },
            roles={slot: role for slot, role in self.roles.items() if slot in used_slots},
        )


class Draft:
    """A checkpoint's weights and optimizers, in a form that can be changed."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._original = checkpoint
        self.weights: dict[str, Tensor] = {}
        self.weight_names = NameIndex()
        self.kinds = dict(checkpoint.kinds)
        self.sort_keys: dict[str, SortKey] = {}
        self.optimizers = {
            name: DraftOptimizer(optimizer) for name, optimizer in checkpoint.optimizers.items()
        }
        # Filled when a pattern first asks for slots. They keep the names of those that have gone.
        self._slot_keys: dict[str, SlotKey] = {}
        self._slot_index = NameIndex()
        # A tensor's identity → its names, as an ordered set.
        self._names: dict[object, dict[str, None]] = defaultdict(dict)
        for position, (name, tensor) in enumerate(checkpoint.weights.items()):
            self.put(name, tensor, (position,))

    @property
    def last_sort_key(self) -> SortKey:
        """The sort key of something that was made from no weight, and so goes last."""
        return (len(self.sort_keys),)

    def put(self, name: str, tensor: Tensor, sort_key: SortKey) -> None:
        """Add a weight, or replace the one of this name."""
        if name in self.weights:
            del self._names[self.weights[name]._identity][name]
        self.weights[name] = tensor
        self.weight_names.add(name)
        self.sort_keys[name] = sort_key
        self._names[tensor._identity][name] = None

    def aliases(self, name: str) -> list[str]:
        """Return the other names of a tied weight."""
        return [other for other in self._names[self.weights[name]._identity] if other != name]

    def remove(self, name: str) -> list[str]:
        """Remove a weight, and return the flat names of the slots that are lost with it.

        The slots of a tied weight pass to another of its names.
        """
        aliases = self.aliases(name)
        tensor = self.weights.pop(name)
        self.weight_names.remove(name)
        del self._names[tensor._identity][name]
        self.kinds.pop(name, None)
        lost = []
        for optimizer_name, optimizer in self.optimizers.items():
            membership = optimizer.members.pop(name, None)
            slots = optimizer.slots.pop(name, {})
            if not aliases:
                lost += [slot_name(optimizer_name, name, slot) for slot in slots]
            elif membership is not None and optimizer.members.keys().isdisjoint(aliases):
                optimizer.members[aliases[0]] = membership
                self.put_slots(optimizer_name, aliases[0], slots)
        return lost

    def slot_names(self) -> list[str]:
        """Return the flat names of all the slots."""
        return [slot_name(*key) for key in self._all_slot_keys()]

    def _all_slot_keys(self) -> Iterator[SlotKey]:
        for name, optimizer in self.optimizers.items():
            for parameter, slots in optimizer.slots.items():
                yield from (SlotKey(name, parameter, slot) for slot in slots)

    def put_slots(self, optimizer: str, parameter: str, slots: Mapping[str, Any]) -> None:
        """Give a parameter these slots, beside any others that it has."""
        self.optimizers[optimizer].slots.setdefault(parameter, {}).update(slots)
        if self._slot_keys:
            self._index(SlotKey(optimizer, parameter, slot) for slot in slots)

    def matching_slots(self, pattern: Pattern) -> dict[str, Captures]:
        """Return the flat name of each slot that a pattern matches, with its captures."""
        if not self._slot_keys:
            self._index(self._all_slot_keys())
        return {
            name: captures
            for name, captures in self._slot_index.matches(pattern).items()
            if (key := self._slot_keys[name]).slot in self._slots_beside(key)
        }

    def _index(self, keys: Iterable[SlotKey]) -> None:
        for key in keys:
            self._slot_keys[slot_name(*key)] = key
            self._slot_index.add(slot_name(*key))

    def _slots_beside(self, key: SlotKey) -> dict[str, Any]:
        return self.optimizers[key.optimizer].slots.get(key.parameter, {})

    def slot_key(self, flat_name: str) -> SlotKey | None:
        """Return where a flat name's slot is or would be; None if it is not a slot's name."""
        if flat_name in self.weights:
            return None
        for optimizer_name in self.optimizers:
            root = f"optimizers/{optimizer_name}/"
            parameter, slash, slot = flat_name.removeprefix(root).rpartition("/")
            if flat_name.startswith(root) and slash:
                return SlotKey(optimizer_name, parameter, slot)
        return None

    def slot(self, key: SlotKey) -> Any:
        """Return a slot's value; None if there is no such slot."""
        return self._slots_beside(key).get(key.slot)

    def remove_slot(self, key: SlotKey) -> None:
        """Remove a slot, if it is there."""
        self._slots_beside(key).pop(key.slot, None)

    def finished(self) -> Checkpoint:
        """Return the checkpoint as the rules have left it. An average of nothing is left out."""
        optimizers = {name: draft.finished() for name, draft in self.optimizers.items()}
        order = sorted(self.weights, key=lambda name: self.sort_keys[name])
        return replace(
            self._original,
            weights={name: self.weights[name] for name in order},
            kinds=self.kinds,
            optimizers={
                name: optimizer
                for name, optimizer in optimizers.items()
                if optimizer.slots or optimizer.algorithm != AVERAGING
            },
        )
