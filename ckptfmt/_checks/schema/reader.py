"""Reading a description."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import msgspec

from ckptfmt._checks.name_ranges import MOST_NAMES, unfold
from ckptfmt._checks.schema.writer import ANY, VERSION
from ckptfmt._model.dtypes import DType, dtype_named
from ckptfmt._model.errors import CheckpointError, InvalidFileError, UnsupportedError
from ckptfmt._rules import toml
from ckptfmt._rules.patterns import Patterns
from ckptfmt._storage.files import name_of
from ckptfmt._storage.source import errors_at

Names = str | list[str]
_KEYS: dict[str, Any] = {
    "version": int,
    "step": bool,
    "epoch": bool,
    "state": Names,
    "allow_extra": Names,
    "allow_inf": Names,
    "dimensions": dict[str, int],
    "weights": dict[str, Any],
    "ties": dict[str, Any],
    "optimizers": dict[str, str],
    "slots": list[dict[str, Any]],
}
_SLOT_KEYS: dict[str, Any] = {
    "optimizer": str,
    "dtypes": dict[str, str],
    "parameters": Names,
    "except": Names,
}

_LENGTH = r"(?:\d{1,18}|[A-Za-z_]\w*|\*|\?|-1)"
_FORM = re.compile(
    rf"(?P<dtypes>[\w.|*]*)(?:[\[(](?P<shape>(?:{_LENGTH},)*{_LENGTH}?)[\])])?", re.ASCII
)


@dataclass(frozen=True)
class Form:
    """No dtypes, or a shape of None, allow any. A dimension is a length, a word or "*"."""

    text: str
    dtypes: frozenset[DType]
    shape: tuple[int | str, ...] | None


@dataclass(frozen=True)
class SlotTable:
    optimizer: str
    forms: dict[str, Form]
    parameters: Patterns | None
    excepted: Patterns


@dataclass(frozen=True)
class Schema:
    """Its names are patterns, with their ranges written out."""

    counters: list[str]
    state: Patterns
    allow_extra: Patterns
    allow_inf: Patterns
    dimensions: dict[str, int]
    weights: dict[str, Form]
    ties: dict[str, str]
    optimizers: dict[str, str]
    slots: list[SlotTable]


def read(path: str | os.PathLike[str]) -> Schema:
    text = toml.read_text(path)
    with errors_at(name_of(path)):
        return _Reader(text).schema()


class _Reader:
    def __init__(self, text: str) -> None:
        self._text, self._names = text, 0

    def schema(self) -> Schema:
        table = self._table(toml.parse(self._text), _KEYS)
        if table.get("version", VERSION) != VERSION:
            raise UnsupportedError(
                f"this release reads schemas of version {VERSION}; upgrade ckptfmt"
            )
        if not table.keys() & {"weights", "optimizers", "slots", "state", "step", "epoch"}:
            raise InvalidFileError("this schema requires nothing; `ckptfmt schema` writes one")
        weights: dict[str, Form] = {}
        ties: dict[str, str] = {}
        for pattern, text in self._flat(table.get("weights", {})):
            with self._at(pattern):
                weights |= dict.fromkeys(self._unfolded(pattern), _form(text))
        for pattern, name in self._flat(table.get("ties", {})):
            with self._at(pattern):
                ties |= dict.fromkeys(self._unfolded(pattern), name)
        lists = {key: self._patterns(table, key) for key in ("state", "allow_extra", "allow_inf")}
        return Schema(
            counters=[name for name in ("step", "epoch") if table.get(name)],
            dimensions=table.get("dimensions", {}),
            weights=weights,
            ties=ties,
            optimizers={
                name: own.strip().lower() for name, own in table.get("optimizers", {}).items()
            },
            slots=[self._slots(self._table(own, _SLOT_KEYS)) for own in table.get("slots", [])],
            **lists,
        )

    def _slots(self, table: dict[str, Any]) -> SlotTable:
        forms = {}
        for slot, text in table.get("dtypes", {}).items():
            with self._at(slot):
                forms[slot] = _form(text)
        parameters = self._patterns(table, "parameters") if "parameters" in table else None
        return SlotTable(
            table.get("optimizer", "main"), forms, parameters, self._patterns(table, "except")
        )

    def _table(self, given: dict[str, Any], types: dict[str, Any]) -> dict[str, Any]:
        table: dict[str, Any] = {}
        for key, value in given.items():
            with self._at(key):
                [word] = toml.keywords({key: value}, types)
                if word in table:
                    raise InvalidFileError(f"the key {word!r} is there twice")
                try:
                    table[word] = msgspec.convert(value, types[word])
                except msgspec.ValidationError as error:
                    raise InvalidFileError(f"{key}: {error}") from None
        return table

    def _flat(self, table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
        """TOML makes nested tables of a name with dots and without quotes."""
        for key, value in table.items():
            if isinstance(value, dict):
                yield from self._flat(value, f"{prefix}{key}.")
            elif isinstance(value, str):
                yield prefix + key, value
            else:
                with self._at(key):
                    raise InvalidFileError(f"the value of {prefix + key!r} must be text, in quotes")

    def _patterns(self, table: dict[str, Any], key: str) -> Patterns:
        given = table.get(key, [])
        with self._at(key):
            texts = [given] if isinstance(given, str) else given
            return Patterns([name for text in texts for name in self._unfolded(text)])

    def _unfolded(self, pattern: str) -> list[str]:
        names = list(unfold(pattern))
        self._names += len(names)
        if self._names > 2 * MOST_NAMES:
            raise InvalidFileError(f"the schema stands for more than {2 * MOST_NAMES:,} names")
        return names

    @contextmanager
    def _at(self, key: str) -> Iterator[None]:
        """Give an error the line on which a key first stands."""
        try:
            yield
        except CheckpointError as error:
            found = re.search(
                rf"""(?m)(^[ \t\[]*|[{{,] *)["']?{re.escape(key)}["']?\s*[=\].]""", self._text
            )
            if not found:
                raise InvalidFileError(error.message) from None
            line = self._text.count("\n", 0, found.end() - 1) + 1
            raise InvalidFileError(f"line {line}: {error.message}") from None


def _form(text: str) -> Form:
    found = _FORM.fullmatch(text.replace(" ", ""))
    if not found:
        raise InvalidFileError(f'{text!r} is not like "float32[768, *]" or "fp16|bf16[vocab, 64]"')
    names, lengths = found["dtypes"], found["shape"]
    dtypes = frozenset() if names in ("", ANY) else frozenset(map(dtype_named, names.split("|")))
    if lengths is None:
        return Form(text, dtypes, None)
    words = [ANY if own in ("?", "-1") else own for own in lengths.split(",") if own]
    return Form(text, dtypes, tuple(int(own) if own.isdigit() else own for own in words))
