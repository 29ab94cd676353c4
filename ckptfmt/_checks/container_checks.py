"""Checks of the file that a checkpoint came in, beyond what its reader insists on."""

import json
import math
from collections.abc import Iterator
from typing import Any

from ckptfmt._checks.findings import Finding, finding
from ckptfmt._files import io
from ckptfmt._native import container

_SAFETENSORS_FORMATS = ("ckptfmt", "safetensors")
# How many containers the safetensors library lets a header nest.
_MOST_NESTING = 127


def check_container(file: io.Opened) -> Iterator[Finding]:
    for fault in file.passed_over:
        yield finding("run-skipped", f"a resume would pass over {fault}")
    if file.result.checksums is None:
        message = "the file has no checksums, so damage to its values can't be found"
        yield finding("no-checksums", message)
    # These bytes are the top of a header's length. A folder, or an index of shards, has none.
    is_one_file = file.source.head[4:8] == bytes(4)
    if file.format.name in _SAFETENSORS_FORMATS and is_one_file:
        header = container.read_header(file.source.blob)[container.LENGTH.size :]
        if reason := _why_safetensors_refuses(header):
            yield finding("safetensors", f"the safetensors library refuses the file: {reason}")


def _why_safetensors_refuses(header: bytes) -> str | None:
    """Return what the library can't parse in a header that our reader has accepted, or None.

    Our reader applies all of the library's rules for tensors. The two differ only in their JSON
    parsers: the library's takes "-0" for a float, and has limits even in fields that it ignores.
    """
    try:
        entries = json.loads(header, parse_int=float)
    except RecursionError:
        return "its header is nested too deep"
    entries.pop(container.METADATA, None)
    for name, entry in entries.items():
        del entry["dtype"]
        numbers = [*entry.pop("shape"), *entry.pop("data_offsets")]
        if any(math.copysign(1, number) < 0 for number in numbers):
            return f"the entry of {name!r} has the number -0"
        if not _is_within_limits(entry, depth=2):
            return f"the entry of {name!r} has a field that is too large or nested too deep"
    return None


def _is_within_limits(value: Any, depth: int) -> bool:
    """Tell whether all of a JSON value's numbers are finite doubles, and it is shallow enough."""
    if isinstance(value, float):
        return math.isfinite(value)
    if not isinstance(value, dict | list):
        return True
    items = value.values() if isinstance(value, dict) else value
    return depth <= _MOST_NESTING and all(_is_within_limits(item, depth + 1) for item in items)
