"""Typed files: reading their text, parsing TOML, and writing TOML for people to read."""

import io
import json
import os
import re
import tomllib
from collections.abc import Collection, Mapping
from contextlib import closing
from difflib import get_close_matches
from typing import Any

from ckptfmt._model.errors import InvalidFileError
from ckptfmt._storage.files import is_url, name_of, path_of
from ckptfmt._storage.source import accessing
from ckptfmt._storage.stores import store_for

_LARGEST_FILE = 2**26
_LONGEST_LINE = 100


def read_text(path: str | os.PathLike[str]) -> str:
    """Return the text of a file in UTF-8 or UTF-16, with or without a byte order mark."""
    data = _read_start(path)
    if len(data) == _LARGEST_FILE:
        raise InvalidFileError("this is too large to be a typed file", path=name_of(path))
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        message = f"line {line} is not {error.encoding}; save the file as UTF-8"
        raise InvalidFileError(message, path=name_of(path)) from None


def _read_start(location: str | os.PathLike[str]) -> bytes:
    """Return a file's bytes, up to the size of the largest typed file."""
    path = path_of(location) or ""
    with accessing(name_of(location)):
        if is_url(path):
            with closing(store_for(path).open(path)) as remote:
                return bytes(remote.read(0, min(remote.size, _LARGEST_FILE)))
        with open(path, "rb") as file:  # It may be a pipe without an end.
            return file.read(_LARGEST_FILE)


def parse(text: str) -> dict[str, Any]:
    """Parse TOML. An error quotes the line at fault."""
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        message = f"this is not valid TOML: {error}"
        if number := re.search(r"at line (\d+)", str(error)):
            line = text.split("\n")[int(number[1]) - 1]
            # Escaped, a curly quote or a no-break space shows for what it is.
            message += f": {line[:_LONGEST_LINE]!a}"
        raise InvalidFileError(message) from None


def keywords(table: Any, known: Collection[str]) -> dict[str, Any]:
    """Return a table by its keywords, which may have been typed in any case, with "-" for "_"."""
    if not isinstance(table, Mapping):
        raise InvalidFileError(f"expected a table, not {table!r}")
    values = {}
    for key, value in table.items():
        word = key.strip().lower().replace("-", "_")
        if word not in known:
            close = get_close_matches(word, known, 1)
            hint = f"did you mean {close[0]!r}?" if close else f"there are {', '.join(known)}"
            raise InvalidFileError(f"unknown key {key!r}; {hint}")
        if word in values:
            raise InvalidFileError(f"the key {word!r} is there twice")
        values[word] = value
    return values


def statement(key: str, value: Any) -> str:
    """Return an assignment as TOML, with a long list spread over lines."""
    line = _assignment(key, value)
    if len(line) <= _LONGEST_LINE or not isinstance(value, list | tuple):
        return line
    items = "".join(f"    {text_of(item)},\n" for item in value)
    return f"{_key_text(key)} = [\n{items}]"


def text_of(value: Any) -> str:
    """Return a value as TOML, on one line."""
    if isinstance(value, str):
        return '"' + "".join(map(_escaped, value)) + '"'
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, Mapping):
        return "{ " + ", ".join(_assignment(key, item) for key, item in value.items()) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(text_of, value)) + "]"
    return repr(value)


def _assignment(key: str, value: Any) -> str:
    return f"{_key_text(key)} = {text_of(value)}"


def _key_text(key: str) -> str:
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else text_of(key)


def _escaped(char: str) -> str:
    if char in '"\\':
        return "\\" + char
    return char if char.isprintable() else f"\\U{ord(char):08x}"
