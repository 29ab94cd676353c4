"""`validate`: every check, and all their findings at once."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ckptfmt._checks.container_checks import check_container
from ckptfmt._checks.findings import Finding, finding, finding_of_error
from ckptfmt._checks.resume_checks import check_resumable
from ckptfmt._checks.schema import Schema
from ckptfmt._checks.schema_checks import check_schema
from ckptfmt._checks.schema_reader import read_schema
from ckptfmt._checks.value_checks import Reader, check_optimizers, check_tensors
from ckptfmt._files import io, registry
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import CheckpointError, RefusedError, UsageError
from ckptfmt._model.options import option
from ckptfmt._model.report import Progress, Report, counting
from ckptfmt._model.statistics import runs
from ckptfmt._native.schema import NATIVE
from ckptfmt._publishing.defects import NO_WEIGHTS, defects
from ckptfmt._reset.files import reset
from ckptfmt._reset.report import ResetReport
from ckptfmt._rules.files import as_rules
from ckptfmt._rules.patterns import Patterns
from ckptfmt._storage.files import Location, name_of
from ckptfmt._storage.format import ReadResult

_RESET_OPTIONS = {"optimizer", "extra", "missing", "map", "rules"}


@dataclass(frozen=True, kw_only=True)
class ValidationReport(Report):
    """What `validate` found. `ok`, and the report's truth value, say that no finding is an error.

    Attributes:
        notes: what the readers assumed, such as which save a run's folder stood for.
    """

    path: str
    format: str | None
    ok: bool
    findings: list[Finding]
    notes: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return self.ok


def validate(
    source: Location | Checkpoint,
    *,
    schema: str | os.PathLike[str] | None = None,
    resumable: bool = False,
    reset_into: Location | None = None,
    allow_inf: str | Iterable[str] = (),
    strict: bool = False,
    format: str | None = None,
    ignore_manifest: bool = False,
    assume: io.Assume = None,
    progress: Progress | None = None,
    **reset_options: Any,
) -> ValidationReport:
    """Read all of a checkpoint, and report all that is wrong with it. A bad one raises nothing.

    Args:
        schema: a file that describes what it must hold.
        resumable: also report what an exact resume would lack.
        reset_into: also report what stands in the way of resetting this target from it.
        allow_inf: patterns of the weights that may hold infinities, such as masks.
        strict: count warnings as errors.
        reset_options: `optimizer`, `extra`, `missing`, `map` and `rules`, as for `reset`.
    """
    # A mistake in the arguments is raised here, since below it would pass for the file's fault.
    _check_option_names(reset_options, has_target=reset_into is not None)
    if format is not None:
        registry.by_name(format)
    expected = None if schema is None else read_schema(schema)
    reset_options["rules"] = as_rules(reset_options.get("rules"))
    masks = Patterns([allow_inf] if isinstance(allow_inf, str) else list(allow_inf))

    findings: list[Finding] = []
    notes: list[str] = []
    with ExitStack() as stack:
        try:
            if isinstance(source, Checkpoint):
                read = stack.enter_context(io.opened(source, assume=assume))
            else:
                file = io.read(
                    source, format=format, ignore_manifest=ignore_manifest, assume=assume
                )
                stack.enter_context(file.checkpoint)
                read, format = file.result, file.format.name
                findings += check_container(file)
            notes += read.notes
            findings += _check_fitness(read.checkpoint, is_native=format in (None, NATIVE))
            reader = _plain_reader(read.checkpoint, progress)
            findings += _check_contents(read, expected, masks, resumable, reader)
        except UsageError:
            raise
        except CheckpointError as error:
            # A damaged counter is met again by the check that reads it.
            findings = list(dict.fromkeys([*findings, finding_of_error(error)]))
        else:
            if reset_into is not None:
                reset_findings, reset_notes = _try_reset(reset_into, read.checkpoint, reset_options)
                findings += reset_findings
                notes += reset_notes
    failing = ("error", "warning") if strict else ("error",)
    return ValidationReport(
        path="<checkpoint>" if isinstance(source, Checkpoint) else name_of(source),
        format=format,
        ok=not any(item.severity in failing for item in findings),
        findings=findings,
        notes=notes,
    )


def findings_of(opened: io.Opened | Checkpoint, values_of: Reader) -> list[Finding]:
    """Return what `validate` finds by default, for a caller that has a use for the values too."""
    findings: list[Finding] = []
    try:
        if isinstance(opened, Checkpoint):
            read, is_native = ReadResult(opened), True
        else:
            read, is_native = opened.result, opened.format.name == NATIVE
            findings += check_container(opened)
        findings += _check_fitness(read.checkpoint, is_native=is_native)
        findings += _check_contents(read, None, Patterns([]), False, values_of)
    except CheckpointError as error:
        return list(dict.fromkeys([*findings, finding_of_error(error)]))
    return findings


def _plain_reader(checkpoint: Checkpoint, progress: Progress | None) -> Reader:
    advance = counting(progress, checkpoint)
    return lambda entry: runs(entry.tensor, advance)


def _check_option_names(reset_options: dict[str, Any], *, has_target: bool) -> None:
    if unknown := reset_options.keys() - _RESET_OPTIONS:
        raise UsageError(f"{min(unknown)} is no option of validate")
    if reset_options and not has_target:
        raise UsageError(f"{option(min(reset_options))} needs {option('reset_into')}")


def _check_fitness(checkpoint: Checkpoint, *, is_native: bool) -> Iterator[Finding]:
    """Report what would keep a checkpoint from being published."""
    for defect in defects(checkpoint):
        # The native format also stores values that were never meant for a model.
        if defect.id != NO_WEIGHTS or not is_native or _is_from_a_run(checkpoint):
            yield finding(*defect)


def _is_from_a_run(checkpoint: Checkpoint) -> bool:
    """Tell whether a checkpoint has an optimizer or a step, or was read from a framework's file."""
    if checkpoint.optimizers or checkpoint.step is not None:
        return True
    origin = checkpoint.origin
    return origin is not None and any(origin.format == known.name for known in registry.formats())


def _check_contents(
    read: ReadResult,
    schema: Schema | None,
    masks: Patterns,
    resumable: bool,
    values_of: Reader,
) -> Iterator[Finding]:
    checkpoint = read.checkpoint
    yield from check_tensors(checkpoint, partial(_may_be_infinite, read, schema, masks), values_of)
    if schema is not None:
        yield from check_schema(checkpoint, schema)
    if resumable:
        yield from check_resumable(checkpoint)
    yield from check_optimizers(checkpoint)


def _may_be_infinite(read: ReadResult, schema: Schema | None, masks: Patterns, name: str) -> bool:
    """Tell whether a weight is a mask by the user's word, or a constant of the file's graph."""
    if name in masks or (schema is not None and name in schema.allow_inf):
        return True
    if read.graph is None:
        return False
    places = read.graph().places
    return name in places and places[name].kind == "constant"


def _try_reset(
    target: Location, source: Checkpoint, options: dict[str, Any]
) -> tuple[list[Finding], list[str]]:
    """Plan a reset without writing it, and return what stands in its way, and its notes."""
    try:
        report = reset(target, source, None, **options)
    except UsageError:
        raise
    except CheckpointError as error:
        if not isinstance(error, RefusedError) or error.report is None:
            return [finding("reset-conflict", str(error))], []
        report = error.report
    return list(_findings_of_reset(report, name_of(target))), report.notes


def _findings_of_reset(report: ResetReport, target_name: str) -> Iterator[Finding]:
    for item in report.extra:
        policy = "extra" if item.role in ("weight", "buffer") else "optimizer"
        advice = f"use {option(policy, 'ignore')}, or {option('map')}"
        message = f"{item.name!r} ({item.role}) has no place in {target_name}; {advice}"
        yield finding("reset-extra", message, item.name)
    for item in report.missing:
        advice = f"use {option('missing', 'keep')}, or {option('map')}"
        message = f"the target's {item.name!r} ({item.role}) gets no value; {advice}"
        yield finding("reset-missing", message, item.name)
    for conflict in report.conflicts:
        yield finding("reset-conflict", conflict)
    for warning in report.warnings:
        yield finding("reset-warning", warning)
