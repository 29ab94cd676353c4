"""Assertions for your own tests."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ckptfmt._checks.inspect import brief
from ckptfmt._checks.validate import validate
from ckptfmt._files import io
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.compare import differences
from ckptfmt._model.errors import UsageError, printable
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.transform import contents
from ckptfmt._model.tree import path_text
from ckptfmt._storage.files import Location

__all__ = ["assert_exact_resume", "assert_same", "assert_valid"]


def assert_valid(source: Location | Checkpoint, **options: Any) -> None:
    """Assert that `ckptfmt.validate(source, **options)` passes, and list what it found if not."""
    __tracebackhide__ = True
    report = validate(source, **options)
    if not report.ok:
        found = (f"  {own.severity} [{own.id}] {own.message}" for own in report.findings)
        raise AssertionError("\n".join(map(printable, [f"{report.path} is not valid:", *found])))


def assert_same(expected: Location | Checkpoint, actual: Location | Checkpoint) -> None:
    """Assert that two checkpoints agree in every bit, and name the first place where they don't."""
    __tracebackhide__ = True
    if difference := _difference(expected, actual):
        raise AssertionError(difference)


def assert_exact_resume(
    train: Callable[[int, Path | None, Path], object], *, steps: int, stop_at: int
) -> None:
    """Assert that a run stopped at `stop_at` and resumed ends as one that never stopped.

    Args:
        train: `train(until, resume_from, save_to)` builds everything anew, restores from
            `resume_from` unless that is None, trains until step `until`, and saves.
    """
    __tracebackhide__ = True
    if not 0 < stop_at < steps:
        raise UsageError("stop_at must be above 0 and below steps, or nothing is tested")
    with tempfile.TemporaryDirectory() as folder:
        stopped, whole, resumed, empty = (Path(folder, f"{n}.ckptfmt") for n in "swre")
        # The whole run comes between, so that no global state is left as the stop had it.
        train(stop_at, None, stopped)
        train(steps, None, whole)
        train(steps, stopped, resumed)
        if difference := _difference(whole, resumed):
            train(steps, None, resumed)
            if unseeded := _difference(whole, resumed):
                raise AssertionError(f"two runs differ even without a stop: {unseeded}")
            raise AssertionError(f"resuming at step {stop_at} is not exact: {difference}")
        empty.touch()
        try:
            train(steps, empty, resumed)
        except Exception:  # The loop may read it with any library.
            return
        raise AssertionError("train doesn't read resume_from: it accepted an empty file")


def _difference(expected: Location | Checkpoint, actual: Location | Checkpoint) -> str | None:
    with io.opened(expected) as first, io.opened(actual) as second:
        ours, theirs = first.checkpoint, second.checkpoint
        found = list(differences(contents(ours), contents(theirs)))
        if not found:
            return None
        (path, a, b), others = found[0], {path_text(path[:2]) for path, _, _ in found[1:]}
        # A weight is the first symptom, but an entry of the state is more often the cause.
        state = sorted(name for name in others if name.startswith("state/"))
        also = f"; {len(found) - 1} more differ" if others else ""
        among = f", among them {', '.join(state[:5])}" if state else ""
        return printable(f"{path_text(path)} {_how(a, b)}{also}{among}")


def _how(a: Any, b: Any) -> str:
    arrays = all(isinstance(value, Tensor | np.ndarray) for value in (a, b))
    if arrays and (a.dtype, a.shape) == (b.dtype, b.shape) and np.asarray(a).dtype.kind not in "SU":
        with np.errstate(invalid="ignore"):
            gap = np.abs(np.asarray(a).astype(complex) - np.asarray(b).astype(complex))
        return f"differs by up to {gap.max():.3g}"
    return f"should be {brief(a)}, but is {brief(b)}"
