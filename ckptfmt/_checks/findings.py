"""What validation can find. An identifier, once released, keeps its meaning."""

from dataclasses import dataclass
from typing import Literal

from ckptfmt._model.errors import CheckpointError, StorageError, UnsupportedError

Severity = Literal["error", "warning", "note"]

# Besides these, each rule of the format's specification is an error under its own identifier.
SEVERITIES: dict[str, Severity] = {
    "unreadable": "error",
    "unsupported": "error",
    "damaged": "error",
    "safetensors": "error",
    "run-skipped": "warning",
    "no-checksums": "note",
    "no-weights": "error",
    "hollow": "error",
    "config-json": "error",
    "config-mismatch": "warning",
    "nan": "error",
    "inf": "error",
    "gradient-overflow": "warning",
    "negative-moment": "error",
    "slot-without-weight": "error",
    "slot-shape": "error",
    "half-present": "error",
    "uneven-slots": "warning",
    "counter-ahead": "error",
    "counters-differ": "warning",
    "schema-missing": "error",
    "schema-extra": "error",
    "schema-dtype": "error",
    "schema-shape": "error",
    "schema-tie": "error",
    "schema-slot": "error",
    "schema-optimizer": "error",
    "schema-counter": "error",
    "schema-state": "error",
    "resume-optimizer": "error",
    "resume-step": "error",
    "resume-rng": "error",
    "resume-scheduler": "error",
    "resume-data": "warning",
    "resume-unbound": "warning",
    "resume-masters": "warning",
    "reset-extra": "error",
    "reset-missing": "error",
    "reset-conflict": "error",
    "reset-warning": "warning",
}


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One thing that is wrong, or worth knowing. `id` is stable; `message` is not."""

    id: str
    severity: Severity
    message: str
    tensor: str | None = None


def finding(id: str, message: str, tensor: str | None = None) -> Finding:
    """Return a finding with the severity that its identifier has."""
    return Finding(id=id, severity=SEVERITIES[id], message=message, tensor=tensor)


def finding_of_error(error: CheckpointError, tensor: str | None = None) -> Finding:
    """Return the finding for an error that was raised in reading a file, or one `tensor` of it."""
    if error.rule:
        id = error.rule
    elif isinstance(error, StorageError):
        id = "unreadable"
    elif isinstance(error, UnsupportedError):
        id = "unsupported"
    else:
        id = "damaged"
    message = error.message
    if error.tensor:
        tensor = error.tensor
    elif tensor is not None and repr(tensor) not in message:
        message = f"tensor {tensor!r}: {message}"
    return Finding(id=id, severity="error", message=message, tensor=tensor)
