"""Comparing two checkpoints, whatever their formats."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ckptfmt._checks.inspect import brief
from ckptfmt._files import io
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.compare import ABSENT, differences
from ckptfmt._model.dtypes import Array
from ckptfmt._model.errors import UsageError
from ckptfmt._model.report import Report
from ckptfmt._model.statistics import runs
from ckptfmt._model.tensor import Tensor, describe
from ckptfmt._model.transform import contents
from ckptfmt._model.tree import Path, path_text, walk
from ckptfmt._storage.assumptions import Assumptions
from ckptfmt._storage.files import Location


@dataclass(frozen=True)
class Changed:
    """`max_error` is None where a value is finite on one side only."""

    name: str
    max_error: float | None
    count: int
    size: int


@dataclass(frozen=True)
class Differing:
    name: str
    a: str
    b: str


@dataclass(frozen=True, kw_only=True)
class DiffReport(Report):
    """Tensors go by their flat names. `equal`, and the report's truth value, say that all is alike.

    Attributes:
        added, removed: the tensors that only the second has, and only the first.
        reshaped: those of another shape or, in an exact comparison, dtype.
        values: the hyperparameters, counters and entries of the state that differ.
        notes: differences that change no value.
    """

    equal: bool
    added: list[str]
    removed: list[str]
    reshaped: list[Differing]
    changed: list[Changed]
    values: list[Differing]
    notes: list[str]

    def __bool__(self) -> bool:
        return self.equal


def diff(
    a: Location | Checkpoint,
    b: Location | Checkpoint,
    *,
    rtol: float = 0.0,
    atol: float = 0.0,
    weights_only: bool = False,
    ignore_manifest: bool = False,
    assume: io.Assume = None,
) -> DiffReport:
    """Compare exactly, with NaN equal to NaN; or floats within `atol + rtol * abs(a)`."""
    if not (rtol >= 0 and atol >= 0):
        raise UsageError("a tolerance must be at least 0")
    options: dict[str, Any] = {"ignore_manifest": ignore_manifest, "assume": Assumptions(assume)}
    with io.opened(a, **options) as read_a, io.opened(b, **options) as read_b:
        first, second = read_a.checkpoint, read_b.checkpoint
        options["assume"].check_all_used()
        comparison = _Comparison(rtol, atol)
        parts = ["weights"] if weights_only else ["weights", "optimizers", "step", "epoch", "state"]
        one, other = ({p: tree[p] for p in parts} for tree in map(contents, (first, second)))
        for path, ours, theirs in differences(one, other):
            comparison.add(path, ours, theirs)
    found = {
        name: getattr(comparison, name)
        for name in ("added", "removed", "reshaped", "changed", "values")
    }
    notes = ["they tie different weights"] if _ties(first) != _ties(second) else []
    return DiffReport(equal=not any(found.values()), notes=notes, **found)


def _ties(checkpoint: Checkpoint) -> set[frozenset[str]]:
    return {frozenset(pair) for pair in checkpoint.aliases.items()}


def _name(path: Path) -> str:
    if path[0] == "weights":
        return path_text(path[1:])
    if path[0] == "optimizers" and path[2:3] == ("slots",):
        return path_text((*path[:2], *path[3:]))
    return path_text(path)


class _Comparison:
    def __init__(self, rtol: float, atol: float) -> None:
        self._rtol, self._atol, self._is_exact = rtol, atol, not (rtol or atol)
        self.added: list[str] = []
        self.removed: list[str] = []
        self.reshaped: list[Differing] = []
        self.changed: list[Changed] = []
        self.values: list[Differing] = []

    def add(self, path: Path, a: Any, b: Any) -> None:
        """Two values that are not the same in type and bits."""
        ours, theirs = _as_tensor(a), _as_tensor(b)
        if ours and theirs:
            self._tensors(_name(path), ours, theirs)
            return
        if a is ABSENT or b is ABSENT:
            listed, whole = (self.added, b) if a is ABSENT else (self.removed, a)
            leaves = list(walk(whole, path))
            listed += [_name(own) for own, leaf in leaves if type(leaf) is Tensor]
            if type(whole) is Tensor:
                return
        elif type(a) is type(b) is float and not self._differs(np.array(a), np.array(b)):
            return
        self.values.append(Differing(_name(path), brief(a), brief(b)))

    def _tensors(self, name: str, a: Tensor, b: Tensor) -> None:
        are_comparable = a.dtype == b.dtype or (not self._is_exact and a.dtype.kind == b.dtype.kind)
        if a.shape != b.shape or not are_comparable:
            self.reshaped.append(Differing(name, describe(a), describe(b)))
            return
        count, worst = 0, 0.0
        for ours, theirs in zip(runs(a), runs(b), strict=True):
            differs = self._differs(ours, theirs)
            if differs.any():
                count += int(differs.sum())
                gaps = _gap(ours[differs], theirs[differs])
                worst = max(worst, float(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max()))
        if count:
            self.changed.append(Changed(name, worst if np.isfinite(worst) else None, count, a.size))

    def _differs(self, a: Array, b: Array) -> Array:
        with np.errstate(all="ignore"):
            same = a == b
            if a.dtype.kind == "f" and self._is_exact:
                same &= np.signbit(a) == np.signbit(b)
            elif a.dtype.kind in "fc":
                same |= np.isfinite(a) & (_gap(a, b) <= self._atol + self._rtol * np.abs(a))
            return np.asarray(~(same | ((a != a) & (b != b))))


def _gap(a: Array, b: Array) -> Array:
    with np.errstate(all="ignore"):
        if a.dtype.kind in "fc":
            return np.asarray(np.abs(a.astype(np.result_type(a, float)) - b))
        # As floats, two large integers could look equal.
        high, low = np.maximum(a, b).astype(np.uint64), np.minimum(a, b).astype(np.uint64)
        return np.asarray((high - low).astype(float))


def _as_tensor(value: Any) -> Tensor | None:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc" and value.itemsize <= 8:
        return Tensor(value)
    return value if type(value) is Tensor else None
