"""What validation can find. An identifier, once released, keeps its meaning."""

from dataclasses import dataclass
from typing import Literal

Severity = Literal["error", "warning", "note"]

# Besides these, each rule of the format's specification is an error under its own identifier.
SEVERITIES: dict[str, Severity] = {
    "unreadable": "error",
    "unsupported": "error",
    "damaged": "error",
    "safetensors": "error",
    "no-checksums": "note",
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
    return Finding(id=id, severity=SEVERITIES[id], message=message, tensor=tensor)
