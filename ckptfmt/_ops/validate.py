"""Checking a file against its format's rules and its checksums."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from ckptfmt._model.errors import CheckpointError, StorageError, UnsupportedError, UsageError
from ckptfmt._model.flat import entries
from ckptfmt._ops import io, registry
from ckptfmt._ops.report import Progress, Report, counting
from ckptfmt._storage.files import Location, name_of


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One thing that is wrong, or worth knowing. `id` is stable; `message` is not."""

    id: str
    severity: Literal["error", "warning", "note"]
    message: str
    tensor: str | None = None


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
    source: Location,
    *,
    format: str | None = None,
    ignore_manifest: bool = False,
    assume: io.Assume = None,
    progress: Progress | None = None,
) -> ValidationReport:
    """Read all of a checkpoint, and report all that is wrong with it. A bad file raises nothing."""
    if format is not None:
        registry.by_name(format)
    try:
        file = io.read(source, format=format, ignore_manifest=ignore_manifest, assume=assume)
    except UsageError:
        raise
    except CheckpointError as error:
        findings = [_finding(error)]
    else:
        with file.checkpoint:
            format, findings = (
                file.format.name,
                [*_check_container(file), *_check_data(file, progress)],
            )
    ok = all(finding.severity != "error" for finding in findings)
    return ValidationReport(path=name_of(source), format=format, ok=ok, findings=findings)


def _finding(error: CheckpointError, tensor: str | None = None) -> Finding:
    kinds = {StorageError: "unreadable", UnsupportedError: "unsupported"}
    id = error.rule or next(
        (id for kind, id in kinds.items() if isinstance(error, kind)), "damaged"
    )
    named = error.tensor or tensor is None or repr(tensor) in error.message
    message = error.message if named else f"tensor {tensor!r}: {error.message}"
    return Finding(id=id, severity="error", message=message, tensor=error.tensor or tensor)


def _check_container(file: io.Opened) -> Iterator[Finding]:
    if file.source.checksums is None:
        message = "the file has no checksums, so damage to its values can't be found"
        yield Finding(id="no-checksums", severity="note", message=message)
    path = file.source.path
    if file.format.name in ("ckptfmt", "safetensors") and path and _is_one_file(file):
        import safetensors

        try:
            with safetensors.safe_open(path, "numpy"):
                pass
        except safetensors.SafetensorError as error:
            message = f"the safetensors library refuses the file: {error}"
            yield Finding(id="safetensors", severity="error", message=message)


def _is_one_file(file: io.Opened) -> bool:
    """Neither an index of shards, nor a pipe that has been drained."""
    return file.source.head[4:8] == bytes(4) and os.path.isfile(file.source.name)


def _check_data(file: io.Opened, progress: Progress | None) -> Iterator[Finding]:
    advance = counting(progress, file.checkpoint)
    aliases = file.checkpoint.aliases
    for entry in entries(file.checkpoint):
        try:
            for chunk in () if entry.name in aliases else entry.tensor.chunks():
                if advance:
                    advance(len(chunk))
        except CheckpointError as error:
            yield _finding(error, entry.name)
