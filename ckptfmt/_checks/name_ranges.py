"""Ranges in names, which fold "h.0.w" and "h.1.w" into "h.{0..1}.w"."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from itertools import product
from math import prod
from typing import TypeVar

from ckptfmt._model.errors import InvalidFileError

T = TypeVar("T", bound=Hashable)

# A name in parts, of which every second one is a number or its ranges: ("h.", "0", ".w").
_Parts = tuple[str, ...]

# A whole number, as int() would print it again.
_NUMBER = re.compile(r"(?<![0-9])(0|[1-9][0-9]{0,8})(?![0-9])")
# An escaped character, which starts no range, or else a list of ranges in braces.
_RANGES = re.compile(r"\\.|\{([0-9][0-9., ]*)\}", re.DOTALL)
_RANGE = re.compile(r"(\d{1,9})(?:\.\.(\d{1,9}))?")
_MOST_NUMBERS_PER_NAME = 8
MOST_NAMES = 1_000_000


def fold(items: Mapping[str, T]) -> dict[str, T]:
    """Merge the names that differ only in their numbers, and have equal values, into patterns.

    Each pattern stands where its first name did.
    """
    rows = [
        (tuple(_NUMBER.split(name, _MOST_NUMBERS_PER_NAME)), value) for name, value in items.items()
    ]
    most_parts = max((len(parts) for parts, _ in rows), default=0)
    for index in reversed(range(1, most_parts, 2)):
        rows = _fold_at(rows, index)
    return {"".join(parts): value for parts, value in rows}


def _fold_at(rows: list[tuple[_Parts, T]], index: int) -> list[tuple[_Parts, T]]:
    """Merge the rows that differ only in the number that is their part at an index."""
    groups: dict[tuple[_Parts, _Parts, T], list[int]] = defaultdict(list)
    for parts, value in rows:
        numbers = groups[parts[:index], parts[index + 1 :], value]
        if index < len(parts):
            numbers.append(int(parts[index]))
    folded = []
    for (before, after, value), numbers in groups.items():
        parts = (*before, _as_ranges(numbers), *after) if numbers else before
        folded.append((parts, value))
    return folded


def _as_ranges(numbers: list[int]) -> str:
    """Spell distinct numbers: "3" for one, and otherwise like "{0..2,5}"."""
    if len(numbers) == 1:
        return str(numbers[0])
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    texts = [f"{run[0]}..{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return "{" + ",".join(texts) + "}"


def unfold(pattern: str) -> Iterator[str]:
    """Return the patterns that one with ranges stands for."""
    # The alternatives for each part of the pattern: one for its text, many for its ranges.
    alternatives: list[list[str]] = []
    position = 0
    for match in _RANGES.finditer(pattern):
        if match[1] is None:
            continue
        alternatives.append([pattern[position : match.start()]])
        alternatives.append(_numbers_in(match[1], pattern))
        position = match.end()
        if prod(map(len, alternatives)) > MOST_NAMES:
            raise _too_many(pattern)
    alternatives.append([pattern[position:]])
    return map("".join, product(*alternatives))


def _numbers_in(ranges: str, pattern: str) -> list[str]:
    """Return the numbers that text like "0..2,5" stands for. Errors name the whole `pattern`."""
    numbers: list[str] = []
    for text in ranges.replace(" ", "").split(","):
        span = range(0)
        if match := _RANGE.fullmatch(text):
            first, last = match.groups(default=match[1])
            span = range(int(first), int(last) + 1)
        if not span:
            raise InvalidFileError(f"{pattern!r} has a range that is not like {{0..11}} or {{0,2}}")
        if len(numbers) + len(span) > MOST_NAMES:
            raise _too_many(pattern)
        numbers += map(str, span)
    return numbers


def _too_many(pattern: str) -> InvalidFileError:
    return InvalidFileError(f"{pattern!r} stands for more than {MOST_NAMES:,} names")
