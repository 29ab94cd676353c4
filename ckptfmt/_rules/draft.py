"""A checkpoint while rules are changing it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.flat import slot_name
from ckptfmt._model.optimizer import Group, Optimizer
from ckptfmt._model.roles import AVERAGING
from ckptfmt._model.tensor import Tensor

# Sorting by it keeps what a rule makes in the place of what it was made from.
Rank = tuple[int, ...]
# A parameter's group, if it has one, and its rank.
Member = tuple[int | None, Rank]
SlotKey = tuple[str, str, str]


class DraftOptimizer:
    def __init__(self, original: Optimizer) -> None:
        self.original = original
        self.roles = dict(original.roles)
        self.slots: dict[str, dict[str, Any]] = {p: dict(own) for p, own in original.slots.items()}
        groups = {p: index for index, group in enumerate(original.groups) for p in group.parameters}
        self.members: dict[str, Member] = {
            parameter: (groups.get(parameter), (position,))
            for position, parameter in enumerate(original.parameters)
        }

    def settings(self, parameter: str) -> Mapping[str, Any]:
        group = self.members[parameter][0]
        return {} if group is None else self.original.groups[group].hyperparameters

    def remove(self, parameter: str) -> dict[str, Any]:
        self.members.pop(parameter, None)
        return self.slots.pop(parameter, {})

    def finished(self) -> Optimizer:
        order = sorted(self.members, key=lambda parameter: self.members[parameter][1])
        grouped = defaultdict(list)
        for parameter in order:
            grouped[self.members[parameter][0]].append(parameter)
        used = {slot for own in self.slots.values() for slot in own}
        return replace(
            self.original,
            groups=[
                Group(grouped[i], g.hyperparameters) for i, g in enumerate(self.original.groups)
            ],
            slots={
                parameter: self.slots[parameter] for parameter in order if self.slots.get(parameter)
            },
            roles={slot: role for slot, role in self.roles.items() if slot in used},
        )


class Draft:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._original = checkpoint
        self.weights: dict[str, Tensor] = {}
        self.kinds = dict(checkpoint.kinds)
        self.ranks: dict[str, Rank] = {}
        self.optimizers = {n: DraftOptimizer(own) for n, own in checkpoint.optimizers.items()}
        self._ties: dict[object, dict[str, None]] = defaultdict(dict)
        for position, (name, tensor) in enumerate(checkpoint.weights.items()):
            self.put(name, tensor, (position,))

    def put(self, name: str, tensor: Tensor, rank: Rank) -> None:
        if name in self.weights:
            del self._ties[self.weights[name]._identity][name]
        self.weights[name], self.ranks[name] = tensor, rank
        self._ties[tensor._identity][name] = None

    def tied(self, name: str) -> list[str]:
        """All the names of a weight, this one first."""
        return list({name: None} | self._ties[self.weights[name]._identity])

    def remove(self, name: str) -> list[str]:
        """Slots pass to another name of a tied weight. Returns the flat names of those lost."""
        heirs = self.tied(name)[1:]
        del self._ties[self.weights.pop(name)._identity][name]
        self.kinds.pop(name, None)
        lost = []
        for own, optimizer in self.optimizers.items():
            place = optimizer.members.get(name)
            slots = optimizer.remove(name)
            if place and heirs and not any(heir in optimizer.members for heir in heirs):
                optimizer.members[heirs[0]], optimizer.slots[heirs[0]] = place, slots
            elif not heirs:
                lost += [slot_name(own, name, slot) for slot in slots]
        return lost

    def slot_keys(self) -> Iterator[tuple[str, SlotKey]]:
        for own, optimizer in self.optimizers.items():
            for parameter, slots in optimizer.slots.items():
                for slot in slots:
                    yield slot_name(own, parameter, slot), (own, parameter, slot)

    def slot_key(self, flat: str) -> SlotKey | None:
        """Where a flat name is or would be, if it is a slot's."""
        for own in self.optimizers:
            root = f"optimizers/{own}/"
            parameter, slash, slot = flat.removeprefix(root).rpartition("/")
            if flat.startswith(root) and slash and flat not in self.weights:
                return own, parameter, slot
        return None

    def slot(self, key: SlotKey) -> Any:
        return self.optimizers[key[0]].slots.get(key[1], {}).get(key[2])

    def finished(self) -> Checkpoint:
        optimizers = {name: own.finished() for name, own in self.optimizers.items()}
        return replace(
            self._original,
            weights={n: self.weights[n] for n in sorted(self.weights, key=self.ranks.__getitem__)},
            kinds=self.kinds,
            optimizers={n: o for n, o in optimizers.items() if o.slots or o.algorithm != AVERAGING},
        )
