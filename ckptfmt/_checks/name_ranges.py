"""Folding names that differ only in their numbers: "h.0.w" and "h.1.w" into "h.{0..1}.w"."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from itertools import groupby, product
from math import prod
from typing import TypeVar

from ckptfmt._model.errors import InvalidFileError

T = TypeVar("T", bound=Hashable)

# A whole number, as int() would print it again.
_NUMBER = re.compile(r"(?<![0-9])(0|[1-9][0-9]{0,8})(?![0-9])")
_RANGES = re.compile(r"\\.|\{([0-9][0-9., ]*)\}", re.DOTALL)
_DEEPEST = 8
MOST_NAMES = 1_000_000


def fold(items: Mapping[str, T]) -> dict[str, T]:
    """Only names with equal values fold together. Each pattern stands where its first name did."""
    rows = [(tuple(_NUMBER.split(name, _DEEPEST)), value) for name, value in items.items()]
    for at in reversed(range(1, max((len(parts) for parts, _ in rows), default=0), 2)):
        groups: dict[tuple[tuple[str, ...], tuple[str, ...], T], list[int]] = defaultdict(list)
        for parts, value in rows:
            groups[parts[:at], parts[at + 1 :], value] += map(int, parts[at : at + 1])
        rows = [
            ((*before, *[_as_ranges(numbers)] * bool(numbers), *after), value)
            for (before, after, value), numbers in groups.items()
        ]
    return {"".join(parts): value for parts, value in rows}


def _as_ranges(numbers: list[int]) -> str:
    if len(numbers) == 1:
        return str(numbers[0])
    runs = [list(run) for _, run in groupby(enumerate(sorted(numbers)), lambda n: n[1] - n[0])]
    texts = (f"{run[0][1]}..{run[-1][1]}" if len(run) > 1 else str(run[0][1]) for run in runs)
    return "{" + ",".join(texts) + "}"


def unfold(pattern: str) -> Iterator[str]:
    """The patterns that one with ranges stands for."""
    choices: list[list[str]] = []
    end = 0
    for found in _RANGES.finditer(pattern):
        if found[1] is not None:
            choices += [[pattern[end : found.start()]], _numbers(found[1], pattern)]
            end = found.end()
            if prod(map(len, choices)) > MOST_NAMES:
                raise _too_many(pattern)
    return ("".join(parts) + pattern[end:] for parts in product(*choices))


def _numbers(ranges: str, pattern: str) -> list[str]:
    numbers: list[str] = []
    for text in ranges.replace(" ", "").split(","):
        found = re.fullmatch(r"(\d{1,9})(?:\.\.(\d{1,9}))?", text)
        span = range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
        if not span:
            raise InvalidFileError(f"{pattern!r} has a range that is not like {{0..11}} or {{0,2}}")
        if len(numbers) + len(span) > MOST_NAMES:
            raise _too_many(pattern)
        numbers += map(str, span)
    return numbers


def _too_many(pattern: str) -> InvalidFileError:
    return InvalidFileError(f"{pattern!r} stands for more than {MOST_NAMES:,} names")
