"""All output: results to stdout, and notes, warnings and errors to stderr.

Text may come from a file or hold a URL, so none leaves here unescaped or with a login in it.
"""

import json
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from ckptfmt._model.errors import CheckpointError, printable
from ckptfmt._storage.logins import without_logins


def safe(text: str) -> str:
    """Return text as one line that a terminal won't act on, and that shows no login."""
    return printable(without_logins(text) if ":/" in text else text)


def show(lines: Iterable[str]) -> None:
    _write(sys.stdout, lines)


def show_json(value: Any) -> None:
    text = json.dumps(value, indent=2, allow_nan=False)
    if ":/" in text:
        text = json.dumps(_scrubbed(value), indent=2, allow_nan=False)
    sys.stdout.write(text + "\n")
    sys.stdout.flush()


def tell(label: str, messages: Iterable[str]) -> None:
    """Write each message to stderr as one line, after a label such as "note"."""
    _write(sys.stderr, (f"{label}: {message}" for message in messages))


def tell_error(error: CheckpointError) -> None:
    # An error's line breaks are its own: it has escaped any that came from a file.
    _write(sys.stderr, f"error: {error}".split("\n"))


@contextmanager
def warnings_told() -> Iterator[None]:
    """Show Python's warnings as the commands' own, without a line of source code."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: tell("warning", [str(message)])
        yield


def has_unicode() -> bool:
    return "utf" in (sys.stdout.encoding or "").lower()


def _write(stream: TextIO, lines: Iterable[str]) -> None:
    text = "".join(safe(line) + "\n" for line in lines)
    if text:
        encoding = stream.encoding or "utf-8"
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()


def _scrubbed(value: Any) -> Any:
    if isinstance(value, str):
        return without_logins(value)
    if isinstance(value, dict):
        return {_scrubbed(key): _scrubbed(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_scrubbed(item) for item in value]
    return value
