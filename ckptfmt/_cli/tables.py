"""Tables, paragraphs and numbers that fit the terminal's width.

A library such as rich would take longer to import than most commands take to run.
"""

import shutil
import sys
import textwrap
from collections.abc import Container, Sequence

from ckptfmt._cli.terminal import safe

COUNT_UNITS = ("", "k", "M", "B", "T")
BYTE_UNITS = (" B", " kB", " MB", " GB", " TB")

_NARROWEST = 20
# Where output is kept, one long name is not to push all the others apart.
_WIDEST_PADDING = 60
_GAP = "  "


def abbreviated(count: float, units: Sequence[str] = COUNT_UNITS) -> str:
    """Return a number with three digits and a unit, such as "1.25M"."""
    if count < 999.5 or len(units) == 1:
        return f"{count:.3g}{units[0]}"
    return abbreviated(count / 1000, units[1:])


def wrapped(text: str) -> list[str]:
    """Break a paragraph into lines of the terminal's width, with a hanging indent."""
    width = _terminal_width()
    if width is None:
        return [text]
    indent = " " * (len(text) - len(text.lstrip()) + 2)
    return textwrap.wrap(
        safe(text), max(width, _NARROWEST), subsequent_indent=indent, break_on_hyphens=False
    )


def table(
    rows: Sequence[Sequence[str]],
    indent: str = "  ",
    *,
    right: Container[int] = (),
    fit: bool = True,
) -> list[str]:
    """Return rows as lines, with their columns aligned.

    Args:
        right: the columns of numbers, which are aligned to the right and never shortened.
        fit: on a narrow terminal, shorten the widest text, and then drop the last columns.
    """
    cells = [[safe(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    room = _terminal_width() if fit else None
    if room is None:
        widths = [min(width, _WIDEST_PADDING) for width in widths]
    else:
        widths = _narrowed(widths, room - len(indent), right)
        cells = [list(map(_shortened, row, widths)) for row in cells]
    fields = []
    for column, width in enumerate(widths):
        alignment = ">" if column in right else "<"
        fields.append(f"{{:{alignment}{width}}}" if width else "{}")
    template = indent + _GAP.join(fields)
    return [template.format(*row).rstrip() for row in cells]


def _terminal_width() -> int | None:
    """Return None where the output is not looked at, but kept."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def _narrowed(widths: list[int], room: int, numbers: Container[int]) -> list[int]:
    """Return the widths of as many columns as fit the room, once text is shortened."""
    kept = [min(width, room) for width in widths]
    while sum(kept) + len(_GAP) * (len(kept) - 1) > room:
        text_columns = [column for column in range(len(kept)) if column not in numbers]
        widest = max(text_columns, key=lambda column: kept[column])
        if kept[widest] <= _NARROWEST and len(kept) > 1:
            return _narrowed(widths[:-1], room, numbers)
        kept[widest] -= 1
    return kept


def _shortened(text: str, width: int) -> str:
    """Cut out the middle, since a name's end tells as much as its start."""
    if len(text) <= width:
        return text
    start = (width - 2) // 2
    end = width - 2 - start
    return f"{text[:start]}..{text[len(text) - end :]}"
