"""Plain data: the classes that are taken apart into records, and built again from them.

Building one calls a constructor chosen here, on arguments checked here. A record that
doesn't look as expected stays a record.
"""

import collections
import datetime
import pathlib
import re
import sys
from collections.abc import Callable
from importlib import import_module
from math import prod
from typing import Any

import numpy as np

from ckptfmt._model.dtypes import BY_NAME, Array
from ckptfmt._model.records import Global, Record

TYPES: dict[Global, type] = {
    Global("builtins", cls.__name__): cls
    for cls in (bool, bytes, dict, float, int, list, set, str, tuple)
}
_TYPE_NAMES = {cls: name for name, cls in TYPES.items()}

_NDARRAY = Global("numpy", "ndarray")
NUMPY_RECONSTRUCT = Global("numpy._core.multiarray", "_reconstruct")
NUMPY_SCALAR = Global("numpy._core.multiarray", "scalar")
NUMPY_FROM_BUFFER = Global("numpy._core.numeric", "_frombuffer")
NUMPY_DTYPE = Global("numpy", "dtype")

# These go by name, so that their modules are imported only when they are met.
_NAMESPACES = {Global("argparse", "Namespace"), Global("types", "SimpleNamespace")}
_VALUES = {
    *(Global("builtins", name) for name in ("complex", "range", "slice")),
    *(Global("datetime", name) for name in ("date", "datetime", "time", "timedelta", "timezone")),
    Global("decimal", "Decimal"),
}
_PATHS = (type(pathlib.Path()), pathlib.PurePosixPath, pathlib.PureWindowsPath)


def label(key: Any) -> str:
    """Return a key's repr, or a stand-in where Python refuses one, as for a very long integer."""
    try:
        return repr(key)
    except ValueError:
        return f"{type(key).__name__}#{hash(key):x}"


def to_record(value: Any) -> Record | None:
    """Take plain data apart, one level deep; None for any other value."""
    cls = type(value)
    name = Global(cls.__module__, cls.__name__)
    if cls is collections.OrderedDict:
        return Record(name, state=vars(value) or None, entries=list(value.items()))
    if cls is collections.defaultdict:
        factory = value.default_factory
        return Record(name, (_TYPE_NAMES.get(factory, factory),), entries=list(value.items()))
    if cls is collections.Counter:
        return Record(name, (dict(value),))
    if cls is collections.deque:
        return Record(name, (list(value), value.maxlen))
    if cls in (set, frozenset):
        return Record(name, (sorted(value, key=label),))
    if cls is bytearray:
        return Record(name, (bytes(value),))
    if _is_among(cls, _NAMESPACES):
        return Record(name, state=dict(vars(value)))
    if cls in _PATHS:
        return Record(Global("pathlib", cls.__name__), (str(value),))
    if _is_among(cls, _VALUES):
        args = (value.real, value.imag) if cls is complex else value.__reduce_ex__(4)[1]
        return Record(name, args)
    return _numpy_record(value)


def from_record(record: Record) -> Any:
    """Return the plain data that a record describes, or else the record itself."""
    build = _BUILDERS.get(record.cls) if isinstance(record.cls, Global) else None
    if build is None or record.kwargs:
        return record
    # Each builder empties the parts that it uses, so that none can be dropped unseen.
    rest = Record(record.cls, state=record.state, items=record.items, entries=record.entries)
    try:
        value = build(rest, *record.args)
    except (TypeError, ValueError, LookupError, ArithmeticError, AttributeError):
        return record
    return record if rest.state is not None or rest.items or rest.entries else value


def is_plain_class(name: Global) -> bool:
    """Tell whether records of this class may describe plain data."""
    return name in _BUILDERS


def _class_named(name: Global) -> type:
    """Import a class. Only the names in this module's tables may be given."""
    cls: type = getattr(import_module(name.module), name.name)
    return cls


def _is_among(cls: type, names: set[Global]) -> bool:
    name = Global(cls.__module__, cls.__name__)
    return name in names and cls is _class_named(name)


def _require(condition: object) -> None:
    """Give up building, so that the record stays a record, unless the condition holds."""
    if not condition:
        raise ValueError


def _with_contents(value: Any, rest: Record) -> Any:
    """Move into a new container whichever of a record's remaining parts it can hold."""
    if isinstance(value, dict):
        for key, item in rest.entries:
            value[key] = item
        rest.entries = []
    if isinstance(value, collections.deque):
        value.extend(rest.items)
        rest.items = []
    has_attributes = type(value) is collections.OrderedDict or _is_among(type(value), _NAMESPACES)
    if has_attributes and type(rest.state) is dict:
        # An attribute named like a method would hide that method from us.
        _require(all(type(key) is str and not hasattr(type(value), key) for key in rest.state))
        vars(value).update(rest.state)
        rest.state = None
    return value


def _constructor(cls: type | Global, *accepted: type) -> Callable[..., Any]:
    """Return a builder that calls a class, if its arguments are all of the accepted types."""

    def build(rest: Record, *args: Any) -> Any:
        _require(all(type(arg) in accepted for arg in args))
        made = (_class_named(cls) if isinstance(cls, Global) else cls)(*args)
        return _with_contents(made, rest)

    return build


def _defaultdict(rest: Record, factory: Global | None = None) -> Any:
    return _with_contents(collections.defaultdict(TYPES[factory] if factory else None), rest)


def _numpy_record(value: Any) -> Record | None:
    """Take a NumPy dtype, scalar or array apart as NumPy's pickles do."""
    if isinstance(value, np.dtype):
        if value.isbuiltin == 2:
            return Record(NUMPY_DTYPE, (Global("ml_dtypes", value.name),))
        parts: Any = value.__reduce__()
        return Record(NUMPY_DTYPE, parts[1], state=parts[2])
    if isinstance(value, np.generic):
        return Record(NUMPY_SCALAR, (value.dtype, value.tobytes()))
    if type(value) is np.ndarray:
        data = list(value.flat) if value.dtype == object else value.tobytes()
        state = (1, value.shape, value.dtype, False, data)
        return Record(NUMPY_RECONSTRUCT, (_NDARRAY, (0,), b"b"), state=state)
    return None


def _dtype(rest: Record, code: Any, *_flags: Any) -> np.dtype[Any]:
    # NumPy's own __setstate__ believes the flags and sizes that it is given.
    state, rest.state = rest.state, None
    if isinstance(code, Global):
        _require(code.module == "ml_dtypes")
        return BY_NAME[code.name].numpy()
    _require(re.fullmatch(r"[biufcSUVOMm]\d{1,8}", code))
    _, order, subarray, names, fields = state[:5]
    if subarray is not None:
        _require(isinstance(subarray[0], np.dtype))
        return np.dtype((subarray[0], subarray[1]))
    if names is not None:
        formats, offsets = zip(*(fields[name] for name in names), strict=True)
        _require(all(isinstance(part, np.dtype) and not part.hasobject for part in formats))
        layout = {"names": names, "formats": formats, "offsets": offsets, "itemsize": state[5]}
        return np.dtype(layout)  # type: ignore[call-overload, no-any-return]
    if code[0] in "Mm":
        unit, count = state[8][1][:2]
        unit = _checked_bytes(unit).decode()
        code += "" if unit == "generic" else f"[{int(count)}{unit}]"
    dtype: np.dtype[Any] = np.dtype("O" if code[0] == "O" else code)
    ordered = dtype.newbyteorder(order)
    return dtype if ordered.isnative else ordered


def _checked_bytes(data: Any) -> bytes:
    _require(type(data) in (bytes, bytearray))
    return bytes(data)


def array_from_bytes(data: Any, dtype: np.dtype[Any], shape: Any, order: Any = "C") -> Array:
    """Copy bytes into a new array. Raise ValueError unless they are just what it holds."""
    raw = _checked_bytes(data)
    _require(isinstance(dtype, np.dtype) and not dtype.hasobject)
    _require(all(type(n) is int and n >= 0 for n in shape))
    _require(len(raw) == prod(shape) * dtype.itemsize and dtype.itemsize)
    _require(dtype.kind != "U" or _is_text(np.frombuffer(raw, dtype.byteorder + "u4")))
    return np.frombuffer(raw, dtype).reshape(shape, order=order).copy(order)


def _is_text(code_points: Array) -> bool:
    return bool((code_points <= sys.maxunicode).all())


def _from_buffer(
    rest: Record, data: Any, dtype: np.dtype[Any], shape: Any, order: Any, axes: Any = None
) -> Array:
    if axes is None:
        return array_from_bytes(data, dtype, shape, order)
    return array_from_bytes(data, dtype, shape).transpose(axes)


def _array(rest: Record, cls: Global, *_placeholders: Any) -> Array:
    _require(cls == _NDARRAY)
    (_, shape, dtype, fortran, data), rest.state = rest.state, None
    if isinstance(dtype, np.dtype) and dtype.kind == "O":
        _require(type(data) is list)
        return np.fromiter(data, object, len(data)).reshape(shape)
    return array_from_bytes(data, dtype, shape, "F" if fortran is True else "C")


def _scalar(rest: Record, dtype: np.dtype[Any], data: Any) -> Any:
    if isinstance(dtype, np.dtype) and dtype.kind in "SU" and not dtype.itemsize:
        return dtype.type()
    return array_from_bytes(data, dtype, ())[()]


_NONE = type(None)
_BUILDERS: dict[Global, Callable[..., Any]] = {
    Global("collections", "OrderedDict"): _constructor(collections.OrderedDict, list),
    Global("collections", "defaultdict"): _defaultdict,
    Global("collections", "Counter"): _constructor(collections.Counter, dict),
    Global("collections", "deque"): _constructor(collections.deque, list, tuple, int, _NONE),
    Global("builtins", "set"): _constructor(set, list),
    Global("builtins", "frozenset"): _constructor(frozenset, list),
    Global("builtins", "bytes"): _constructor(bytes),
    Global("builtins", "bytearray"): _constructor(bytearray, bytes, str),
    **{name: _constructor(name) for name in _NAMESPACES},
    **{Global("pathlib", cls.__name__): _constructor(cls, str) for cls in _PATHS},
    **{
        name: _constructor(
            name, int, float, str, bytes, _NONE, datetime.timedelta, datetime.timezone
        )
        for name in _VALUES
    },
    NUMPY_DTYPE: _dtype,
    NUMPY_RECONSTRUCT: _array,
    NUMPY_SCALAR: _scalar,
    NUMPY_FROM_BUFFER: _from_buffer,
}
