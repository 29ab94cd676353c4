"""Configs, to and from records: dataclasses, enums, subclasses of plain types, and libraries' own.

The records are those that pickle would write. One comes back as an instance only of a class that
the program already has, and that is of these kinds. Its constructor is never called.
"""

import dataclasses
import enum
import re
import sys
from collections import OrderedDict
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from ckptfmt._live import omega
from ckptfmt._live.classes import LoadedClasses, attributes_in, name_of, set_attributes
from ckptfmt._model import plain
from ckptfmt._model.records import Global, Record
from ckptfmt._model.tree import ATOMS, DICTS

_TRANSFORMERS_BASES = ("PreTrainedConfig", "PretrainedConfig", "GenerationConfig")
# What TrainingArguments notes of the process that it is in.
_NOT_SETTINGS = ("distributed_state", "__cached__setup_devices")
# Given a repository's name here, transformers would fetch a kernel from it and run that.
_KERNEL_SETTING = "_implementation_internal"
_SETTINGS_NAME = re.compile(
    r"conf|cfg|args$|arguments|h(yper)?_?param|settings|opt(ion)?s$|namespace", re.I
)
_SCALARS = (str, int, float)


class Fields(dict[Any, Any]):
    """The fields of a config whose class the program lacks, as keys and as attributes."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


def has_fields(cls: type) -> bool:
    """Tell whether a class is a dataclass, or one of transformers' configs."""
    return dataclasses.is_dataclass(cls) or any(
        base.__name__ in _TRANSFORMERS_BASES and base.__module__.startswith("transformers.")
        for base in cls.__mro__
    )


def _base_of(cls: type) -> type | None:
    """Return the built-in class that can make an instance of a config's class, or else None."""
    if cls in ATOMS or cls in DICTS or plain.is_plain_class(name_of(cls)):
        return None
    if cls in (Global, Record) or issubclass(cls, np.generic) or hasattr(cls, "__del__"):
        return None
    for base in (enum.Enum, *_SCALARS, OrderedDict, dict):
        if issubclass(cls, base):
            return base
    if issubclass(cls, tuple):
        return tuple if hasattr(cls, "_fields") else None
    return object if has_fields(cls) else None


def is_config(value: Any) -> bool:
    return omega.is_config(value) or _base_of(type(value)) is not None


def is_namespace(value: Any) -> bool:
    return isinstance(
        value, (SimpleNamespace, getattr(sys.modules.get("argparse"), "Namespace", ()))
    )


def is_refillable(value: Any) -> bool:
    """Tell whether a value is a config whose fields may be changed."""
    if omega.is_config(value):
        return not omega.is_read_only(value)
    is_frozen = getattr(getattr(value, "__dataclass_params__", None), "frozen", False)
    return is_namespace(value) or (_base_of(type(value)) is object and not is_frozen)


def holds_settings(keyword: str, value: Any) -> bool:
    """Tell by its keyword or its class whether a value holds a user's choices, and not progress."""
    is_holder = isinstance(value, dict) or is_config(value) or is_namespace(value)
    return is_holder and any(map(_SETTINGS_NAME.search, (keyword, type(value).__name__)))


def fields_of(value: Any) -> dict[str, Any]:
    """Return an instance's attributes."""
    attributes = attributes_in(object.__getstate__(value))
    return {name: item for name, item in attributes.items() if name not in _NOT_SETTINGS}


def as_plain(value: Any) -> Any:
    """Return a config as a dict, a list, a tuple or a scalar, and any other value as it is."""
    if omega.is_config(value):
        return omega.values(value)
    base = _base_of(type(value))
    if base is enum.Enum:
        return value.value
    if base is str:
        return str.__str__(value)
    if base is object:
        return fields_of(value)
    return value if base is None else base(value)


def to_record(value: Any) -> Record | dict[Any, Any] | None:
    """Take a config apart, one level deep; None for any other value."""
    if type(value) is Fields:
        return dict(value)
    if omega.is_config(value):
        saved = omega.contents(value)
        return Record(omega.DICT if type(saved) is dict else omega.LIST, (saved,))
    base = _base_of(type(value))
    if base is None:
        return None
    record = Record(name_of(type(value)), new=True)
    if base is not enum.Enum:
        record.state = _pickled_state(value)
    if base is tuple:
        record.args = tuple(value)
    elif issubclass(base, dict):
        record.entries = list(value.items())
        if not _only_repeats_entries(fields_of(value), value):
            return None
    elif base is not object:
        record.args = (as_plain(value),)
    return record


def _pickled_state(value: Any) -> Any:
    """Return an instance's attributes in the form that unpickling would take."""
    fields = fields_of(value)
    if not fields or hasattr(value, "__dict__"):
        return fields or None
    # A frozen dataclass with slots takes a list.
    if dataclasses.is_dataclass(value) and hasattr(value, "__setstate__"):
        return [fields[field.name] for field in dataclasses.fields(value)]
    return None, fields


def _only_repeats_entries(attributes: dict[str, Any], entries: Any) -> bool:
    """Tell whether a dict's subclass is mere data. One with more may be a lazy importer."""
    return all(name in entries for name in attributes)


def from_record(record: Record, convert: Callable[[Any], Any], classes: LoadedClasses) -> Any:
    """Build the config that a record describes. `convert` builds its parts.

    Raises:
        ValueError: it describes none, or the program lacks its class.
    """
    if record.cls in (omega.DICT, omega.LIST):
        return omega.create(convert(omega.saved_contents(record)), Fields)
    cls = classes.get(record.cls)
    base: Any = cls and _base_of(cls)
    if cls is None or base is None or record.kwargs or record.items:
        raise ValueError("it is no config")
    args = convert(record.args)
    if issubclass(cls, enum.Enum):
        return _member(cls, *args)
    if args and not record.new:
        raise ValueError("it is made by its constructor")
    instance: Any = base.__new__(cls, *([args] if base is tuple else args))
    attributes = _attributes(cls, convert(record.state))
    if issubclass(base, dict):
        for key, item in convert(record.entries):
            base.__setitem__(instance, key, item)
        if not _only_repeats_entries(attributes, dict.keys(instance)):
            raise ValueError("it is no mere dict")
    set_attributes(instance, attributes)
    return instance


def _member(cls: type[enum.Enum], value: Any) -> enum.Enum:
    for member in cls.__members__.values():
        if member.value == value:
            return member
    if issubclass(cls, enum.Flag) and type(value) is int:
        return cls(value)
    raise ValueError("its enum has no such member")


def _attributes(cls: type, state: Any) -> dict[str, Any]:
    if type(state) is list and dataclasses.is_dataclass(cls):
        return dict(zip((field.name for field in dataclasses.fields(cls)), state, strict=True))
    return {
        name: None if name.endswith(_KERNEL_SETTING) and "/" in str(value) else value
        for name, value in attributes_in(state).items()
    }


def without_class(record: Record, convert: Callable[[Any], Any]) -> Any:
    """Return the data of an instance whose class the program lacks, or else the record."""
    if not record.new or record.kwargs or record.items:
        return record
    if record.entries and not record.args:
        return Fields(convert(record.entries))
    if record.args and record.state is None:
        return convert(record.args[0] if len(record.args) == 1 else record.args)
    if not record.args and type(record.state) in (dict, tuple):
        return Fields(attributes_in(convert(record.state)))
    return record
