"""`diff`: the differences between two checkpoints, whatever their formats."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ckptfmt._checks import documents
from ckptfmt._checks.inspect import brief
from ckptfmt._checks.movement import PARTS, Movement, Part, typical_rms
from ckptfmt._files import io
from ckptfmt._files.convert import rule_applier
from ckptfmt._frameworks.buffers import is_buffer
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.compare import ABSENT, Difference, differences
from ckptfmt._model.dtypes import Array
from ckptfmt._model.errors import UsageError, quote_names
from ckptfmt._model.report import Report
from ckptfmt._model.roles import PENDING, Role, role_of
from ckptfmt._model.statistics import runs
from ckptfmt._model.tensor import Tensor, describe
from ckptfmt._model.transform import contents
from ckptfmt._model.tree import Path, path_text, walk
from ckptfmt._storage.assumptions import Assumptions
from ckptfmt._storage.files import Location, name_of
from ckptfmt._storage.format import ReadResult

if TYPE_CHECKING:
    from ckptfmt._rules.files import RulesLike

# Ties are not among them: they change no value, and some formats can't keep them.
_ALL_PARTS = ("weights", "optimizers", "step", "epoch", "state")


@dataclass(frozen=True)
class Changed:
    """A tensor of which `count` values differ, of its `size`.

    `max_error` is None where a value is finite on one side only.
    """

    name: str
    max_error: float | None
    count: int
    size: int


@dataclass(frozen=True)
class Ranked:
    """How much a changed tensor has changed.

    Attributes:
        relative: the norm of the change over the norm in the first checkpoint.
        non_finite: how many values have turned NaN or infinite. `relative` leaves them out.
    """

    name: str
    part: Part
    relative: float
    non_finite: int


@dataclass(frozen=True)
class Differing:
    """Something that differs, in a few words for each side."""

    name: str
    a: str
    b: str


@dataclass(frozen=True, kw_only=True)
class DiffReport(Report):
    """What `diff` found. `equal`, and the report's truth value, say that all is alike.

    Tensors go by their flat names.

    Attributes:
        added, removed: the tensors that only the second has, and only the first.
        reshaped: those of another shape or, in an exact comparison, dtype.
        changed: those with other values: the weights, then the buffers, slots and others, each
            with the largest relative change first.
        ranking: that change, for each of `changed`.
        values: all else that differs: hyperparameters, the roles of slots, the variant of an
            algorithm, counters and entries of the state.
        notes: what the readers assumed, and differences that change no value.
    """

    equal: bool
    added: list[str]
    removed: list[str]
    reshaped: list[Differing]
    changed: list[Changed]
    values: list[Differing]
    notes: list[str]
    ranking: list[Ranked] = field(default_factory=list)

    def __bool__(self) -> bool:
        return self.equal


def diff(
    a: Location | Checkpoint,
    b: Location | Checkpoint,
    *,
    rtol: float = 0.0,
    atol: float = 0.0,
    weights_only: bool = False,
    rules: RulesLike = None,
    ignore_manifest: bool = False,
    assume: io.Assume = None,
) -> DiffReport:
    """Compare exactly, with NaN equal to NaN; or floats within `atol + rtol * abs(a)`.

    Args:
        rules: applied to `a` first, so that a renamed model can be compared.
    """
    if not (rtol >= 0 and atol >= 0):
        raise UsageError("a tolerance must be at least 0")
    parts = ("weights",) if weights_only else _ALL_PARTS
    assumed = Assumptions(assume)
    apply_rules = rule_applier(rules)
    with (
        io.opened(a, ignore_manifest=ignore_manifest, assume=assumed) as read_a,
        io.opened(b, ignore_manifest=ignore_manifest, assume=assumed) as read_b,
    ):
        assumed.check_all_used()
        outcome = apply_rules(read_a.checkpoint)
        comparison = _Comparison(rtol, atol, (outcome.checkpoint, read_b.checkpoint))
        tree_a = _tree_of(outcome.checkpoint, parts)
        tree_b = _tree_of(read_b.checkpoint, parts)
        for path, value_a, value_b in differences(tree_a, tree_b):
            comparison.add(path, value_a, value_b)
    notes = [*named_notes(a, read_a), *named_notes(b, read_b)]
    if outcome.dropped:
        notes.append(f"the rules drop {quote_names(outcome.dropped)}")
    if outcome.stranded and not weights_only:
        notes.append(f"{quote_names(outcome.stranded)} cannot follow their weights by the rules")
    if _ties(outcome.checkpoint) != _ties(read_b.checkpoint):
        notes.append("they tie different weights")
    return comparison.report(notes)


def named_notes(source: Location | Checkpoint, read: ReadResult) -> list[str]:
    """Return a reader's notes, each after the name of its file, for a report on several files."""
    if isinstance(source, Checkpoint):
        return []
    return [f"{name_of(source)}: {note}" for note in read.notes]


def _tree_of(checkpoint: Checkpoint, parts: tuple[str, ...]) -> dict[str, Any]:
    tree = contents(checkpoint)
    return {part: tree[part] for part in parts}


def _ties(checkpoint: Checkpoint) -> set[frozenset[str]]:
    return {frozenset(pair) for pair in checkpoint.aliases.items()}


def _flat_name(path: Path) -> str:
    """Return the name for a path in the `contents`: a weight's or a slot's is its flat name."""
    if path[0] == "weights":
        return path_text(path[1:])
    if path[0] == "optimizers" and path[2:3] == ("slots",):
        return path_text((*path[:2], *path[3:]))
    return path_text(path)


class _Moved(NamedTuple):
    changed: Changed
    part: Part
    movement: Movement


def _ranked(tensors: list[_Moved]) -> list[tuple[Changed, Ranked]]:
    """Sort tensors of one part: first by the share that has turned non-finite, then by change."""
    typical = typical_rms(tensor.movement for tensor in tensors)
    pairs = [
        (changed, Ranked(changed.name, part, movement.relative(typical), movement.non_finite))
        for changed, part, movement in tensors
    ]
    return sorted(pairs, key=lambda pair: (-pair[1].non_finite / pair[0].size, -pair[1].relative))


def _differing_keys(path: Path, a: Any, b: Any) -> list[Difference]:
    """Return the differences within two JSON documents; none if the values are no such things."""
    if path[0] != "state":
        return []
    parsed_a, parsed_b = documents.parsed(path[-1], a), documents.parsed(path[-1], b)
    if parsed_a is None or parsed_b is None:
        return []
    try:
        return list(differences(parsed_a, parsed_b, path))
    except RecursionError:
        return []


class _Comparison:
    """The differences that lie outside a tolerance, sorted into the lists of a report."""

    def __init__(self, rtol: float, atol: float, sides: tuple[Checkpoint, Checkpoint]) -> None:
        self._sides = sides
        self._rtol = rtol
        self._atol = atol
        self._is_exact = rtol == 0 and atol == 0
        self._added: list[str] = []
        self._removed: list[str] = []
        self._reshaped: list[Differing] = []
        self._changed: list[_Moved] = []
        self._values: list[Differing] = []

    def report(self, notes: list[str]) -> DiffReport:
        lists = (self._added, self._removed, self._reshaped, self._changed, self._values)
        pairs = []
        for part in PARTS:
            pairs += _ranked([tensor for tensor in self._changed if tensor.part == part])
        return DiffReport(
            equal=not any(lists),
            added=self._added,
            removed=self._removed,
            reshaped=self._reshaped,
            changed=[changed for changed, _ in pairs],
            ranking=[ranked for _, ranked in pairs],
            values=self._values,
            notes=notes,
        )

    def add(self, path: Path, a: Any, b: Any) -> None:
        """Judge two values that are not the same in type and bits."""
        tensor_a, tensor_b = _as_tensor(a), _as_tensor(b)
        if keys := _differing_keys(path, a, b):
            for key in keys:
                self.add(*key)
        elif tensor_a is not None and tensor_b is not None:
            self._add_tensors(path, tensor_a, tensor_b)
        elif a is ABSENT:
            self._added += _tensor_names(b, path)
            if type(b) is not Tensor:
                self._add_values(path, a, b)
        elif b is ABSENT:
            self._removed += _tensor_names(a, path)
            if type(a) is not Tensor:
                self._add_values(path, a, b)
        elif type(a) is float and type(b) is float:
            if self._differ(np.array(a), np.array(b)):
                self._add_values(path, a, b)
        else:
            self._add_values(path, a, b)

    def _add_values(self, path: Path, a: Any, b: Any) -> None:
        self._values.append(Differing(_flat_name(path), brief(a), brief(b)))

    def _part_of(self, path: Path) -> Part:
        if path[0] == "weights":
            is_trained = not any(is_buffer(side, path[1]) for side in self._sides)
            return "weight" if is_trained else "buffer"
        if path[0] == "optimizers" and path[2] == "slots":
            role = role_of(self._sides[0].optimizers[path[1]], path[4])
            return "state" if role == Role.STEP or role in PENDING else "slot"
        return "state"

    def _add_tensors(self, path: Path, a: Tensor, b: Tensor) -> None:
        name = _flat_name(path)
        are_comparable = a.dtype == b.dtype or (not self._is_exact and a.dtype.kind == b.dtype.kind)
        if a.shape != b.shape or not are_comparable:
            self._reshaped.append(Differing(name, describe(a), describe(b)))
            # A fine-tune that was saved in half precision is still to be ranked.
            if a.shape != b.shape or not a.dtype.kind == b.dtype.kind == "float":
                return
        count = 0
        max_error = 0.0
        movement = Movement()
        for run_a, run_b in zip(runs(a), runs(b), strict=True):
            movement.add(run_a, run_b)
            differ = self._differ(run_a, run_b)
            if differ.any():
                count += int(differ.sum())
                errors = _distance(run_a[differ], run_b[differ])
                errors = np.nan_to_num(errors, nan=np.inf, posinf=np.inf)
                max_error = max(max_error, float(errors.max()))
        if count:
            finite_error = max_error if np.isfinite(max_error) else None
            changed = Changed(name, finite_error, count, a.size)
            self._changed.append(_Moved(changed, self._part_of(path), movement))

    def _differ(self, a: Array, b: Array) -> Array:
        """Tell for each pair of elements whether they differ by more than the tolerance."""
        with np.errstate(all="ignore"):
            alike = a == b
            if a.dtype.kind == "f" and self._is_exact:
                alike &= np.signbit(a) == np.signbit(b)
            elif a.dtype.kind in "fc":
                alike |= np.isfinite(a) & (_distance(a, b) <= self._atol + self._rtol * np.abs(a))
            both_nan = (a != a) & (b != b)
            return np.asarray(~(alike | both_nan))


def _distance(a: Array, b: Array) -> Array:
    """Return the absolute difference of each pair of elements, as a float."""
    with np.errstate(all="ignore"):
        if a.dtype.kind in "fc":
            return np.asarray(np.abs(a.astype(np.result_type(a, float)) - b))
        # As floats, two large integers could look equal.
        high = np.maximum(a, b).astype(np.uint64)
        low = np.minimum(a, b).astype(np.uint64)
        return np.asarray((high - low).astype(float))


def _tensor_names(tree: Any, path: Path) -> list[str]:
    return [_flat_name(at) for at, value in walk(tree, path) if type(value) is Tensor]


def _as_tensor(value: Any) -> Tensor | None:
    """Return a tensor, or a NumPy array of numbers as one; None for any other value."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc" and value.itemsize <= 8:
        return Tensor(value)
    return value if type(value) is Tensor else None
