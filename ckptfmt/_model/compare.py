"""Exact comparison of typed trees."""

import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from ckptfmt._model.plain import label, to_record
from ckptfmt._model.records import Record
from ckptfmt._model.tensor import Tensor, same_bits
from ckptfmt._model.tree import DICTS, Path, is_leaf, unstorable


class _Absent:
    def __repr__(self) -> str:
        return "nothing"


ABSENT = _Absent()


Difference = tuple[Path, Any, Any]


def differences(a: Any, b: Any, path: Path = ()) -> Iterator[Difference]:
    """Yield each place where two trees differ in type or in bits, with both values there.

    NaN equals NaN, 1 differs from 1.0, and the order of a dict's keys doesn't count.
    """
    compared: set[tuple[Record, Record]] = set()

    def visit(a: Any, b: Any, path: Path) -> Iterator[Difference]:
        if type(a) in DICTS and type(b) in DICTS:
            yield from visit_dicts(a, b, path)
        elif type(a) is not type(b):
            yield path, _as_plain(a), _as_plain(b)
        elif is_leaf(a):
            if not _same_leaf(a, b):
                yield path, a, b
        elif isinstance(a, dict):
            yield from visit_dicts(a, b, path)
        elif type(a) in (list, tuple):
            yield from visit_sequences(a, b, path)
        elif type(a) is not Record:
            yield from visit(_parts(a, path), _parts(b, path), path)
        elif (a, b) not in compared:
            compared.add((a, b))
            yield from visit(_parts(a, path), _parts(b, path), path)

    def visit_dicts(a: Any, b: Any, path: Path) -> Iterator[Difference]:
        items_a, items_b = _by_key(a), _by_key(b)
        for mark, (key, _) in (items_a | items_b).items():
            _, value_a = items_a.get(mark, (key, ABSENT))
            _, value_b = items_b.get(mark, (key, ABSENT))
            yield from visit(value_a, value_b, (*path, key))

    def visit_sequences(a: Any, b: Any, path: Path) -> Iterator[Difference]:
        if len(a) != len(b):
            yield path, a, b
            return
        for index, (item_a, item_b) in enumerate(zip(a, b, strict=True)):
            yield from visit(item_a, item_b, (*path, index))

    return visit(a, b, path)


def same(a: Any, b: Any) -> bool:
    """Tell whether two trees agree in every type and bit."""
    return next(differences(a, b), None) is None


def _as_plain(value: Any) -> Any:
    return dict(value) if type(value) in DICTS else value


def _by_key(mapping: dict[Any, Any]) -> dict[Any, tuple[Any, Any]]:
    """Return a dict's items, each under a mark by which to find its like in another dict.

    Keys that are equal only to themselves are matched by their position.
    """
    return {
        (position,) if type(key) in (Record, Tensor) else label(key): (key, value)
        for position, (key, value) in enumerate(mapping.items())
    }


def _parts(value: Any, path: Path) -> dict[str, Any]:
    """Return the parts of a record, or of plain data, by name."""
    record = value if type(value) is Record else to_record(value)
    if record is None:
        raise unstorable(value, path)
    return {name: getattr(record, name) for name in Record.__slots__}


def _same_leaf(a: Any, b: Any) -> bool:
    if type(a) is Tensor:
        return same_bits(a, b)
    if type(a) is float:
        return struct.pack("d", a) == struct.pack("d", b) or (a != a and b != b)
    if isinstance(a, np.ndarray | np.generic):
        return (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
    return bool(a == b)
