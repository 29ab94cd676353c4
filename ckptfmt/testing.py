"""Assertions for your own tests."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ckptfmt._checks.diff import named_notes
from ckptfmt._checks.inspect import brief
from ckptfmt._checks.validate import validate
from ckptfmt._files import io
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.compare import differences
from ckptfmt._model.errors import UsageError, printable
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.transform import contents
from ckptfmt._model.tree import Path as TreePath
from ckptfmt._model.tree import path_text
from ckptfmt._storage.files import Location

__all__ = ["assert_exact_resume", "assert_same", "assert_valid"]

_MOST_STATE_NAMES = 5


def assert_valid(source: Location | Checkpoint, **options: Any) -> None:
    """Assert that `ckptfmt.validate(source, **options)` passes, and list what it found if not."""
    __tracebackhide__ = True
    report = validate(source, **options)
    if not report.ok:
        lines = [f"{report.path} is not valid:"]
        for finding in report.findings:
            lines.append(f"  {finding.severity} [{finding.id}] {finding.message}")
        raise AssertionError(_with_notes(lines, report.notes))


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
        stopped = Path(folder, "stopped.ckptfmt")
        whole = Path(folder, "whole.ckptfmt")
        resumed = Path(folder, "resumed.ckptfmt")
        # The whole run comes between, so that no global state is left as the stop had it.
        train(stop_at, None, stopped)
        train(steps, None, whole)
        train(steps, stopped, resumed)
        if difference := _difference(whole, resumed):
            train(steps, None, resumed)
            if unseeded := _difference(whole, resumed):
                raise AssertionError(f"two runs differ even without a stop: {unseeded}")
            raise AssertionError(f"resuming at step {stop_at} is not exact: {difference}")
        empty = Path(folder, "empty.ckptfmt")
        empty.touch()
        try:
            train(steps, empty, resumed)
        except Exception:  # The loop may read it with any library.
            return
        raise AssertionError("train doesn't read resume_from: it accepted an empty file")


def _difference(expected: Location | Checkpoint, actual: Location | Checkpoint) -> str | None:
    """Say where two checkpoints first differ, and how many more places do; None if none does."""
    with io.opened(expected) as read_expected, io.opened(actual) as read_actual:
        places = list(
            differences(contents(read_expected.checkpoint), contents(read_actual.checkpoint))
        )
        if not places:
            return None
        path, expected_value, actual_value = places[0]
        message = f"{path_text(path)} {_how_they_differ(expected_value, actual_value)}"
    if len(places) > 1:
        message += f"; {_further_differences([path for path, _, _ in places[1:]])}"
    notes = [*named_notes(expected, read_expected), *named_notes(actual, read_actual)]
    return _with_notes([message], notes)


def _how_they_differ(expected: Any, actual: Any) -> str:
    are_numbers = _holds_numbers(expected) and _holds_numbers(actual)
    if are_numbers and expected.dtype == actual.dtype and expected.shape == actual.shape:
        with np.errstate(invalid="ignore"):
            gaps = np.abs(np.asarray(expected).astype(complex) - np.asarray(actual).astype(complex))
        return f"differs by up to {gaps.max():.3g}"
    return f"should be {brief(expected)}, but is {brief(actual)}"


def _holds_numbers(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return np.can_cast(value.dtype, complex)
    return isinstance(value, Tensor)


def _further_differences(paths: list[TreePath]) -> str:
    """Count the places that differ after the first, and name those that are in the state."""
    message = f"{len(paths)} more differ"
    # A weight is the first symptom, but an entry of the state is more often the cause.
    state_names = sorted({path_text(path[:2]) for path in paths if path[0] == "state"})
    if state_names:
        message += f", among them {', '.join(state_names[:_MOST_STATE_NAMES])}"
    return message


def _with_notes(lines: list[str], notes: list[str]) -> str:
    """Return a failure's message. The readers' notes tell which save a run's folder stood for."""
    lines = [*lines, *(f"  note: {note}" for note in notes)]
    return "\n".join(map(printable, lines))
