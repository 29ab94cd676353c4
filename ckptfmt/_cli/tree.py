"""Weights as a tree of modules, with repeated layers folded into one."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

from ckptfmt._checks.name_ranges import fold

_MOST_CHILDREN = 30
_SHOWN_OF_TOO_MANY = 20
_DEEPEST = 16
# A part keeps its separator, so a module and a tensor of one name stay apart.
_AFTER_SEPARATOR = re.compile(r"(?<=[./])(?=.)")


class Row(NamedTuple):
    """A line of the tree.

    Attributes:
        form: a tensor's dtype and shape; empty for a module.
        values: how many values it stands for, with all that were folded into it.
    """

    label: str
    form: str
    values: int


class _Strokes(NamedTuple):
    branch: str
    last_branch: str
    trunk: str


@dataclass
class _Node:
    form: str = ""
    values: int = 0
    children: dict[str, "_Node"] = field(default_factory=dict)
    # Equal for two nodes that are alike all the way down.
    likeness: int = 0


class _Fold(NamedTuple):
    """Several children that are alike, under one label such as "{0..11}"."""

    label: str
    example: _Node
    copies: int


def rows(
    weights: Mapping[str, Mapping[str, Any]], *, everything: bool, unicode: bool
) -> Iterator[Row]:
    """Return the rows of the tree or, with `everything`, one for each tensor's whole name."""
    tensors = (_tensor_row(name, facts) for name, facts in weights.items())
    if everything:
        return tensors
    root = _Node()
    for name, form, values in tensors:
        node = root
        for part in _AFTER_SEPARATOR.split(name, maxsplit=_DEEPEST):
            node = node.children.setdefault(part, _Node())
            node.values += values
        node.form = form
    _set_likeness(root, {})
    strokes = _Strokes("├─ ", "└─ ", "│  ") if unicode else _Strokes("|- ", "`- ", "|  ")
    return _rows_below(root, None, 1, strokes)


def _tensor_row(name: str, facts: Mapping[str, Any]) -> Row:
    form = f"{facts['dtype']} {facts['shape']}"
    if facts["alias_of"] is not None:
        return Row(name, f"{form} = {facts['alias_of']}", 0)
    return Row(name, form, prod(facts["shape"]))


def _set_likeness(node: _Node, numbers: dict[object, int]) -> None:
    """Number each distinct structure in a tree."""
    for child in node.children.values():
        _set_likeness(child, numbers)
    children = sorted((name, child.likeness) for name, child in node.children.items())
    node.likeness = numbers.setdefault((node.form, *children), len(numbers))


def _folded_children(node: _Node) -> list[_Fold]:
    examples = {child.likeness: child for child in node.children.values()}
    labels = fold({name: child.likeness for name, child in node.children.items()})
    return [
        _Fold(label, examples[likeness], 1 if label in node.children else _names_in(label))
        for label, likeness in labels.items()
    ]


def _names_in(label: str) -> int:
    """Count the names that a label such as "{0..3,7}" stands for."""
    count = 1
    for numbers in re.findall(r"\{([\d.,]+)\}", label):
        ranges = re.findall(r"(\d+)(?:\.\.(\d+))?", numbers)
        count *= sum(int(last or first) - int(first) + 1 for first, last in ranges)
    return count


def _joined_with_only_children(folded: _Fold) -> _Fold:
    """Make one row of a chain of modules that have one child each."""
    while not folded.example.form and len(children := _folded_children(folded.example)) == 1:
        [child] = children
        folded = _Fold(folded.label + child.label, child.example, folded.copies * child.copies)
    return folded


def _rows_below(node: _Node, indent: str | None, copies: int, strokes: _Strokes) -> Iterator[Row]:
    """Yield the rows under a node that stands for `copies`. The root's have no indent."""
    children = _folded_children(node)
    shown = children if len(children) <= _MOST_CHILDREN else children[:_SHOWN_OF_TOO_MANY]
    for number, folded in enumerate(shown, 1):
        label, child, count = _joined_with_only_children(folded)
        if indent is None:
            branch, below = "", ""
        elif number == len(children):
            branch, below = indent + strokes.last_branch, indent + "   "
        else:
            branch, below = indent + strokes.branch, indent + strokes.trunk
        label = label if child.form else label.rstrip("./")
        yield Row(branch + label, child.form, child.values * count * copies)
        yield from _rows_below(child, below, copies * count, strokes)
    if hidden := children[len(shown) :]:
        branch = "" if indent is None else indent + strokes.last_branch
        values = copies * sum(folded.example.values * folded.copies for folded in hidden)
        yield Row(f"{branch}... {len(hidden):,} more", "--all lists them", values)
