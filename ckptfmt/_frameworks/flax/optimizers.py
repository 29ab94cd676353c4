"""From the states of an optax chain to an Optimizer."""

from collections import Counter
from math import isclose
from typing import Any, NamedTuple

from ckptfmt._frameworks.flax.algorithms import (
    FIELDS,
    FLAG_SETTINGS,
    NUMBER_SETTINGS,
    OPTAX,
    checked_algorithm,
    role_of_field,
)
from ckptfmt._frameworks.flax.chains import GRADIENT_STEP, MINI_STEP, Chain, Field
from ckptfmt._frameworks.flax.paths import (
    Reference,
    count_in,
    is_under,
    leaves,
    storage_of,
    tensors,
    unboxed,
)
from ckptfmt._frameworks.flax.weights import Weights, mirrors, weight_name
from ckptfmt._model.counters import shared_counter
from ckptfmt._model.errors import quote_names
from ckptfmt._model.flat import Namer
from ckptfmt._model.optimizer import Binding, Group, Optimizer, position_name
from ckptfmt._model.options import assumption
from ckptfmt._model.roles import Role
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.tree import Path, path_text
from ckptfmt._model.variant import (
    ASSUMED_SETTINGS,
    FIXED_SLOTS,
    FRAMEWORK,
    INITIAL,
    SESSION_SETTINGS,
    UNEXPLAINED,
)
from ckptfmt._storage.assumptions import Assumptions

# A state may hold a hyperparameter rounded, even to bfloat16.
_ROUNDING = 0.01


class ParsedOptimizer(NamedTuple):
    """An optimizer that was read from a tree.

    Attributes:
        references: the path of each of its values in the tree → where the optimizer has it.
    """

    optimizer: Optimizer
    references: dict[Path, Reference]
    notes: list[str]


def read_optimizer(
    name: str, chain: Chain, weights: Weights, assumed: Assumptions
) -> ParsedOptimizer:
    """Make the optimizer that a checkpoint has under `name` out of a chain's states."""
    return _OptimizerReader(name, chain, weights).read(assumed)


def assumed_settings(assumed: Assumptions) -> dict[str, Any]:
    """Return what the user says that an optimizer was built with, which no tree tells."""
    numbers = {key: assumed.number(key) for key in NUMBER_SETTINGS}
    flags = {key: assumed.flag(key) for key in FLAG_SETTINGS}
    return {key: value for key, value in (numbers | flags).items() if value is not None}


class _OptimizerReader:
    """Reads one optimizer. Whatever turns out to be no slot, setting or step becomes shared."""

    def __init__(self, name: str, chain: Chain, weights: Weights) -> None:
        self._name = name
        self._chain = chain
        self._weights = weights
        self._owner = weights.owners.get(chain.root)
        self._references: dict[Path, Reference] = {}
        self._notes: list[str] = []
        self._others = dict(chain.others)
        self._fields: list[Field] = []
        for field in chain.fields:
            if self._is_per_parameter(field):
                self._fields.append(field)
            else:
                self._others.update(leaves(field.node, field.path))
        self._binding, self._parameters = self._bind()

    def read(self, assumed: Assumptions) -> ParsedOptimizer:
        field_names = {field.name for field in self._fields}
        algorithm = checked_algorithm(assumed.get("algorithm"), field_names, self._name)
        slots, roles = self._slots_and_roles(algorithm)
        groups = self._groups()
        step = self._step()

        variant: dict[str, Any] = {FRAMEWORK: OPTAX.name, FIXED_SLOTS: True}
        if not any(group.hyperparameters for group in groups):
            variant[SESSION_SETTINGS] = True
        settings = assumed_settings(assumed)
        if settings:
            variant[ASSUMED_SETTINGS] = list(settings)
            groups = self._with_assumed(groups, settings)
        if algorithm is None and slots:
            variant[UNEXPLAINED] = ["algorithm"]
            self._notes.append(
                f"optax doesn't record its algorithm; {assumption('algorithm')} gives it"
            )
        sums = [slot for slot, role in roles.items() if role == Role.SQUARED_SUM]
        if sums and "initial_accumulator_value" in settings:
            variant[INITIAL] = dict.fromkeys(sums, settings["initial_accumulator_value"])
        if self._binding != "recorded":
            self._notes.append(
                f"optimizer {self._name!r} is {self._binding}: the paths of its slots are not "
                "those of exactly one model in the file"
            )

        optimizer = Optimizer(
            algorithm=algorithm,
            variant=variant,
            groups=groups,
            step=step,
            slots=slots,
            roles=roles,
            shared=self._shared(step),
            binding=self._binding,
        )
        return ParsedOptimizer(optimizer, self._references, self._notes)

    def _is_per_parameter(self, field: Field) -> bool:
        if self._owner is None:
            return field.name in FIELDS
        base = self._owner.base
        are_weights = all(base + path in self._weights.names for path in tensors(field.node))
        return are_weights and mirrors(field, base, self._weights.arrays)

    def _bind(self) -> tuple[Binding, dict[Path, str]]:
        """Return the binding, and the parameter's name for each path within a field."""
        paths = dict.fromkeys(path for field in self._fields for path in tensors(field.node))
        if self._owner is not None:
            names = {path: self._weights.names[self._owner.base + path] for path in paths}
            return ("recorded" if self._owner.is_certain else "inferred"), names
        if paths and self._weights.names:
            return "unbound", {path: position_name(index) for index, path in enumerate(paths)}
        # The tree has an optimizer and no model, so the slots' paths are all there is to go by.
        namer = Namer()
        return "recorded", {path: namer.claim(weight_name(path) or "array") for path in paths}

    def _slots_and_roles(
        self, algorithm: str | None
    ) -> tuple[dict[str, dict[str, Any]], dict[str, str]]:
        fields = [(field, self._role(field, algorithm)) for field in self._fields]
        ambiguous = _ambiguous_names(fields)
        slots: dict[str, dict[str, Any]] = {name: {} for name in self._parameters.values()}
        roles: dict[str, str] = {}
        for field, role in fields:
            slot = self._path_within(field.path) if field.name in ambiguous else field.name
            if role is not None:
                roles[slot] = role.value
            for path, node in leaves(field.node):
                value_path, value = unboxed(field.path + path, node)
                if not isinstance(value, Tensor) or slot in slots[self._parameters[path]]:
                    self._others[value_path] = value
                    continue
                parameter = self._parameters[path]
                slots[parameter][slot] = value
                place = (self._name, parameter, slot)
                if role == Role.GRADIENT:  # Others drop a pending gradient where optax has zeros.
                    reference: Reference = ("pending", *place, value.dtype.value, value.shape)
                else:
                    reference = ("slot", *place)
                self._references[value_path] = reference
        return slots, roles

    def _role(self, field: Field, algorithm: str | None) -> Role | None:
        """Return a field's role, which the other fields of its state tell if they are all slots."""
        slot_keys = {other.name for other in self._fields if other.state is field.state}
        keys = set(map(str, field.state))
        if keys - {"count"} != slot_keys:
            keys = set()
        return role_of_field(field.name, keys, algorithm)

    def _groups(self) -> list[Group]:
        """Return a group for each branch of a multi_transform, or else one for all."""
        members = self._parameters_by_branch()
        settings: dict[Path, dict[str, Any]] = {branch: {} for branch in members}
        for path, (branch, node) in self._chain.settings.items():
            value_path, value = unboxed(path, node)
            key, number = str(path[-1]), _as_number(value)
            # A setting holds for the branches within its own.
            reached = [other for other in settings if is_under(other, [branch])] or [branch]
            is_taken = any(key in settings.get(other, ()) for other in reached)
            if number is None or is_taken:
                self._others.update(leaves(node, path))
                continue
            for other in reached:
                settings.setdefault(other, {})[key] = number
            group = list(settings).index(reached[0])
            self._references[value_path] = ("setting", self._name, group, key, *storage_of(value))
        return [Group(members.get(branch, ()), values) for branch, values in settings.items()]

    def _parameters_by_branch(self) -> dict[Path, list[str]]:
        """Give each parameter to the innermost branch that has slots for it."""
        if self._binding == "unbound":  # Positions must stay in order.
            return {(): list(self._parameters.values())}
        members: dict[Path, list[str]] = {}
        placed: set[str] = set()
        for field in sorted(self._fields, key=lambda field: -len(field.branch)):
            names = [self._parameters[path] for path in tensors(field.node)]
            unplaced = [name for name in names if name not in placed]
            if unplaced:
                members.setdefault(field.branch, []).extend(unplaced)
                placed.update(unplaced)
        return members

    def _with_assumed(self, groups: list[Group], settings: dict[str, Any]) -> list[Group]:
        """Add the assumed settings to each group. What the state itself holds comes first."""
        if not groups:
            return [Group((), settings)]
        differing = dict.fromkeys(
            key
            for group in groups
            for key, value in group.hyperparameters.items()
            if not isclose(value, settings.get(key, value), rel_tol=_ROUNDING)
        )
        if differing:
            self._notes.append(
                f"optimizer {self._name!r} holds its own {quote_names(differing)}, "
                "unlike those assumed"
            )
        return [Group(group.parameters, {**settings, **group.hyperparameters}) for group in groups]

    def _step(self) -> int | None:
        """Return the number of updates, by the counters that know it best."""
        counts = self._chain.counts
        states_with_slots = {field.path[:-1] for field in self._fields}
        paths = [path for path in counts if path[-1] == GRADIENT_STEP]
        if not paths:
            paths = [path for path in counts if path[:-1] in states_with_slots]
        if not paths:  # A schedule's count comes last, since it may have been moved.
            paths = list(counts)
        return shared_counter(count_in(counts[path]) for path in paths)

    def _shared(self, step: int | None) -> dict[str, Any]:
        """Return all that is left, less the counters that only repeat the step."""
        shared = {}
        namer = Namer()
        for path, node in (self._chain.counts | self._others).items():
            value_path, value = unboxed(path, node)
            is_count = path in self._chain.counts
            if is_count and count_in(value) == step:
                self._references[value_path] = ("count", self._name, *storage_of(value))
                continue
            if path[-1:] == (MINI_STEP,) and count_in(value) is not None:
                kind = "mini step"
            elif is_count:
                kind = "other count"
            else:
                kind = "shared"
            key = namer.claim(self._path_within(path))
            shared[key] = value
            self._references[value_path] = (kind, self._name, key, step)
        return shared

    def _path_within(self, path: Path) -> str:
        return path_text(path[len(self._chain.root) :])


def _ambiguous_names(fields: list[tuple[Field, Role | None]]) -> set[str]:
    """Return the fields' names that two links have for one parameter, or with two roles."""
    uses = Counter((field.name, path) for field, _ in fields for path in tensors(field.node))
    used_twice = {name for (name, _), count in uses.items() if count > 1}
    meanings = {(field.name, role) for field, role in fields}
    role_counts = Counter(name for name, _ in meanings)
    return used_twice | {name for name, count in role_counts.items() if count > 1}


def _as_number(value: Any) -> bool | int | float | None:
    """Return a scalar as a Python number; None for anything else."""
    if isinstance(value, Tensor):
        if value.ndim:
            return None
        value = value.numpy()
    if hasattr(value, "item"):
        value = value.item()
    return value if isinstance(value, int | float) else None
