"""Results to stdout; notes, warnings and errors to stderr."""

import json
import sys
from collections.abc import Iterable
from typing import Any

from ckptfmt._model.errors import printable


def show(lines: Iterable[str]) -> None:
    _write(sys.stdout, lines)


def show_json(value: Any) -> None:
    sys.stdout.write(json.dumps(value, indent=2, allow_nan=False) + "\n")


def tell(label: str, messages: Iterable[str]) -> None:
    for message in messages:
        _write(sys.stderr, f"{label}: {message}".split("\n"))


def _write(stream: Any, lines: Iterable[str]) -> None:
    text = "".join(printable(line) + "\n" for line in lines)
    encoding = stream.encoding or "utf-8"
    stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
    stream.flush()


def has_unicode() -> bool:
    return "utf" in (sys.stdout.encoding or "").lower()
