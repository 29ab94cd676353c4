"""Tables and paragraphs that fit the terminal's width."""

import shutil
import sys
import textwrap
from collections.abc import Container, Sequence

from ckptfmt._model.errors import printable

_NARROWEST = 20


def _width() -> int | None:
    """None where the output is not looked at, but kept."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def wrapped(text: str) -> list[str]:
    width, indent = _width(), " " * (len(text) - len(text.lstrip()) + 2)
    if width is None:
        return [text]
    return textwrap.wrap(
        printable(text), max(width, _NARROWEST), subsequent_indent=indent, break_on_hyphens=False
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
