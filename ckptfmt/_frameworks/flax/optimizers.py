"""From optax's states to an Optimizer."""

from collections import Counter
from collections.abc import Callable
from math import isclose
from typing import Any, Protocol

from ckptfmt._frameworks.flax.algorithms import FIELDS, checked_algorithm, role_of_field
from ckptfmt._frameworks.flax.chains import Chain, Field
from ckptfmt._frameworks.flax.paths import (
    Reference,
    count_in,
    leaves,
    storage_of,
    tensors,
    unboxed,
)
from ckptfmt._frameworks.flax.settings import ASSUMED, assumed_settings
from ckptfmt._frameworks.flax.weights import Weights, weight_name
from ckptfmt._model.counters import shared_counter
from ckptfmt._model.errors import quote_names
from ckptfmt._model.flat import Namer
from ckptfmt._model.optimizer import Binding, Group, Optimizer, position_name
from ckptfmt._model.roles import Role
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.tree import Path, path_text
from ckptfmt._model.variant import FIXED_SLOTS, INITIAL, SESSION_SETTINGS, UNEXPLAINED
from ckptfmt._storage.assumptions import Assumptions

FRAMEWORK = "optax"


class TreeSource(Protocol):
    """A file, or a live run."""

    @property
    def assumed(self) -> Assumptions: ...

    def note(self, text: str) -> None: ...


class OptimizerReader:
    """Reads one optimizer, and adds where each of its values was to `references`."""

    def __init__(
        self, name: str, chain: Chain, weights: Weights, references: dict[Path, Reference]
    ) -> None:
        self._name, self._chain, self._references = name, chain, references
        self._weights, self._owner = weights, weights.owners.get(chain.root)
        self._others = dict(chain.others)
        self._fields: list[Field] = []
        for field in chain.fields:
            if self._is_per_parameter(field):
                self._fields.append(field)
            else:
                self._others |= leaves(field.node, field.path)
        self._binding, self._parameters = self._bind()

    def read(self, source: TreeSource) -> Optimizer:
        fields = {field.name for field in self._fields}
        algorithm = checked_algorithm(source.assumed.get("algorithm"), fields, self._name)
        slots, roles = self._slots(algorithm)
        groups, step = self._groups(), self._step()
        variant: dict[str, Any] = {"framework": FRAMEWORK, FIXED_SLOTS: True}
        if not any(group.hyperparameters for group in groups):
            variant[SESSION_SETTINGS] = True
        if settings := assumed_settings(source.assumed):
            variant[ASSUMED] = list(settings)
            groups = self._with_assumed(groups, settings, source.note)
        if algorithm is None and slots:
            variant[UNEXPLAINED] = ["algorithm"]
            source.note("optax doesn't record its algorithm; --assume algorithm=... gives it")
        sums = [slot for slot, role in roles.items() if role == Role.SQUARED_SUM]
        if sums and (start := settings.get("initial_accumulator_value")) is not None:
            variant[INITIAL] = dict.fromkeys(sums, start)
        if self._binding != "recorded":
            source.note(
                f"optimizer {self._name!r} is {self._binding}: the paths of its slots are not "
                "those of exactly one model in the file"
            )
        return Optimizer(
            algorithm=algorithm,
            variant=variant,
            groups=groups,
            step=step,
            slots=slots,
            roles=roles,
            shared=self._shared(step),
            binding=self._binding,
        )

    def _is_per_parameter(self, field: Field) -> bool:
        if self._owner is None:
            return field.name in FIELDS
        base = self._owner.base
        are_weights = all(base + path in self._weights.names for path in tensors(field.node))
        return are_weights and self._weights.mirrors(field, base)

    def _bind(self) -> tuple[Binding, dict[Path, str]]:
        paths = dict.fromkeys(path for field in self._fields for path in tensors(field.node))
        if self._owner is not None:
            names = {path: self._weights.names[self._owner.base + path] for path in paths}
            return "recorded" if self._owner.is_certain else "inferred", names
        if paths and self._weights.names:
            return "unbound", {path: position_name(at) for at, path in enumerate(paths)}
        namer = Namer()
        return "recorded", {path: namer.claim(weight_name(path) or "array") for path in paths}

    def _slots(self, algorithm: str | None) -> tuple[dict[str, dict[str, Any]], dict[str, str]]:
        meanings = [self._role(field, algorithm) for field in self._fields]
        uses = Counter((f.name, path) for f in self._fields for path in tensors(f.node))
        meant = {(field.name, role) for field, role in zip(self._fields, meanings, strict=True)}
        kinds = Counter(name for name, _ in meant)
        # A field's name serves, unless two links have it for one parameter or mean two things.
        ambiguous = {name for (name, _), n in uses.items() if n > 1}
        ambiguous |= {name for name, n in kinds.items() if n > 1}
        slots: dict[str, dict[str, Any]] = {name: {} for name in self._parameters.values()}
        roles: dict[str, str] = {}
        for field, role in zip(self._fields, meanings, strict=True):
            slot = self._within(field.path) if field.name in ambiguous else field.name
            if role is not None:
                roles[slot] = role.value
            for path, node in leaves(field.node):
                at, value = unboxed(field.path + path, node)
                if not isinstance(value, Tensor) or slot in slots[self._parameters[path]]:
                    self._others[at] = value
                    continue
                parameter = self._parameters[path]
                slots[parameter][slot] = value
                reference: Reference = ("slot", self._name, parameter, slot)
                if role == Role.GRADIENT:  # Others drop a pending gradient where optax has zeros.
                    reference = ("pending", *reference[1:], value.dtype.value, value.shape)
                self._references[at] = reference
        return slots, roles

    def _role(self, field: Field, algorithm: str | None) -> Role | None:
        mirrored = {other.name for other in self._fields if other.state is field.state}
        keys = set(map(str, field.state))
        is_whole = keys - {"count"} == mirrored
        return role_of_field(field.name, keys if is_whole else set(), algorithm)

    def _groups(self) -> list[Group]:
        """One for each branch of a multi_transform."""
        members: dict[Path, list[str]] = {}
        placed: set[str] = set()
        for field in sorted(self._fields, key=lambda field: -len(field.branch)):
            names = [self._parameters[path] for path in tensors(field.node)]
            if names := [name for name in names if name not in placed]:
                members.setdefault(field.branch, []).extend(names)
                placed.update(names)
        if self._binding == "unbound":  # Positions must stay in order.
            members = {(): list(self._parameters.values())}
        settings: dict[Path, dict[str, Any]] = {branch: {} for branch in members}
        for path, (branch, node) in self._chain.settings.items():
            at, value = unboxed(path, node)
            key, number = str(path[-1]), _number(value)
            reached = [b for b in settings if b[: len(branch)] == branch] or [branch]
            if number is None or any(key in settings.get(b, ()) for b in reached):
                self._others |= leaves(node, path)
                continue
            for own in reached:
                settings.setdefault(own, {})[key] = number
            group = list(settings).index(reached[0])
            self._references[at] = ("setting", self._name, group, key, *storage_of(value))
        return [Group(members.get(branch, ()), own) for branch, own in settings.items()]

    def _with_assumed(
        self, groups: list[Group], settings: dict[str, Any], note: Callable[[str], None]
    ) -> list[Group]:
        """What the state itself holds comes first. It may be rounded, even to bfloat16."""
        held = [item for group in groups for item in group.hyperparameters.items()]
        if differing := {
            k: None for k, v in held if not isclose(v, settings.get(k, v), rel_tol=0.01)
        }:
            note(
                f"optimizer {self._name!r} holds its own {quote_names(differing)}, unlike those assumed"
            )
        merged = [
            Group(group.parameters, {**settings, **group.hyperparameters}) for group in groups
        ]
        return merged or [Group((), settings)]

    def _step(self) -> int | None:
        """MultiSteps knows best, then a link with slots. A schedule's count may have been moved."""
        counts, states = self._chain.counts, {field.path[:-1] for field in self._fields}
        paths = (
            [path for path in counts if path[-1] == "gradient_step"]
            or [path for path in counts if path[:-1] in states]
            or list(counts)
        )
        return shared_counter(count_in(counts[path]) for path in paths)

    def _shared(self, step: int | None) -> dict[str, Any]:
        shared, namer = {}, Namer()
        for path, node in (self._chain.counts | self._others).items():
            at, value = unboxed(path, node)
            if path in self._chain.counts and count_in(value) == step:
                self._references[at] = ("count", self._name, *storage_of(value))
                continue
            key = namer.claim(self._within(path))
            shared[key] = value
            kind = "other count" if path in self._chain.counts else "shared"
            if path[-1:] == ("mini_step",) and count_in(value) is not None:
                kind = "mini step"
            self._references[at] = (kind, self._name, key, step)
        return shared

    def _within(self, path: Path) -> str:
        return path_text(path[len(self._chain.root) :])


def _number(value: Any) -> bool | int | float | None:
    if isinstance(value, Tensor):
        value = None if value.ndim else value.numpy()
    number = value.item() if hasattr(value, "item") else value
    return number if isinstance(number, int | float) else None
