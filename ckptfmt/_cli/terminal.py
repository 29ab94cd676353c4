"""Results to stdout; warnings, errors and progress to stderr."""

import json
import shutil
import sys
import textwrap
import time
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from ckptfmt._model.errors import printable
from ckptfmt._ops.report import Progress

# Work that ends sooner shows no bar, and never pays for importing rich.
_QUIET_SECONDS = 0.3
_NARROWEST = 20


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


def _width() -> int | None:
    """None where the output is not looked at, but kept."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def wrapped(text: str) -> list[str]:
    width, indent = _width(), " " * (len(text) - len(text.lstrip()) + 2)
    if width is None:
        return [text]
    return textwrap.wrap(
        printable(text), max(width, 20), subsequent_indent=indent, break_on_hyphens=False
    )


def table(
    rows: Sequence[Sequence[str]],
    indent: str = "  ",
    *,
    right: Container[int] = (),
    fit: bool = True,
) -> list[str]:
    """To `fit` a narrow terminal, the widest text is shortened, and then the last columns go."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    room = _width() if fit else None
    if room is None:  # One long name is not to push all the others apart.
        widths = [min(width, 60) for width in widths]
    else:
        widths = _narrowed(widths, room - len(indent), right)
        cells = [list(map(_shortened, row, widths)) for row in cells]
    signs = [">" if column in right else "<" for column in range(len(widths))]
    line = indent + "  ".join(
        f"{{:{sign}{width or ''}}}" for sign, width in zip(signs, widths, strict=True)
    )
    return [line.format(*row).rstrip() for row in cells]


def _narrowed(widths: list[int], room: int, numbers: Container[int]) -> list[int]:
    kept = [min(width, room) for width in widths]
    while sum(kept) + 2 * (len(kept) - 1) > room:
        widest = max((c for c in range(len(kept)) if c not in numbers), key=kept.__getitem__)
        if kept[widest] <= _NARROWEST and len(kept) > 1:
            return _narrowed(widths[:-1], room, numbers)
        kept[widest] -= 1
    return kept


def _shortened(text: str, width: int) -> str:
    """A name's end tells as much as its start."""
    if len(text) <= width:
        return text
    start = (width - 2) // 2
    return f"{text[:start]}..{text[len(text) - (width - 2 - start) :]}"


def size(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:.3g} TB"


@contextmanager
def progress_bar(label: str) -> Iterator[Progress | None]:
    if not sys.stderr.isatty():
        yield None
        return
    started = time.monotonic()
    bar: Any = None

    def update(done: int, total: int) -> None:
        nonlocal bar
        if bar is None and time.monotonic() - started > _QUIET_SECONDS:
            bar = stack.enter_context(_new_bar())
            bar.add_task(label, total=total)
        if bar is not None:
            bar.update(bar.task_ids[0], completed=done, total=total)

    with ExitStack() as stack:
        yield update


def _new_bar() -> Any:
    from rich import progress
    from rich.console import Console

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
    )
