"""`validate`: every check, and all their findings at once."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from ckptfmt._checks import value_checks
from ckptfmt._checks.findings import Finding, finding
from ckptfmt._checks.resumable import check_resumable
from ckptfmt._checks.schema import check, reader
from ckptfmt._files import io, registry
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import (
    CheckpointError,
    RefusedError,
    StorageError,
    UnsupportedError,
    UsageError,
)
from ckptfmt._model.flat import entries
from ckptfmt._model.report import Progress, Report, counting
from ckptfmt._reset.files import reset
from ckptfmt._rules.files import as_rules
from ckptfmt._rules.patterns import Patterns
from ckptfmt._rules.rules import listed
from ckptfmt._storage.files import Location, name_of

_RESET_OPTIONS = {"optimizer", "extra", "missing", "map", "rules"}


@dataclass(frozen=True, kw_only=True)
class ValidationReport(Report):
    """`ok`, and the report's truth value, say that no finding is an error."""

    path: str
    format: str | None
    ok: bool
    findings: list[Finding]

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
    if unknown := reset_options.keys() - (set() if reset_into is None else _RESET_OPTIONS):
        raise UsageError(f"{min(unknown)} is no option of validate, or needs --reset-into")
    if format is not None:
        registry.by_name(format)
    described = None if schema is None else reader.read(schema)
    reset_options["rules"] = as_rules(reset_options.get("rules"))
    masks = Patterns(listed(allow_inf if isinstance(allow_inf, str) else list(allow_inf)))
    findings: list[Finding] = []
    with ExitStack() as stack:
        try:
            file = None
            if isinstance(source, Checkpoint):
                checkpoint = source
            else:
                file = io.read(
                    source, format=format, ignore_manifest=ignore_manifest, assume=assume
                )
                checkpoint, format = stack.enter_context(file.checkpoint), file.format.name
                findings += _check_container(file)

            def may_be_infinite(name: str) -> bool:
                is_mask = name in masks or (described is not None and name in described.allow_inf)
                return is_mask or (file is not None and _is_constant(name, file))

            findings += _check_data(checkpoint, may_be_infinite, progress)
            findings += check.check(checkpoint, described) if described else ()
            findings += check_resumable(checkpoint) if resumable else ()
            findings += value_checks.check_optimizers(checkpoint)
        except UsageError:
            raise
        except CheckpointError as error:
            # A damaged counter is met again by the check that reads it.
            findings = list(dict.fromkeys([*findings, _from_error(error)]))
        else:
            if reset_into is not None:
                findings += _check_reset(reset_into, checkpoint, reset_options)
    failing = ("error", "warning") if strict else ("error",)
    return ValidationReport(
        path="<checkpoint>" if isinstance(source, Checkpoint) else name_of(source),
        format=format,
        ok=not any(own.severity in failing for own in findings),
        findings=findings,
    )


def _is_constant(name: str, file: io.Opened) -> bool:
    graph = file.result.graph() if file.result.graph else None
    return graph is not None and name in graph.places and graph.places[name].kind == "constant"


def _from_error(error: CheckpointError, tensor: str | None = None) -> Finding:
    kinds = {StorageError: "unreadable", UnsupportedError: "unsupported"}
    id = next((id for kind, id in kinds.items() if isinstance(error, kind)), "damaged")
    named = error.tensor or tensor is None or repr(tensor) in error.message
    message = error.message if named else f"tensor {tensor!r}: {error.message}"
    return Finding(
        id=error.rule or id, severity="error", message=message, tensor=error.tensor or tensor
    )


def _check_container(file: io.Opened) -> Iterator[Finding]:
    if file.result.checksums is None:
        yield finding(
            "no-checksums", "the file has no checksums, so damage to its values can't be found"
        )
    # Neither an index of shards, nor a pipe that has been drained.
    is_one_file = file.source.head[4:8] == bytes(4) and os.path.isfile(file.source.path or "")
    if file.format.name in ("ckptfmt", "safetensors") and is_one_file:
        import safetensors

        try:
            with safetensors.safe_open(file.source.path, "numpy"):
                pass
        except safetensors.SafetensorError as error:
            yield finding("safetensors", f"the safetensors library refuses the file: {error}")


def _check_data(
    checkpoint: Checkpoint, may_be_infinite: Callable[[str], bool], progress: Progress | None
) -> Iterator[Finding]:
    advance, aliases = counting(progress, checkpoint), checkpoint.aliases
    for entry in entries(checkpoint):
        if entry.name not in aliases:
            try:
                yield from value_checks.check_values(checkpoint, entry, may_be_infinite, advance)
            except CheckpointError as error:
                yield _from_error(error, entry.name)


def _check_reset(
    target: Location, checkpoint: Checkpoint, options: dict[str, Any]
) -> Iterator[Finding]:
    try:
        report = reset(target, checkpoint, None, **options)
    except UsageError:
        raise
    except CheckpointError as error:
        if not isinstance(error, RefusedError) or error.report is None:
            yield finding("reset-conflict", str(error))
            return
        report = error.report
    for item in report.extra:
        option = "--extra ignore" if item.role in ("weight", "buffer") else "--optimizer ignore"
        message = (
            f"{item.name!r} ({item.role}) has no place in {name_of(target)}; use {option}, or --map"
        )
        yield finding("reset-extra", message, item.name)
    for item in report.missing:
        message = (
            f"the target's {item.name!r} ({item.role}) gets no value; use --missing keep, or --map"
        )
        yield finding("reset-missing", message, item.name)
    yield from (finding("reset-conflict", conflict) for conflict in report.conflicts)
    yield from (finding("reset-warning", warning) for warning in report.warnings)
