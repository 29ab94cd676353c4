"""Rules, from and to TOML."""

import os
import re
from collections.abc import Sequence
from dataclasses import MISSING, fields, replace
from typing import Any, TypeVar

import msgspec
import numpy as np

from ckptfmt._model.errors import CheckpointError, InvalidFileError
from ckptfmt._rules import folds, toml  # noqa: F401  Importing the folds enters them in STEPS.
from ckptfmt._rules.layouts import Layout
from ckptfmt._rules.rules import AddPrefix, Drop, Move, Rule, Rules, Select, StripPrefix
from ckptfmt._rules.steps import STEP_NAMES, STEPS, Slice, Step
from ckptfmt._storage.files import name_of
from ckptfmt._storage.source import errors_at

T = TypeVar("T")

RulesLike = str | os.PathLike[str] | Rules | Sequence[Rule] | None

# The rules that are one key and its value.
_SIMPLE_RULES: dict[str, type[Rule]] = {
    "strip_prefix": StripPrefix,
    "add_prefix": AddPrefix,
    "select": Select,
    "drop": Drop,
}
_SIMPLE_KEYS = {rule_class: key for key, rule_class in _SIMPLE_RULES.items()}
_MOVE_KEYS = ["from", *(field.name for field in fields(Move)[1:])]
_SETTINGS = ["graph", "proven", "ignore_extra", "keep_missing", "same", "tied"]
_TABLES = ["unmatched", "unchanged"]
# The fields whose text is a keyword, and so may be typed in any case.
_KEYWORD_FIELDS = ("slots", "value")
_RULE_HEADER = re.compile(r"^[ \t]*\[\[\s*rule\s*\]\]", re.IGNORECASE | re.MULTILINE)


def as_rules(given: RulesLike) -> Rules:
    """Return the rules that a caller means by a path, a list of rules, a `Rules` or None."""
    if isinstance(given, Rules):
        return given
    if isinstance(given, str | os.PathLike):
        return read(given)
    return Rules(given) if given else Rules()


def read(path: str | os.PathLike[str]) -> Rules:
    """Read a rules file."""
    text, file_name = toml.read_text(path), name_of(path)
    with errors_at(file_name):
        table = toml.keywords(toml.parse(text), [*_SETTINGS, *_TABLES, "config", "rule"])
        if not table:
            raise InvalidFileError("this file has no rules")
        entries = table.pop("rule", [])
        if not isinstance(entries, list):
            raise InvalidFileError("each rule starts with [[rule]], in double brackets")
        positions = _positions(text, len(entries))
        rules = []
        for position, entry in zip(positions, entries, strict=True):
            try:
                rules.append(_read_rule(entry))
            except CheckpointError as error:
                raise InvalidFileError(f"{position}: {error.message}") from None
        return replace(
            _build(Rules, table),
            rules=rules,
            _positions=[f"{file_name}, {position}" for position in positions],
        )


def _positions(text: str, count: int) -> list[str]:
    """Say where each of a file's rules is. tomllib gives no line numbers."""
    positions = [f"rule {number}" for number in range(1, count + 1)]
    for index, header in zip(range(count), _RULE_HEADER.finditer(text), strict=False):
        line = text.count("\n", 0, header.start()) + 1
        positions[index] += f" (line {line})"
    return positions


def _read_rule(entry: Any) -> Rule:
    table = toml.keywords(entry, [*_SIMPLE_RULES, *_MOVE_KEYS, *STEPS])
    for key in table:
        if key in STEPS:
            raise InvalidFileError(f"{key} goes in the steps: steps = [{{ {key} = ... }}]")
    if "from" in table and table.keys().isdisjoint(_SIMPLE_RULES):
        entries = table.pop("steps", [])
        if not isinstance(entries, list):
            entries = [entries]
        steps = [_read_step(step) for step in entries]
        return replace(_build(Move, table), steps=steps)
    table.pop("evidence", None)
    if len(table) != 1 or table.keys().isdisjoint(_SIMPLE_RULES):
        raise InvalidFileError(f"a rule has `from`, or else just one of {', '.join(_SIMPLE_RULES)}")
    [(key, value)] = table.items()
    [field] = fields(_SIMPLE_RULES[key])
    return _build(_SIMPLE_RULES[key], {field.name: value})


def _read_step(entry: Any) -> Step:
    """Read a bare name, a name with its first argument, or a name with a table of arguments."""
    table = toml.keywords({entry: {}} if isinstance(entry, str) else entry, STEPS)
    if len(table) != 1:
        raise InvalidFileError(f"each step is one table with one key, not {entry!r}")
    [(name, value)] = table.items()
    keys = [_key_of(field.name) for field in fields(STEPS[name])]
    if isinstance(value, dict):
        arguments = value
    elif value is True:
        arguments = {}
    else:
        # A step that takes no argument is left to complain of an unknown key.
        arguments = {keys[0] if keys else name: value}
    try:
        step: Step = _build(STEPS[name], toml.keywords(arguments, keys))
    except CheckpointError as error:
        raise InvalidFileError(f"{name}: {error.message}") from None
    return step


def _key_of(field_name: str) -> str:
    """Return a field's key in a file. Python can't call an argument `from`."""
    return "from" if field_name == "source" else field_name


def _build(cls: type[T], table: dict[str, Any]) -> T:
    """Make a dataclass from a table, checking each value against its field's type."""
    values = {}
    for field in fields(cls):  # type: ignore[arg-type]
        key = _key_of(field.name)
        if key not in table:
            if field.default is MISSING and field.default_factory is MISSING:
                raise InvalidFileError(f"{key} is missing")
            continue
        value = table[key]
        if field.name in _KEYWORD_FIELDS and isinstance(value, str):
            value = value.lower()
        try:
            values[field.name] = msgspec.convert(value, field.type)
        except msgspec.ValidationError as error:
            raise InvalidFileError(f"{key} = {toml.text_of(table[key])}: {error}") from None
    return cls(**values)


def dumps(rules: Rules) -> str:
    """Return rules as the text of a file."""
    given = _given_fields(rules)
    sections = []
    if settings := {key: given[key] for key in _SETTINGS if key in given}:
        sections.append(_statements(settings))
    tables = {key: getattr(rules, key) for key in _TABLES}
    tables |= {f"config.{toml.text_of(name)}": table for name, table in rules.config.items()}
    sections += [f"[{key}]\n{_statements(dict(table))}" for key, table in tables.items() if table]
    sections += ["[[rule]]\n" + _statements(_rule_table(rule)) for rule in rules.rules]
    return "\n\n".join(sections) + "\n"


def _statements(table: dict[str, Any]) -> str:
    return "\n".join(toml.statement(key, value) for key, value in table.items())


def _rule_table(rule: Rule) -> dict[str, Any]:
    """Return a rule as a file has it."""
    given = _given_fields(rule)
    if not isinstance(rule, Move):
        [value] = given.values()
        return {_SIMPLE_KEYS[type(rule)]: value}
    given["steps"] = [_step_entry(step) for step in rule.steps]
    return {key: given[key] for key in _MOVE_KEYS if given.get(key)}


def _step_entry(step: Any) -> Any:
    """Return a step in the shortest of its three forms that is still clear."""
    name, arguments = STEP_NAMES[type(step)], _given_fields(step)
    if not arguments:
        return name
    # A slice's lone number could be taken for its stop.
    if not isinstance(step, Layout | Slice) and list(arguments) == [fields(step)[0].name]:
        [value] = arguments.values()
        return {name: value}
    return {name: arguments}


def _given_fields(instance: Any) -> dict[str, Any]:
    """Return a dataclass's fields that differ from their defaults, by their keys in a file."""
    given = {}
    for field in fields(instance):
        value = _as_in_toml(getattr(instance, field.name))
        if value != _as_in_toml(field.default):
            given[_key_of(field.name)] = value
    return given


def _as_in_toml(value: Any) -> Any:
    """Return a value in TOML's types. From Python, it may be a range, a tuple or NumPy's."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, list | tuple | range):
        return [_as_in_toml(item) for item in value]
    return value
