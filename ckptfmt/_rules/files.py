"""Rules, from and to TOML."""

import os
import re
from collections.abc import Sequence
from dataclasses import MISSING, fields, replace
from typing import Any, TypeVar

import msgspec
import numpy as np

from ckptfmt._model.errors import CheckpointError, InvalidFileError
from ckptfmt._rules import toml
from ckptfmt._rules.layouts import Layout
from ckptfmt._rules.rules import AddPrefix, Drop, Move, Rule, Rules, Select, StripPrefix
from ckptfmt._rules.steps import STEP_NAMES, STEPS, Step
from ckptfmt._storage.files import name_of
from ckptfmt._storage.source import errors_at

T = TypeVar("T")

RulesLike = str | os.PathLike[str] | Rules | Sequence[Rule] | None

_SIMPLE: dict[str, Any] = {
    "strip_prefix": StripPrefix,
    "add_prefix": AddPrefix,
    "select": Select,
    "drop": Drop,
}
_SIMPLE_NAMES = {cls: name for name, cls in _SIMPLE.items()}
_MOVE_KEYS = ["from", *(field.name for field in fields(Move)[1:])]
_SETTINGS = ["graph", "proven", "ignore_extra", "keep_missing"]


def as_rules(given: RulesLike) -> Rules:
    if isinstance(given, str | os.PathLike):
        return read(given)
    return given if isinstance(given, Rules) else Rules(given or ())


def read(path: str | os.PathLike[str]) -> Rules:
    """Read a rules file."""
    text, name = toml.read_text(path), name_of(path)
    headers = re.finditer(r"(?im)^[ \t]*\[\[\s*rule\s*\]\]", text)
    lines = [text.count("\n", 0, header.start()) + 1 for header in headers]
    with errors_at(name):
        table = toml.keywords(toml.parse(text), [*_SETTINGS, "rule", "unchanged"])
        if not table:
            raise InvalidFileError("this file has no rules")
        listed, rules, places = table.pop("rule", []), [], []
        if not isinstance(listed, list):
            raise InvalidFileError("each rule starts with [[rule]], in double brackets")
        for index, entry in enumerate(listed):
            place = f"rule {index + 1}" + (f" (line {lines[index]})" if index < len(lines) else "")
            places.append(f"{name}, {place}")
            try:
                rules.append(_rule(entry))
            except CheckpointError as error:
                raise InvalidFileError(f"{place}: {error.message}") from None
        return replace(_build(Rules, table), rules=rules, _places=places)


def _rule(entry: Any) -> Rule:
    table = toml.keywords(entry, [*_SIMPLE, *_MOVE_KEYS, *STEPS])
    if stray := [key for key in table if key in STEPS]:
        raise InvalidFileError(f"{stray[0]} goes in the steps: steps = [{{ {stray[0]} = ... }}]")
    if "from" in table and not table.keys() & _SIMPLE.keys():
        steps = table.pop("steps", [])
        steps = [_step(step) for step in (steps if isinstance(steps, list) else [steps])]
        return replace(_build(Move, table), steps=steps)
    table.pop("evidence", None)
    if len(table) != 1 or not table.keys() <= _SIMPLE.keys():
        raise InvalidFileError(f"a rule has `from`, or else just one of {', '.join(_SIMPLE)}")
    [(key, value)] = table.items()
    return _build(_SIMPLE[key], {fields(_SIMPLE[key])[0].name: value})  # type: ignore[no-any-return]


def _step(entry: Any) -> Step:
    """A bare name, a name with its first argument, or a name with a table of arguments."""
    table = toml.keywords({entry: {}} if isinstance(entry, str) else entry, STEPS)
    if len(table) != 1:
        raise InvalidFileError(f"each step is one table with one key, not {entry!r}")
    [(name, value)] = table.items()
    arguments = [_key(field.name) for field in fields(STEPS[name])]
    if not isinstance(value, dict):
        value = {} if value is True else {arguments[0] if arguments else name: value}
    try:
        return _build(STEPS[name], toml.keywords(value, arguments))  # type: ignore[no-any-return]
    except CheckpointError as error:
        raise InvalidFileError(f"{name}: {error.message}") from None


def _key(field: str) -> str:
    """Python can't call an argument `from`."""
    return "from" if field == "source" else field


def _build(cls: type[T], table: dict[str, Any]) -> T:
    """Make a dataclass from a table, checking each value against its field's type."""
    values = {}
    for field in fields(cls):  # type: ignore[arg-type]
        if (key := _key(field.name)) in table:
            value = table[key]
            is_keyword = field.name in ("slots", "value") and isinstance(value, str)
            try:
                values[field.name] = msgspec.convert(
                    value.lower() if is_keyword else value, field.type
                )
            except msgspec.ValidationError as error:
                raise InvalidFileError(f"{key} = {toml.text_of(value)}: {error}") from None
        elif field.default is MISSING and field.default_factory is MISSING:
            raise InvalidFileError(f"{key} is missing")
    return cls(**values)


def dumps(rules: Rules) -> str:
    """Rules as the text of a file."""
    settings = _given(rules)
    sections = [
        "\n".join(toml.statement(key, settings[key]) for key in _SETTINGS if key in settings)
    ]
    if rules.unchanged:
        pins = (toml.statement(name, digest) for name, digest in rules.unchanged.items())
        sections.append("\n".join(["[unchanged]", *pins]))
    for rule in rules.rules:
        if isinstance(rule, Move):
            table = {
                "from": rule.source,
                **_given(rule),
                "steps": list(map(_step_entry, rule.steps)),
            }
            table = {key: table[key] for key in _MOVE_KEYS if table.get(key)}
        else:
            table = {_SIMPLE_NAMES[type(rule)]: next(iter(_given(rule).values()))}
        sections.append("\n".join(["[[rule]]", *(toml.statement(k, v) for k, v in table.items())]))
    return "\n\n".join(filter(None, sections)) + "\n"


def _step_entry(step: Any) -> Any:
    name, given = STEP_NAMES[type(step)], _given(step)
    if isinstance(step, Layout):
        return {name: {_key(field): value for field, value in given.items()}}
    if not given:
        return name
    first = fields(step)[0].name
    return {name: given[first] if given.keys() == {first} and name != "slice" else given}


def _given(value: Any) -> dict[str, Any]:
    """A dataclass's fields that differ from their defaults."""
    values = {field: _as_in_toml(getattr(value, field.name)) for field in fields(value)}
    return {field.name: own for field, own in values.items() if own != _as_in_toml(field.default)}


def _as_in_toml(value: Any) -> Any:
    """From Python, an argument may be a range, a tuple or NumPy's."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return list(map(_as_in_toml, value)) if isinstance(value, list | tuple | range) else value
