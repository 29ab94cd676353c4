"""Exact comparison of typed trees."""

import struct
from collections.abc import Iterator
from types import MappingProxyType
from typing import Any

import numpy as np

from ckptfmt._model.plain import label, to_record
from ckptfmt._model.records import Record
from ckptfmt._model.tensor import Tensor, same_bits
from ckptfmt._model.tree import Path, is_leaf


class _Absent:
    def __repr__(self) -> str:
        return "nothing"


ABSENT = _Absent()


def differences(a: Any, b: Any, path: Path = ()) -> Iterator[tuple[Path, Any, Any]]:
    """Each place where two trees differ in type or in bits, with both values there.

    NaN equals NaN, 1 differs from 1.0, and the order of a dict's keys doesn't count.
    """
    compared: set[tuple[Record, Record]] = set()

    def visit(a: Any, b: Any, path: Path) -> Iterator[tuple[Path, Any, Any]]:
        a, b = (dict(v) if type(v) is MappingProxyType else v for v in (a, b))
        if type(a) is not type(b) or (is_leaf(a) and not _same_leaf(a, b)):
            yield path, a, b
        elif isinstance(a, dict):
            ours, theirs = _by_key(a), _by_key(b)
            for mark, (key, _) in (ours | theirs).items():
                pair = (side.get(mark, (key, ABSENT))[1] for side in (ours, theirs))
                yield from visit(*pair, (*path, key))  # type: ignore[call-arg]
        elif type(a) in (list, tuple):
            if len(a) != len(b):
                yield path, a, b
            else:
                for index, (x, y) in enumerate(zip(a, b, strict=True)):
                    yield from visit(x, y, (*path, index))
        elif type(a) is Record:
            if (a, b) not in compared:
                compared.add((a, b))
                yield from visit(_parts(a), _parts(b), path)
        elif not is_leaf(a):
            yield from visit(_parts(to_record(a)), _parts(to_record(b)), path)

    return visit(a, b, path)


def same(a: Any, b: Any) -> bool:
    return next(differences(a, b), None) is None


def _by_key(mapping: dict[Any, Any]) -> dict[Any, tuple[Any, Any]]:
    """Keys that are equal only to themselves are matched by their position."""
    return {
        (position,) if type(key) in (Record, Tensor) else label(key): (key, value)
        for position, (key, value) in enumerate(mapping.items())
    }


def _parts(record: Any) -> dict[str, Any]:
    return {name: getattr(record, name) for name in Record.__slots__}


def _same_leaf(a: Any, b: Any) -> bool:
    if type(a) is Tensor:
        return same_bits(a, b)
    if type(a) is float:
        return struct.pack("d", a) == struct.pack("d", b) or (a != a and b != b)
    if isinstance(a, np.ndarray | np.generic):
        return (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
    return bool(a == b)
