"""Carrying a source's optimizer state over to the target's optimizer, by parameter name."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cache
from typing import Any

from ckptfmt._frameworks.algorithms import are_variants, half_present
from ckptfmt._frameworks.registry import framework_of
from ckptfmt._model.compare import same
from ckptfmt._model.errors import quote_names
from ckptfmt._model.findings import Assignment, Caution, Conflict, Finding, Note, Unfilled
from ckptfmt._model.flat import Entry, slot_name
from ckptfmt._model.optimizer import Group, Optimizer, position_name
from ckptfmt._model.roles import PENDING, Role, role_of
from ckptfmt._model.tensor import Tensor, describe
from ckptfmt._model.variant import Variant
from ckptfmt._optimizers.binding import BindChoice, binding_after, order_conflict, unbound_conflict
from ckptfmt._optimizers.counterparts import WEIGHTS_ALONE, unexplained_slots
from ckptfmt._optimizers.tensor_index import TensorIndex


class Holder(Enum):
    """Which side has a slot."""

    BOTH = auto()
    SOURCE = auto()
    TARGET = auto()


class Kind(Enum):
    """What a slot is."""

    ACCUMULATOR = auto()  # A tensor that the algorithm keeps.
    NUMBER = auto()  # A plain value that the algorithm keeps.
    GRADIENT = auto()  # It exists only between a backward pass and the next update.
    MASTER = auto()  # Whether there is a master copy is the training loop's choice.
    MAPPED = auto()  # The user's map has spoken for it.


class Room(Enum):
    """Which slots the target's optimizer has room for."""

    FIXED = auto()  # Its file or its variables hold the present ones, and no others.
    SHOWN = auto()  # Its algorithm is unknown, so only its present slots show what it uses.
    OPEN = auto()  # It makes those that its hyperparameters call for, and these come along.


class Fate(Enum):
    """What becomes of a slot."""

    TAKE = auto()  # The target gets the source's value.
    LEAVE = auto()  # The source's value has no place, and so is extra.
    KEEP = auto()  # The target keeps its value, and so misses one.
    CLEAR = auto()  # The target's value goes, since the saved run had none either.


# What schedule-free, D-Adaptation and fused optimizers keep in a group, though it is no setting.
_PROGRESS = {"step", "k", "weight_sum", "lr_max", "scheduled_lr", "train_mode"}
_PROGRESS |= {"d", "d_max", "d_hat", "d_numerator", "d_denom", "numerator_weighted"}

ANY = None

# fmt: off
# What becomes of one slot of one parameter. The first row that fits applies.
DECISIONS = (
    (Holder.BOTH,   Kind.MAPPED,      ANY,        Fate.KEEP),
    (Holder.BOTH,   ANY,              ANY,        Fate.TAKE),

    (Holder.SOURCE, ANY,              Room.FIXED, Fate.LEAVE),
    (Holder.SOURCE, Kind.NUMBER,      ANY,        Fate.TAKE),
    (Holder.SOURCE, Kind.GRADIENT,    ANY,        Fate.TAKE),
    (Holder.SOURCE, Kind.ACCUMULATOR, Room.OPEN,  Fate.TAKE),
    (Holder.SOURCE, ANY,              ANY,        Fate.LEAVE),

    (Holder.TARGET, Kind.GRADIENT,    ANY,        Fate.CLEAR),
    (Holder.TARGET, Kind.ACCUMULATOR, Room.OPEN,  Fate.CLEAR),
    (Holder.TARGET, ANY,              ANY,        Fate.KEEP),
)
# fmt: on


@cache
def fate_of(holder: Holder, kind: Kind, room: Room) -> Fate:
    """Look a slot up in the table of decisions."""
    return next(
        fate
        for row_holder, row_kind, row_room, fate in DECISIONS
        if row_holder is holder and row_kind in (kind, ANY) and row_room in (room, ANY)
    )


@dataclass(frozen=True)
class PairedWeights:
    """The two sides of a reset, once their weights have been paired.

    Attributes:
        feeders: the name of a target's weight → the source's tensor that it takes.
        mapped_sources, mapped_targets: the flat names that the user's map has spoken for.
    """

    target: TensorIndex
    source: TensorIndex
    feeders: Mapping[str, Entry]
    mapped_sources: Set[str]
    mapped_targets: Set[str]

    def unfilled(self, entry: Entry | None) -> list[Finding]:
        """Report that a tensor of the target gets no value, unless the map gives it one."""
        if entry is None or entry.name in self.mapped_targets:
            return []
        return [self.target.leftover(Unfilled, entry)]


def without_counterpart(sides: PairedWeights, name: str) -> list[Finding]:
    """Report all that an optimizer of the target misses, since the source has none for it."""
    tensors = sides.target.of_optimizer(name)
    is_mapped = any(flat.startswith(f"optimizers/{name}/") for flat in sides.mapped_targets)
    if not tensors and not is_mapped:
        return [Unfilled(f"optimizers/{name}", "optimizer state", is_optimizer_state=True)]
    return [finding for entry in tensors for finding in sides.unfilled(entry)]


def transfer(
    sides: PairedWeights,
    target_name: str,
    source_name: str,
    *,
    keep_hyperparameters: bool,
    bind: BindChoice,
) -> tuple[Optimizer, list[Finding]]:
    """Return the target's optimizer with the state of the source's, and what was found."""
    job = _Transfer(sides, target_name, source_name)
    if conflict := job.obstacle(bind):
        remedies = (*conflict.remedies, WEIGHTS_ALONE)
        return job.target, [Conflict(conflict.reason, remedies, explains_leftovers=True)]
    slots, slot_findings = job.slots()
    shared, shared_findings = job.shared()
    groups, group_findings = job.groups(keep_hyperparameters)
    optimizer = replace(
        job.target,
        groups=groups,
        step=job.source.step,
        slots=slots,
        roles={**job.target.roles, **job.source.roles},
        shared=shared,
        binding=binding_after(job.target, job.source),
    )
    return optimizer, [*slot_findings, *shared_findings, *group_findings, *job.cautions()]


class _Transfer:
    """One optimizer of the target, and its counterpart in the source."""

    def __init__(self, sides: PairedWeights, target_name: str, source_name: str) -> None:
        self._sides, self._target_name, self._source_name = sides, target_name, source_name
        self.target = sides.target.checkpoint.optimizers[target_name]
        self.source = sides.source.checkpoint.optimizers[source_name]
        self._target_variant = Variant.of(self.target)
        self._source_variant = Variant.of(self.source)
        self._are_both_known = None not in (self.target.algorithm, self.source.algorithm)
        self._owners = self._find_owners()

    def _find_owners(self) -> dict[str, str]:
        """Map each parameter of the target to that of the source: slots go with their weight."""
        weights, parameters = self._sides.source.checkpoint.weights, self.source.parameters
        trained = set(parameters)
        by_identity = {weights[name]._identity: name for name in parameters if name in weights}
        has_nameless = any(name == position_name(at) for at, name in enumerate(parameters))
        owners = {}
        for parameter in self.target.parameters:
            feeder = self._sides.feeders.get(parameter)
            if feeder is not None and feeder.name in trained:
                owners[parameter] = feeder.name
            elif feeder is not None and feeder.tensor._identity in by_identity:
                owners[parameter] = by_identity[feeder.tensor._identity]  # A tied weight.
            elif feeder is not None and has_nameless:
                owners[parameter] = feeder.name  # It is among those that have no state.
            elif parameter in trained and parameter not in weights and not _is_position(parameter):
                owners[parameter] = parameter  # The source has the slots without the weight.
        return owners

    def obstacle(self, bind: BindChoice) -> Conflict | None:
        """Return why the source's state can't go into the target's optimizer at all."""
        if self.source.binding == "unbound" and any(self.source.slots.values()):
            return unbound_conflict("source", self._source_name, bind)
        if self.target.binding == "unbound":
            return unbound_conflict("target", self._target_name, bind)
        if conflict := unexplained_slots(self.target, self.source):
            return conflict
        if self.source.roles and (absent := half_present(self.source)):
            names = quote_names(slot_name(self._source_name, *slot) for slot in absent)
            return Conflict(f"The source's optimizer has only half of some state: it lacks {names}")
        if self._are_other_algorithms():
            return Conflict(
                f"The target's optimizer {self._target_name!r} is {self.target.algorithm}, "
                f"not {self.source.algorithm}"
            )
        weights = self._sides.target.checkpoint.weights
        return order_conflict(
            self._target_name, self.target, self.source, self._owners, weights, bind
        )

    def _are_other_algorithms(self) -> bool:
        if not self._are_both_known or self.target.algorithm == self.source.algorithm:
            return False
        # An old file doesn't tell whether its Adam's weight decay was decoupled.
        decays = (self._target_variant.weight_decay, self._source_variant.weight_decay)
        return not (
            "unknown" in decays and are_variants(self.target.algorithm, self.source.algorithm)
        )

    def slots(self) -> tuple[dict[str, dict[str, Any]], list[Finding]]:
        """Return the new slots of every parameter."""
        slots: dict[str, dict[str, Any]] = {}
        findings: list[Finding] = []
        for parameter in self.target.parameters:
            owner = self._owners.get(parameter)
            if owner is None:
                if parameter in self.target.slots:
                    slots[parameter] = dict(self.target.slots[parameter])
                findings += self._without_owner(parameter)
                continue
            values, slot_findings = self._slots_of(parameter, owner)
            if values or owner in self.source.slots:
                slots[parameter] = values
            findings += slot_findings
        return slots, findings

    def _without_owner(self, parameter: str) -> list[Finding]:
        """Report what a parameter misses that the source's optimizer doesn't train."""
        slots = self.target.slots.get(parameter, {})
        if not slots and parameter in self._sides.feeders:
            name = f"optimizers/{self._target_name}/{parameter}"
            return [Unfilled(name, "optimizer state", parameter, is_optimizer_state=True)]
        entries = (self._sides.target.slot(self._target_name, parameter, slot) for slot in slots)
        return [finding for entry in entries for finding in self._sides.unfilled(entry)]

    def _slots_of(self, parameter: str, owner: str) -> tuple[dict[str, Any], list[Finding]]:
        """Apply the decision table to each slot that either side has for one parameter."""
        old, new = self.target.slots.get(parameter, {}), self.source.slots.get(owner, {})
        room = self._room(old, new)
        values: dict[str, Any] = {}
        findings: list[Finding] = []
        for slot in {**new, **old}:
            target_flat = slot_name(self._target_name, parameter, slot)
            source_entry = self._sides.source.slot(self._source_name, owner, slot)
            if slot in new:
                holder = Holder.BOTH if slot in old else Holder.SOURCE
                kind = self._source_kind(slot, source_entry, target_flat)
            else:
                holder, kind = Holder.TARGET, _kind_by_role(self.target, slot)
            fate = fate_of(holder, kind, room)
            if fate is Fate.TAKE:
                values[slot] = new[slot]
                if source_entry is not None:
                    findings.append(Assignment(target_flat, source_entry.name))
                    findings += _shape_conflicts(target_flat, old.get(slot), new[slot])
            elif fate is Fate.KEEP:
                values[slot] = old[slot]
                target_entry = self._sides.target.slot(self._target_name, parameter, slot)
                findings += self._sides.unfilled(target_entry)
        return values, findings

    def _room(self, old: Mapping[str, Any], new: Mapping[str, Any]) -> Room:
        if self._target_variant.fixed_slots:
            return Room.FIXED
        if self._are_both_known:
            return Room.OPEN
        # Before its first step, an optimizer's slots show nothing.
        have_stepped = _has_stepped(self.target, old) and _has_stepped(self.source, new)
        return Room.SHOWN if have_stepped else Room.OPEN

    def _source_kind(self, slot: str, entry: Entry | None, target_flat: str) -> Kind:
        if entry is None:
            return Kind.NUMBER
        if entry.name in self._sides.mapped_sources or target_flat in self._sides.mapped_targets:
            return Kind.MAPPED
        return _kind_by_role(self.source, slot)

    def shared(self) -> tuple[Mapping[str, Any], list[Finding]]:
        """Return the new state that belongs to no one parameter."""
        places = _shared_entries(self._sides.target, self._target_name)
        offered = _shared_entries(self._sides.source, self._source_name)
        is_fixed = self._target_variant.fixed_slots
        findings: list[Finding] = [
            Assignment(f"optimizers/{self._target_name}/{path}", entry.name)
            for path, entry in offered.items()
            if path in places or not is_fixed
        ]
        if not is_fixed:
            return self.source.shared, findings
        for path, entry in places.items():
            if path not in offered:
                findings += self._sides.unfilled(entry)
        shared = {key: self.source.shared.get(key, old) for key, old in self.target.shared.items()}
        return shared, findings

    def groups(self, keep_hyperparameters: bool) -> tuple[list[Group], list[Finding]]:
        """Return the target's groups, with the hyperparameters that they are to have."""
        if self._target_variant.session_settings:
            return list(self.target.groups), self._settings_left_behind()
        if keep_hyperparameters:
            return [_with_progress(*pair) for pair in self._offered_settings()], []
        groups = []
        findings: list[Finding] = []
        kept: set[str] = set()
        for index, (group, offered) in enumerate(self._offered_settings()):
            settings = offered[0] if offered else group.hyperparameters
            absent = group.hyperparameters.keys() - settings.keys()
            findings += self._group_conflicts(index, offered, absent)
            # Another framework has no word on some settings, which the target can't do without.
            if self._target_variant.framework != self._source_variant.framework:
                settings = {**group.hyperparameters, **settings}
                kept |= absent & framework_of(self.target).update_settings
            groups.append(Group(group.parameters, settings))
        if kept:
            findings.append(
                Note(
                    f"the source has no {quote_names(sorted(kept))}, so optimizer "
                    f"{self._target_name!r} keeps its own"
                )
            )
        return groups, findings

    def _offered_settings(self) -> list[tuple[Group, list[Mapping[str, Any]]]]:
        """Pair each group of the target with the settings of the groups that it draws from."""
        source_groups = self.source.groups
        group_of = {
            parameter: index
            for index, group in enumerate(source_groups)
            for parameter in group.parameters
        }
        pairs = []
        for index, group in enumerate(self.target.groups):
            owners = [self._owners[name] for name in group.parameters if name in self._owners]
            indices = {group_of[owner] for owner in owners if owner in group_of}
            # A group that is empty, or whose parameters are nameless, is known by its place.
            goes_by_place = not indices and len(self.target.groups) == len(source_groups)
            if goes_by_place and all(map(_is_position, source_groups[index].parameters)):
                indices = {index}
            pairs.append((group, [source_groups[i].hyperparameters for i in sorted(indices)]))
        return pairs

    def _group_conflicts(
        self, index: int, offered: list[Mapping[str, Any]], absent: Set[str]
    ) -> list[Conflict]:
        """Object to the settings that a group is offered, which lack the `absent` keys."""
        group = f"Group {index} of optimizer {self._target_name!r}"
        reasons = []
        if not all(same(offered[0], other) for other in offered[1:]):
            names = quote_names(self.target.groups[index].parameters, 3)
            reasons.append(
                f"{group} ({names}) spans groups of the source with different hyperparameters"
            )
        # Without an algorithm's name to go by, its hyperparameters tell it from another.
        telling = absent - framework_of(self.target).derived_settings
        if telling and not self._are_both_known:
            reasons.append(
                f"{group} has {quote_names(sorted(telling))}, and the source's doesn't, so it "
                "may be of another algorithm"
            )
        return [Conflict(reason, (WEIGHTS_ALONE,)) for reason in reasons]

    def _settings_left_behind(self) -> list[Finding]:
        """Warn of the source's settings that differ from those assumed for the target."""
        differing = {
            key: None
            for group, offered in self._offered_settings()
            for settings in offered
            for key, value in settings.items()
            if group.hyperparameters.get(key, value) != value
        }
        if not differing:
            return []
        return [
            Caution(
                f"the target's file holds no hyperparameters, so optimizer {self._target_name!r} "
                f"keeps the assumed {quote_names(differing)}, and not the source's"
            )
        ]

    def cautions(self) -> list[Caution]:
        """Warn of what keeps the target from going on just as the source would have."""
        reasons = []
        how_to_build = framework_of(self.target).how_to_build
        if how_to_build and self.source.slots and not self.target.slots:
            reasons.append(
                f"the target's optimizer {self._target_name!r} has no slots; {how_to_build}"
            )
        target_place, source_place = self._target_variant.epsilon, self._source_variant.epsilon
        if target_place != source_place:
            reasons.append(
                f"of the two {self.target.algorithm} optimizers, only one adds epsilon "
                f"{target_place or source_place}; their updates will differ where gradients are "
                "about as small as epsilon"
            )
        return [Caution(reason) for reason in reasons]


def _with_progress(group: Group, offered: list[Mapping[str, Any]]) -> Group:
    """Return a group with its settings, and with the source's running values."""
    saved = offered[0] if offered else {}
    # Lookahead's k and Adafactor's d are settings, and come without any of the others.
    keys = _PROGRESS & saved.keys()
    progress = {key: saved[key] for key in keys} if keys - {"k", "d"} else {}
    return Group(group.parameters, {**group.hyperparameters, **progress}) if progress else group


def _kind_by_role(optimizer: Optimizer, slot: str) -> Kind:
    role = role_of(optimizer, slot)
    if role in PENDING:
        return Kind.GRADIENT
    return Kind.MASTER if role == Role.MASTER else Kind.ACCUMULATOR


def _has_stepped(optimizer: Optimizer, slots: Mapping[str, Any]) -> bool:
    return any(_kind_by_role(optimizer, slot) is Kind.ACCUMULATOR for slot in slots)


def _is_position(parameter: str) -> bool:
    return parameter.startswith("#")


def _shape_conflicts(name: str, old: Any, new: Tensor) -> list[Conflict]:
    if not isinstance(old, Tensor) or old.shape == new.shape or old.size == new.size == 1:
        return []
    return [
        Conflict(f"{name!r} is {describe(old)} in the target, but {describe(new)} in the source")
    ]


def _shared_entries(index: TensorIndex, optimizer: str) -> dict[str, Entry]:
    """Return an optimizer's tensors besides its slots, by their path within it."""
    return {
        entry.name.removeprefix(f"optimizers/{optimizer}/"): entry
        for entry in index.of_optimizer(optimizer)
        if entry.part == "optimizer"
    }
