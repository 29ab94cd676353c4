"""The typed tree that holds state, hyperparameters and layouts."""

from collections.abc import Callable, Iterator
from types import MappingProxyType
from typing import Any

import numpy as np

from ckptfmt._model import limits
from ckptfmt._model.errors import UsageError
from ckptfmt._model.plain import from_record, label, to_record
from ckptfmt._model.records import Global, Record
from ckptfmt._model.tensor import Tensor

Path = tuple[Any, ...]

ATOMS = frozenset({type(None), bool, int, float, str, bytes})


def is_leaf(value: Any) -> bool:
    cls = type(value)
    if cls in ATOMS or cls is Tensor or cls is Global:
        return True
    return (cls is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject


def path_text(path: Path) -> str:
    return "/".join(key if type(key) is str else label(key) for key in path)


def _has_only_atoms(value: Any) -> bool:
    """As the long list of a random state has."""
    return type(value) in (list, tuple) and ATOMS.issuperset(map(type, value))


def _unchanged(value: Any) -> Any:
    return value


def rebuild(
    tree: Any,
    path: Path,
    change: Callable[[Any], Any] = _unchanged,
    *,
    is_final: Callable[[Any], bool] = is_leaf,
    atoms: bool = True,
) -> Any:
    """Copy a tree's containers, refusing any value that a tree cannot hold.

    `change` sees every value first, and returns it or a replacement. What `is_final` accepts
    is taken as it is. Without `atoms`, so are sequences of nothing else.
    """
    records: dict[int, tuple[Record, Record]] = {}

    def visit(original: Any, path: Path) -> Any:
        value = change(original)
        if is_final(value):
            return value
        if len(path) > limits.NESTING:
            raise UsageError(
                f"{path_text(path[:4])}/... contains itself, or is nested more than "
                f"{limits.NESTING} deep"
            )
        cls = type(value)
        if cls is list or cls is tuple:
            if (change is _unchanged or not atoms) and _has_only_atoms(value):
                return cls(value)
            return cls([visit(item, (*path, index)) for index, item in enumerate(value)])
        if cls is dict or cls is MappingProxyType:
            return {visit(k, (*path, k)): visit(v, (*path, k)) for k, v in value.items()}
        if cls is Record:
            if id(value) not in records:
                records[id(value)] = value, Record(value.cls)
                fill_record(records[id(value)][1], value, lambda v, *k: visit(v, (*path, *k)))
            return records[id(value)][1]
        parts = to_record(value)
        if parts is None:
            raise UsageError(
                f"{path_text(path)} is a {cls.__module__}.{cls.__qualname__}, which a checkpoint "
                "cannot hold; store its contents as plain data and arrays"
            )
        # The classes that describe plain data are ours, and no part of the content.
        ours = {id(part) for part in (parts.cls, *parts.args) if type(part) is Global}
        copy = fill_record(
            Record(parts.cls), parts, lambda v, *k: v if id(v) in ours else visit(v, path + k)
        )
        return from_record(copy)

    return visit(tree, path)


def fill_record(copy: Record, record: Record, convert: Callable[..., Any]) -> Record:
    """Give `copy` the converted parts of `record`. `convert` gets each part and its key."""
    copy.cls = convert(record.cls, "class")
    copy.args = tuple([convert(arg, index) for index, arg in enumerate(record.args)])
    copy.kwargs = {key: convert(value, key) for key, value in record.kwargs.items()}
    copy.new = record.new
    copy.state = convert(record.state, "state")
    copy.items = [convert(item, index) for index, item in enumerate(record.items)]
    copy.entries = [(convert(key, key), convert(value, key)) for key, value in record.entries]
    return copy


def walk(tree: Any, path: Path, *, atoms: bool = True) -> Iterator[tuple[Path, Any]]:
    """Every leaf and every record, with where it is. A record is entered only once.

    Without `atoms`, sequences of nothing else are passed over.
    """
    seen: set[int] = set()
    pending = [(path, tree)]
    while pending:
        path, value = pending.pop()
        if is_leaf(value):
            yield path, value
            continue
        if not atoms and _has_only_atoms(value):
            continue
        if type(value) is Record:
            if id(value) in seen:
                continue
            seen.add(id(value))
            yield path, value
        pending.extend(((*path, key), child) for key, child in reversed(_children(value)))


def _children(value: Any) -> list[tuple[Any, Any]]:
    if type(value) in (list, tuple):
        return list(enumerate(value))
    if type(value) in (dict, MappingProxyType):
        return [(key, child) for key, item in value.items() for child in (key, item)]
    record = value if type(value) is Record else to_record(value)
    assert record is not None
    children: list[tuple[Any, Any]] = []
    fill_record(Record(record.cls), record, lambda child, key: children.append((key, child)))
    # The class of plain data is ours, and no part of the content.
    return children if record is value else children[1:]
