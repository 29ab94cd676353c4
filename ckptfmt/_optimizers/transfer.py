"""Carrying a source's optimizer state over to the target's optimizer, by parameter name."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, replace
from typing import Any

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.compare import same
from ckptfmt._model.errors import quote_names
from ckptfmt._model.flat import Entry, slot_name
from ckptfmt._model.optimizer import Group, Optimizer, position_name
from ckptfmt._model.roles import AVERAGING, PENDING, Role, half_present, role_of
from ckptfmt._model.tensor import Tensor, describe
from ckptfmt._model.variant import EPSILON, FIXED_SLOTS, SESSION_SETTINGS
from ckptfmt._optimizers.order import HOW_TO_BIND
from ckptfmt._reset.report import Assignment, Item, ResetReport
from ckptfmt._reset.tensor_index import Side, unexplained

_WAY_OUT = "--optimizer ignore or --optimizer fresh takes the weights alone"
# The hyperparameters that are worth a note if the source lacks them, unlike torch's switches.
_UPDATE_SETTINGS = {"lr", "momentum", "dampening", "weight_decay", "betas", "eps", "alpha", "rho"}


def counterparts(target: Checkpoint, source: Checkpoint) -> dict[str, str]:
    """The name of each of the target's optimizers → that of the source's, where it has one."""
    found = {name: name for name in target.optimizers if name in source.optimizers}
    for averaging in (False, True):
        ours, theirs = (
            [
                name
                for name, own in side.optimizers.items()
                if (own.algorithm == AVERAGING) == averaging
            ]
            for side in (target, source)
        )
        if len(ours) == len(theirs) == 1:
            found[ours[0]] = theirs[0]
    return found


@dataclass
class Carry:
    """Moves one optimizer at a time, and writes what it does into the report.

    Attributes:
        feeders: the name of a target's weight → the source's tensor that it takes.
        mapped_away, mapped_in: the flat names that the user's map has spoken for.
    """

    target: Side
    source: Side
    feeders: Mapping[str, Entry]
    mapped_away: Set[str]
    mapped_in: Set[str]
    report: ResetReport

    def optimizer(
        self, name: str, source_name: str | None, keep_hyperparameters: bool
    ) -> Optimizer:
        ours = self.target.checkpoint.optimizers[name]
        if source_name is None:
            self._lack(name, ours)
            return ours
        theirs = self.source.checkpoint.optimizers[source_name]
        if obstacle := _obstacle(name, ours, source_name, theirs):
            self.report.conflicts.append(f"{obstacle}; {_WAY_OUT}.")
            return ours
        if ours.variant.get("framework") == "keras" and theirs.slots and not ours.slots:
            self.report.warnings.append(
                f"the target's optimizer {name!r} has no slots; Keras makes them, if it has any, "
                "in optimizer.build(model.trainable_variables)"
            )
        owners = self._owners(ours, theirs)
        slots = {}
        for parameter in ours.parameters:
            if parameter in owners:
                own = self._slots(name, parameter, source_name, owners[parameter])
                if own or owners[parameter] in theirs.slots:
                    slots[parameter] = own
                continue
            if parameter in ours.slots:
                slots[parameter] = dict(ours.slots[parameter])
            self._lack_parameter(name, parameter)
        shared, groups = self._shared(name, source_name), ours.groups
        if ours.variant.get(SESSION_SETTINGS):
            self._compare_settings(name, ours, theirs, owners)
        elif not keep_hyperparameters:
            groups = self._groups(name, ours, theirs, owners)
        if place := _epsilon_difference(ours, theirs):
            self.report.warnings.append(
                f"of the two {ours.algorithm} optimizers, only one adds epsilon {place}; their "
                "updates will differ where gradients are about as small as epsilon"
            )
        roles = {**ours.roles, **theirs.roles}
        return replace(
            ours, groups=groups, step=theirs.step, slots=slots, roles=roles, shared=shared
        )

    def _shared(self, name: str, source_name: str) -> Mapping[str, Any]:
        ours = self.target.checkpoint.optimizers[name]
        theirs = self.source.checkpoint.optimizers[source_name]
        is_fixed = ours.variant.get(FIXED_SLOTS)
        places = _shared_entries(self.target, name)
        for path, entry in _shared_entries(self.source, source_name).items():
            if places.pop(path, None) or not is_fixed:
                self.report.assigned.append(Assignment(f"optimizers/{name}/{path}", entry.name))
        if not is_fixed:
            return theirs.shared
        for entry in places.values():
            self._lack_entry(entry)
        return {key: theirs.shared.get(key, value) for key, value in ours.shared.items()}

    def _compare_settings(
        self, name: str, ours: Optimizer, theirs: Optimizer, owners: Mapping[str, str]
    ) -> None:
        offered = {p: group.hyperparameters for group in theirs.groups for p in group.parameters}
        differing = {
            key: None
            for group in ours.groups
            for parameter in group.parameters
            for key, value in offered.get(owners.get(parameter, ""), {}).items()
            if group.hyperparameters.get(key, value) != value
        }
        if differing:
            self.report.warnings.append(
                f"the target's file holds no hyperparameters, so optimizer {name!r} keeps the "
                f"assumed {quote_names(differing)}, and not the source's"
            )

    def _owners(self, ours: Optimizer, theirs: Optimizer) -> dict[str, str]:
        """Our parameter → theirs. Slots go wherever their weight goes."""
        weights = self.source.checkpoint.weights
        trained = theirs.parameters
        by_identity = {weights[name]._identity: name for name in trained if name in weights}
        has_nameless = any(name == position_name(at) for at, name in enumerate(trained))
        listed, owners = set(trained), {}
        for parameter in ours.parameters:
            feeder = self.feeders.get(parameter)
            if feeder is not None and feeder.name in listed:
                owners[parameter] = feeder.name
            elif feeder is not None and feeder.tensor._identity in by_identity:
                owners[parameter] = by_identity[feeder.tensor._identity]
            elif feeder is not None and has_nameless:  # It is among those that have no state.
                owners[parameter] = feeder.name
            elif parameter in listed and parameter not in weights and parameter[:1] != "#":
                owners[parameter] = parameter
        return owners

    def _slots(self, name: str, parameter: str, source_name: str, owner: str) -> dict[str, Any]:
        ours = self.target.checkpoint.optimizers[name]
        theirs = self.source.checkpoint.optimizers[source_name]
        old, new = ours.slots.get(parameter, {}), theirs.slots.get(owner, {})
        # One known algorithm has the slots that its hyperparameters call for, and these come
        # along. Otherwise the target's own slots show which it has a use for.
        mine, offered = _lasting(ours, old), _lasting(theirs, new)
        unstepped = any(
            all(_is_master(o, s) for s in own) for o, own in ((ours, mine), (theirs, offered))
        )
        is_fixed = ours.variant.get(FIXED_SLOTS)
        takes_all = not is_fixed and (unstepped or None not in (ours.algorithm, theirs.algorithm))
        slots = {}
        for slot, value in new.items():
            entry = self.source.slot(source_name, owner, slot)
            flat = slot_name(name, parameter, slot)
            if is_fixed and slot not in old:
                continue
            if entry is None:
                slots[slot] = value
            elif entry.name in self.mapped_away or flat in self.mapped_in:
                continue
            elif slot in old or slot not in offered or (takes_all and not _is_master(theirs, slot)):
                slots[slot] = value
                self.report.assigned.append(Assignment(flat, entry.name))
                self._check_shape(flat, old.get(slot), value)
        for slot in mine:
            is_lacking = slot not in slots and (
                slot in new or not takes_all or _is_master(ours, slot)
            )
            if is_lacking:
                slots[slot] = old[slot]
                self._lack_entry(self.target.slot(name, parameter, slot))
        return slots

    def _check_shape(self, name: str, old: Any, new: Tensor) -> None:
        if isinstance(old, Tensor) and old.shape != new.shape and not old.size == new.size == 1:
            self.report.conflicts.append(
                f"{name!r} is {describe(old)} in the target, but {describe(new)} in the source."
            )

    def _groups(
        self, name: str, ours: Optimizer, theirs: Optimizer, owners: Mapping[str, str]
    ) -> list[Group]:
        group_of = {p: index for index, group in enumerate(theirs.groups) for p in group.parameters}
        groups = []
        unknown: set[str] = set()
        for index, group in enumerate(ours.groups):
            indices = {group_of[owners[p]] for p in group.parameters if owners.get(p) in group_of}
            if not indices and len(ours.groups) == len(theirs.groups):
                # A group that is empty, or whose parameters are nameless, is known by its place.
                is_named = any(p[:1] != "#" for p in theirs.groups[index].parameters)
                indices = set() if is_named else {index}
            offered = [theirs.groups[i].hyperparameters for i in sorted(indices)]
            first, *others = offered or [group.hyperparameters]
            if not all(same(first, other) for other in others):
                self.report.conflicts.append(
                    f"Group {index} of optimizer {name!r} ({quote_names(group.parameters, 3)}) spans "
                    f"groups of the source with different hyperparameters; {_WAY_OUT}."
                )
            # Without an algorithm's name to go by, its hyperparameters tell it from another.
            lacking = group.hyperparameters.keys() - first.keys() - {"initial_lr"}
            if lacking and None in (ours.algorithm, theirs.algorithm):
                self.report.conflicts.append(
                    f"Group {index} of optimizer {name!r} has {quote_names(sorted(lacking))}, and the "
                    f"source's doesn't, so it may be of another algorithm; {_WAY_OUT}."
                )
            # Another framework has no word on some settings, which the target can't do without.
            if ours.variant.get("framework") != theirs.variant.get("framework"):
                first = {**group.hyperparameters, **first}
                unknown |= lacking & _UPDATE_SETTINGS
            groups.append(Group(group.parameters, first))
        if unknown:
            self.report.notes.append(
                f"the source has no {quote_names(sorted(unknown))}, so optimizer {name!r} keeps its own"
            )
        return groups

    def _lack(self, name: str, optimizer: Optimizer) -> None:
        """The source has no counterpart of a whole optimizer."""
        own = [entry for entry in self.target.entries.values() if entry.optimizer == name]
        is_mapped = any(flat.startswith(f"optimizers/{name}/") for flat in self.mapped_in)
        for entry in own:
            self._lack_entry(entry)
        if not own and not is_mapped:
            self.report.missing.append(Item(f"optimizers/{name}", "optimizer state"))

    def _lack_parameter(self, name: str, parameter: str) -> None:
        slots = self.target.checkpoint.optimizers[name].slots.get(parameter, {})
        for slot in slots:
            self._lack_entry(self.target.slot(name, parameter, slot))
        if not slots and parameter in self.feeders:
            self.report.missing.append(Item(f"optimizers/{name}/{parameter}", "optimizer state"))

    def _lack_entry(self, entry: Entry | None) -> None:
        if entry is not None and entry.name not in self.mapped_in:
            self.report.missing.append(self.target.item(entry))


def _shared_entries(side: Side, optimizer: str) -> dict[str, Entry]:
    """An optimizer's tensors besides its slots, by their path within it."""
    return {
        entry.name.removeprefix(f"optimizers/{optimizer}/"): entry
        for entry in side.entries.values()
        if entry.part == "optimizer" and entry.optimizer == optimizer
    }


def _epsilon_difference(ours: Optimizer, theirs: Optimizer) -> Any:
    places = ours.variant.get(EPSILON), theirs.variant.get(EPSILON)
    return places[0] != places[1] and (places[0] or places[1])


def _lasting(optimizer: Optimizer, slots: Mapping[str, Any]) -> list[str]:
    """The slots besides pending gradients, which come and go."""
    return [slot for slot in slots if role_of(optimizer, slot) not in PENDING]


def _is_master(optimizer: Optimizer, slot: str) -> bool:
    """Whether there is a master copy is the training loop's choice, not the algorithm's."""
    return role_of(optimizer, slot) == Role.MASTER


def _obstacle(name: str, ours: Optimizer, source_name: str, theirs: Optimizer) -> str | None:
    for side, own, optimizer in (("source", source_name, theirs), ("target", name, ours)):
        if optimizer.binding == "unbound" and (side == "target" or any(theirs.slots.values())):
            return (
                f"The {side}'s optimizer {own!r} is unbound: the file doesn't tell which weight "
                f"each slot belongs to. {HOW_TO_BIND}"
            )
    if obstacle := unexplained(ours, theirs):
        return obstacle
    if lacking := [slot_name(source_name, *slot) for slot in half_present(theirs) if theirs.roles]:
        return (
            f"The source's optimizer has only half of some state: it lacks {quote_names(lacking)}"
        )
    algorithms = {ours.algorithm, theirs.algorithm}
    may_be_either = any(own.variant.get("weight_decay") == "unknown" for own in (ours, theirs))
    if len(algorithms - {None}) == 2 and not (may_be_either and algorithms == {"adam", "adamw"}):
        return f"The target's optimizer {name!r} is {ours.algorithm}, not {theirs.algorithm}"
    return None
