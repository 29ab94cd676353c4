"""Checking a reset by running the graph that it would make."""

import os
from collections.abc import Iterable, Sequence
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from ckptfmt._model.dtypes import Array, from_numpy
from ckptfmt._model.errors import quote_names
from ckptfmt._model.findings import Conflict, Doubt, Finding, Note, Remedy, Unproven
from ckptfmt._model.tensor import Tensor
from ckptfmt._reset.samples import CheckLike, sample_of, tolerance_for
from ckptfmt._reset.target import Plan, Target
from ckptfmt.converters.onnx.runtime import Session

# Models mask scores with numbers at least this large, which say nothing of the others' scale.
_MASK = 1e4
# The scale of an output that should be all zeros.
_SCALE_OF_ZEROS = 1e-2
_REMEDY = Remedy(
    "if the expected outputs are from these very weights, in evaluation mode, export again"
)


def checked(
    target: Target, plan: Plan, check: CheckLike, findings: Sequence[Finding]
) -> list[Finding]:
    """Run a plan's graph, and return the findings with what that showed."""
    with TemporaryDirectory(prefix="ckptfmt-", ignore_cleanup_errors=True) as folder:
        path = os.path.join(folder, "graph.onnx")
        target.write_graph(plan, path)
        session = Session(path)
        sample = sample_of(check, session.inputs, session.outputs)
        actual = session.run(sample.inputs, list(sample.outputs))

    tolerance = sample.tolerance
    if tolerance is None:
        tolerance = _tolerance(plan.result.weights.values(), sample.outputs.values())
    conflicts = [
        Conflict(f"The check failed: the output {name!r} {difference}", (_REMEDY,))
        for name, expected in sample.outputs.items()
        if (difference := _difference(actual[name], expected, tolerance))
    ]
    if not conflicts and not any(map(_shows_something, sample.outputs.values())):
        remedy = Remedy("check with inputs for which the outputs depend on the weights")
        conflicts = [Conflict("The check shows nothing: it expects only zeros or NaNs", (remedy,))]
    if conflicts:
        return [*_unsettled(findings), *conflicts]
    note = f"the check passed for {quote_names(list(sample.outputs))}"
    known = sample.outputs | sample.inputs
    if unchecked := [name for name in session.outputs if name not in known]:
        return [
            *_unsettled(findings),
            Note(f"{note}; it has no values for {quote_names(unchecked)}"),
        ]
    # A label or an index can be right by luck.
    if any(expected.dtype.kind != "f" for expected in sample.outputs.values()):
        findings = _unsettled(findings)
    settled = (Unproven, Doubt)
    return [*(finding for finding in findings if not isinstance(finding, settled)), Note(note)]


def _unsettled(findings: Sequence[Finding]) -> list[Finding]:
    """Turn the doubts into plain conflicts, for which a check is no longer offered."""
    return [
        Conflict(each.reason, each.remedies, each.explains_leftovers)
        if isinstance(each, Doubt)
        else each
        for each in findings
    ]


def _shows_something(expected: Array) -> bool:
    """Tell whether an output has an element that wrong weights would be unlikely to give."""
    if expected.dtype.kind == "f":
        return bool(expected[np.isfinite(expected)].any())
    return expected.size > 0


def _tolerance(weights: Iterable[Tensor], outputs: Iterable[Array]) -> float:
    """Return the tolerance for the narrowest dtype that the graph computes in."""
    dtypes = [weight.dtype for weight in weights if weight.ndim > 1]
    return tolerance_for([*dtypes, *(from_numpy(output.dtype) for output in outputs)])


def _difference(actual: Any, expected: Array, tolerance: float) -> str | None:
    """Say how an output differs from what was expected; None if they agree."""
    if not isinstance(actual, np.ndarray):
        return "is no tensor, so it can't be compared"
    if actual.shape != expected.shape:
        return f"has the shape {list(actual.shape)}, not {list(expected.shape)}"
    if actual.dtype.kind != "f" or expected.dtype.kind not in "fiub":
        wrong = np.count_nonzero(actual.astype(object) != expected.astype(object))
        return f"differs in {wrong} of {actual.size} elements" if wrong else None
    actual, expected = actual.astype(np.float64).ravel(), expected.astype(np.float64).ravel()
    is_nan = np.isnan(expected)
    if wrong := np.count_nonzero(np.isnan(actual) != is_nan):
        return f"is NaN, or is expected to be but isn't, in {wrong} of {actual.size} elements"
    actual, expected = actual[~is_nan], expected[~is_nan]
    sizes = np.where(np.isfinite(expected), np.abs(expected), 0)
    is_mask = (sizes >= _MASK) & (expected < 0)
    scale = sizes[~is_mask].max(initial=0) or _SCALE_OF_ZEROS
    allowed = tolerance * np.maximum(sizes, scale)
    with np.errstate(invalid="ignore"):  # Equal infinities agree.
        errors = np.where(actual == expected, 0, np.abs(actual - expected))
    if (errors <= allowed).all():
        return None
    worst = np.argmax(errors - allowed)
    return f"is off by {errors[worst]:.2g}, where rounding explains {allowed[worst]:.2g}"
