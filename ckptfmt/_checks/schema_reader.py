"""From a schema file's text to a `Schema`, with errors that give the line."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from ckptfmt._checks.name_ranges import MOST_NAMES, unfold
from ckptfmt._checks.schema import ANY, VERSION, Form, Schema, SlotTable
from ckptfmt._model.dtypes import DType, dtype_named
from ckptfmt._model.errors import CheckpointError, InvalidFileError, UnsupportedError
from ckptfmt._model.options import command
from ckptfmt._rules import toml
from ckptfmt._rules.patterns import Patterns
from ckptfmt._storage.files import name_of
from ckptfmt._storage.source import errors_at

_Names = str | list[str]
# The keys of the file, and of each of its tables of slots, with the types of their values.
_KEYS: dict[str, Any] = {
    "version": int,
    "step": bool,
    "epoch": bool,
    "state": _Names,
    "allow_extra": _Names,
    "allow_inf": _Names,
    "dimensions": dict[str, int],
    "weights": dict[str, Any],
    "ties": dict[str, Any],
    "optimizers": dict[str, str],
    "slots": list[dict[str, Any]],
}
_SLOT_KEYS: dict[str, Any] = {
    "optimizer": str,
    "dtypes": dict[str, str],
    "parameters": _Names,
    "except": _Names,
}
_REQUIREMENT_KEYS = {"weights", "optimizers", "slots", "state", "step", "epoch"}
_MOST_NAMES_IN_ALL = 2 * MOST_NAMES

_LENGTH = r"(?:\d{1,18}|[A-Za-z_]\w*|\*|\?|-1)"
_FORM = re.compile(
    rf"(?P<dtypes>[\w.|*]*)(?:[\[(](?P<shape>(?:{_LENGTH},)*{_LENGTH}?)[\])])?", re.ASCII
)


def read_schema(path: str | os.PathLike[str]) -> Schema:
    text = toml.read_text(path)
    with errors_at(name_of(path)):
        return _Reader(text).read()


class _Reader:
    """The reading of one file, which counts the names that its ranges stand for."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._name_count = 0

    def read(self) -> Schema:
        table = self._checked_table(toml.parse(self._text), _KEYS)
        if table.get("version", VERSION) != VERSION:
            raise UnsupportedError(
                f"this release reads schemas of version {VERSION}; upgrade ckptfmt"
            )
        if not table.keys() & _REQUIREMENT_KEYS:
            raise InvalidFileError(f"this schema requires nothing; {command('schema')} writes one")
        weights: dict[str, Form] = {}
        for pattern, text in self._flattened(table.get("weights", {})):
            with self._errors_at_key(pattern):
                weights |= dict.fromkeys(self._unfold(pattern), _parse_form(text))
        ties: dict[str, str] = {}
        for pattern, weight in self._flattened(table.get("ties", {})):
            with self._errors_at_key(pattern):
                ties |= dict.fromkeys(self._unfold(pattern), weight)
        algorithms = table.get("optimizers", {})
        return Schema(
            counters=[counter for counter in ("step", "epoch") if table.get(counter)],
            state=self._patterns(table, "state"),
            allow_extra=self._patterns(table, "allow_extra"),
            allow_inf=self._patterns(table, "allow_inf"),
            dimensions=table.get("dimensions", {}),
            weights=weights,
            ties=ties,
            optimizers={name: algorithm.strip().lower() for name, algorithm in algorithms.items()},
            slots=[self._slot_table(slots) for slots in table.get("slots", [])],
        )

    def _slot_table(self, given: dict[str, Any]) -> SlotTable:
        table = self._checked_table(given, _SLOT_KEYS)
        forms = {}
        for slot, text in table.get("dtypes", {}).items():
            with self._errors_at_key(slot):
                forms[slot] = _parse_form(text)
        return SlotTable(
            optimizer=table.get("optimizer", "main"),
            forms=forms,
            parameters=self._patterns(table, "parameters") if "parameters" in table else None,
            excepted=self._patterns(table, "except"),
        )

    def _checked_table(self, given: dict[str, Any], types: dict[str, Any]) -> dict[str, Any]:
        """Return a table under the keys' proper spellings, with each value of its key's type."""
        table: dict[str, Any] = {}
        for key, value in given.items():
            with self._errors_at_key(key):
                [keyword] = toml.keywords({key: value}, types)
                if keyword in table:
                    raise InvalidFileError(f"the key {keyword!r} is there twice")
                try:
                    table[keyword] = msgspec.convert(value, types[keyword])
                except msgspec.ValidationError as error:
                    raise InvalidFileError(f"{key}: {error}") from None
        return table

    def _flattened(self, table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
        """Yield each dotted name with its text. Without quotes, TOML makes nested tables of one."""
        for key, value in table.items():
            if isinstance(value, dict):
                yield from self._flattened(value, f"{prefix}{key}.")
            elif isinstance(value, str):
                yield prefix + key, value
            else:
                with self._errors_at_key(key):
                    raise InvalidFileError(f"the value of {prefix + key!r} must be text, in quotes")

    def _patterns(self, table: dict[str, Any], key: str) -> Patterns:
        """Return the pattern, or the list of patterns, that a table has under a key."""
        given = table.get(key, [])
        texts = [given] if isinstance(given, str) else given
        with self._errors_at_key(key):
            return Patterns([name for text in texts for name in self._unfold(text)])

    def _unfold(self, pattern: str) -> list[str]:
        names = list(unfold(pattern))
        self._name_count += len(names)
        if self._name_count > _MOST_NAMES_IN_ALL:
            raise InvalidFileError(f"the schema stands for more than {_MOST_NAMES_IN_ALL:,} names")
        return names

    @contextmanager
    def _errors_at_key(self, key: str) -> Iterator[None]:
        """Give an error the line on which a key first stands. tomllib keeps no positions."""
        try:
            yield
        except CheckpointError as error:
            match = re.search(
                rf"""(?m)(^[ \t\[]*|[{{,] *)["']?{re.escape(key)}["']?\s*[=\].]""", self._text
            )
            if not match:
                raise InvalidFileError(error.message) from None
            line = self._text.count("\n", 0, match.end() - 1) + 1
            raise InvalidFileError(f"line {line}: {error.message}") from None


def _parse_form(text: str) -> Form:
    match = _FORM.fullmatch(text.replace(" ", ""))
    if not match:
        raise InvalidFileError(f'{text!r} is not like "float32[768, *]" or "fp16|bf16[vocab, 64]"')
    dtypes: frozenset[DType] = frozenset()
    if match["dtypes"] not in ("", ANY):
        dtypes = frozenset(map(dtype_named, match["dtypes"].split("|")))
    if match["shape"] is None:
        return Form(text, dtypes, None)
    shape = tuple(_parse_dimension(part) for part in match["shape"].split(",") if part)
    return Form(text, dtypes, shape)


def _parse_dimension(text: str) -> int | str:
    if text in ("?", "-1"):
        return ANY
    return int(text) if text.isdigit() else text
