"""The object graph of a checkpoint, and the names of the variables in it."""

import re
from collections import Counter, deque
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from ckptfmt._model import limits
from ckptfmt._model.errors import InvalidFileError, UnsupportedError
from ckptfmt._model.flat import Namer
from ckptfmt._model.tensor import Tensor

_VALUE = "VARIABLE_VALUE"
_KEY_SUFFIX = f"/.ATTRIBUTES/{_VALUE}"
# What TensorFlow calls a variable that was given no name.
_NO_NAME = re.compile(r"(Variable(_\d+)?)?")


class Attribute(NamedTuple):
    """A value that an object saved. `name` is the variable's, and `key` is that of the bundle."""

    kind: str
    name: str
    key: str


class SlotLink(NamedTuple):
    """An optimizer's record of a slot, with the nodes of its owner and of its value."""

    owner: int
    slot: str
    value: int


class Node(NamedTuple):
    """An object. Nodes refer to each other by their numbers."""

    children: dict[str, int]
    attributes: list[Attribute]
    slots: list[SlotLink]


class Variable(NamedTuple):
    name: str
    key: str
    tensor: Tensor


def short_key(key: str) -> str:
    return key.removesuffix(_KEY_SUFFIX)


def variables_in(
    nodes: Sequence[Node], tensors: Mapping[str, Tensor], other_keys: Container[str]
) -> dict[int, Variable]:
    """Return the variables that are tensors, by their nodes."""
    variables = {}
    for number, node in enumerate(nodes):
        for kind, name, key in node.attributes:
            if kind == _VALUE and key in tensors:
                variables[number] = Variable(name.removesuffix(":0"), key, tensors[key])
            elif kind == _VALUE and key not in other_keys:
                raise InvalidFileError(f"the object graph lists {key!r}, which the bundle lacks")
    return variables


def paths_from(nodes: Sequence[Node], start: int, ends: Container[int] = ()) -> dict[int, str]:
    """Return the shortest path to each node below one. No path goes on from one of the `ends`."""
    paths, queue, length = {start: ""}, deque([start]), 0
    while queue:
        parent = queue.popleft()
        for name, child in nodes[parent].children.items():
            if child not in paths:
                paths[child] = _joined(paths[parent], name)
                length = _checked(length + len(paths[child]))
                if child not in ends:
                    queue.append(child)
    return paths


def _joined(path: str, name: str) -> str:
    return f"{path}/{name}" if path else name


def _checked(length: int) -> int:
    if length > limits.HEADER_BYTES:
        raise UnsupportedError(f"its objects' paths have over {limits.HEADER_BYTES:,} characters")
    return length


def weight_names(weights: Mapping[int, Variable], paths: Mapping[int, str]) -> dict[int, str]:
    """Name each weight as its variable was, unless that doesn't tell it from the others.

    Then the name of its model goes before that. The last resort is its path.
    """
    names = {n: weight.name for n, weight in weights.items() if not _NO_NAME.fullmatch(weight.name)}
    for number in _repeated(names):
        names[number] = _joined(paths.get(number, "").partition("/")[0], names[number])
    for number in _repeated(names):
        del names[number]
    namer = Namer(set(names.values()))
    return {
        number: names.get(number) or namer.claim(paths.get(number) or short_key(weight.key))
        for number, weight in weights.items()
    }


def _repeated(names: Mapping[int, str]) -> list[int]:
    uses = Counter(names.values())
    return [number for number, name in names.items() if uses[name] > 1]


def ties(
    nodes: Sequence[Node],
    paths: Mapping[int, str],
    names: Mapping[int, str],
    parents: Iterable[int],
) -> dict[str, int]:
    """Return the further paths of each weight that is named by its path, with its node."""
    taken, aliases, length = set(names.values()), {}, 0
    for parent in parents:
        for attribute, child in nodes[parent].children.items():
            # Keras has each variable in several lists, which are no ties.
            if names.get(child) == paths[child] and not attribute.isdigit():
                alias = _joined(paths[parent], attribute)
                length = _checked(length + len(alias))
                if alias not in taken:
                    aliases[alias] = child
    return aliases
