"""The typed tree that holds state, hyperparameters and layouts."""

from collections.abc import Callable, Iterator
from types import MappingProxyType
from typing import Any

import numpy as np

from ckptfmt._model import limits
from ckptfmt._model.errors import UsageError
from ckptfmt._model.frozen import ReadOnlyDict
from ckptfmt._model.plain import from_record, label, to_record
from ckptfmt._model.records import Global, Record
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.torch_arrays import is_torch_tensor

Path = tuple[Any, ...]

ATOMS = frozenset({type(None), bool, int, float, str, bytes})
# A tree's copy has an ordinary dict for each of these.
DICTS = frozenset({dict, ReadOnlyDict, MappingProxyType})
# No tree that `rebuild` made has a path this long, under any root. One that was changed since may.
_LONGEST_PATH = 2 * limits.NESTING


def is_leaf(value: Any) -> bool:
    """Tell whether a value is one that a tree holds as it is, without looking inside."""
    cls = type(value)
    if cls in ATOMS or cls is Tensor or cls is Global:
        return True
    return (cls is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject


def path_text(path: Path) -> str:
    """Spell a path, as in "state/history/0"."""
    return "/".join(key if type(key) is str else label(key) for key in path)


def unstorable(value: Any, path: Path) -> UsageError:
    """Return the error for a value that a tree cannot hold."""
    cls = type(value)
    return UsageError(
        f"{path_text(path)} is a {cls.__module__}.{cls.__qualname__}, which a checkpoint "
        "cannot hold; store its contents as plain data and arrays"
    )


def too_deep(path: Path) -> UsageError:
    """Return the error for a path that is longer than a tree's may be."""
    return UsageError(
        f"{path_text(path[:4])}/... contains itself, or is nested more than {limits.NESTING} deep"
    )


def _has_only_atoms(value: Any) -> bool:
    """Tell whether a value is a sequence of atoms, as the long list of a random state is."""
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
            raise too_deep(path)
        cls = type(value)
        if cls is list or cls is tuple:
            if (change is _unchanged or not atoms) and _has_only_atoms(value):
                return cls(value)
            return cls([visit(item, (*path, index)) for index, item in enumerate(value)])
        if cls in DICTS:
            return {visit(k, (*path, k)): visit(v, (*path, k)) for k, v in value.items()}
        if cls is Record:
            return visit_record(value, path)
        return visit_plain_data(value, path)

    def visit_record(record: Record, path: Path) -> Record:
        if id(record) not in records:
            copy = Record(record.cls)
            # Noted first, since it may contain itself. The original is kept so that its id is.
            records[id(record)] = record, copy
            fill_record(copy, record, lambda part, key: visit(part, (*path, key)))
        return records[id(record)][1]

    def visit_plain_data(value: Any, path: Path) -> Any:
        parts = to_record(value)
        if parts is None and is_torch_tensor(value):
            return Tensor(value)
        if parts is None:
            raise unstorable(value, path)
        # The classes that describe plain data are no part of the content.
        class_ids = {id(part) for part in (parts.cls, *parts.args) if type(part) is Global}

        def visit_part(part: Any, key: Any) -> Any:
            return part if id(part) in class_ids else visit(part, (*path, key))

        return from_record(fill_record(Record(parts.cls), parts, visit_part))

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
    """Yield every leaf and every record, with where it is. A record is entered only once.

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
        if len(path) > _LONGEST_PATH:
            raise too_deep(path)
        pending.extend(((*path, key), child) for key, child in reversed(_children(value, path)))


def _children(value: Any, path: Path) -> list[tuple[Any, Any]]:
    """Return a container's parts, each with its key. A dict's keys are parts too."""
    if type(value) in (list, tuple):
        return list(enumerate(value))
    if type(value) in DICTS:
        return [(key, child) for key, item in value.items() for child in (key, item)]
    record = value if type(value) is Record else to_record(value)
    if record is None:  # It was put into one of a checkpoint's containers afterwards.
        raise unstorable(value, path)
    children: list[tuple[Any, Any]] = []
    fill_record(Record(record.cls), record, lambda child, key: children.append((key, child)))
    # The class of plain data is no part of the content.
    return children if record is value else children[1:]
