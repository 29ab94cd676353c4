"""Weights as a tree of modules, with repeated layers folded into one."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any

from ckptfmt._checks.name_ranges import fold

_MOST_CHILDREN = 30
_DEEPEST = 16

# A label, what it is, and how many values it stands for.
Row = tuple[str, str, int]


@dataclass
class _Node:
    form: str = ""
    values: int = 0
    children: dict[str, "_Node"] = field(default_factory=dict)
    # Equal for two nodes that are alike all the way down.
    likeness: int = 0


def rows(
    weights: Mapping[str, Mapping[str, Any]], *, everything: bool, unicode: bool
) -> Iterator[Row]:
    """With `everything`, each tensor has a row under its whole name."""
    root = _Node()
    for name, facts in weights.items():
        tie = facts["alias_of"]
        form = f"{facts['dtype']} {facts['shape']}" + f" = {tie}" * (tie is not None)
        values = prod(facts["shape"]) * (tie is None)
        # A part keeps its separator, so a module and a tensor of one name stay apart.
        node = root
        for part in [name] if everything else re.split(r"(?<=[./])(?=.)", name, maxsplit=_DEEPEST):
            node.values += values
            node = node.children.setdefault(part, _Node())
        node.form, node.values = form, node.values + values
    if everything:
        return ((name, node.form, node.values) for name, node in root.children.items())
    _compare(root, {})
    return _rows(root, None, 1, ("├─ ", "└─ ", "│  ") if unicode else ("|- ", "`- ", "|  "))


def _compare(node: _Node, known: dict[object, int]) -> None:
    for child in node.children.values():
        _compare(child, known)
    shape = (node.form, *sorted((name, child.likeness) for name, child in node.children.items()))
    node.likeness = known.setdefault(shape, len(known))


def _folded(node: _Node) -> list[tuple[str, _Node, int]]:
    """Each distinct child, with a label for all that are like it and their values together."""
    examples = {child.likeness: child for child in node.children.values()}
    labels = fold({name: child.likeness for name, child in node.children.items()})
    return [(label, examples[own], _count(label, node)) for label, own in labels.items()]


def _count(label: str, parent: _Node) -> int:
    if label in parent.children:
        return 1
    ranges = [
        re.findall(r"(\d+)(?:\.\.(\d+))?", own) for own in re.findall(r"\{([\d.,]+)\}", label)
    ]
    return prod(sum(int(last or first) - int(first) + 1 for first, last in own) for own in ranges)


def _rows(
    node: _Node, indent: str | None, times: int, lines: tuple[str, str, str]
) -> Iterator[Row]:
    children = _folded(node)
    shown = children if len(children) <= _MOST_CHILDREN else children[: _MOST_CHILDREN - 10]
    for number, (label, child, count) in enumerate(shown, 1):
        while not child.form and len(inner := _folded(child)) == 1:
            label, child, count = label + inner[0][0], inner[0][1], count * inner[0][2]
        is_last = number == len(children)
        branch = "" if indent is None else indent + lines[is_last]
        yield (
            branch + (label if child.form else label.rstrip("./")),
            child.form,
            child.values * count * times,
        )
        below = "" if indent is None else indent + ("   " if is_last else lines[2])
        yield from _rows(child, below, times * count, lines)
    if hidden := children[len(shown) :]:
        branch = "" if indent is None else indent + lines[1]
        values = times * sum(child.values * count for _, child, count in hidden)
        yield f"{branch}... {len(hidden):,} more", "--all lists them", values
