"""TOML as people type and save it, and as we write it for them to read."""

import codecs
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

_LARGEST = 2**26
_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: str | os.PathLike[str]) -> str:
    data = _read_start(path)
    if len(data) == _LARGEST:
        raise InvalidFileError("this is too large to be a typed file", path=name_of(path))
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8")
    if encoding == "utf-8" and b"\0" in data[:2]:
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    try:
        return re.sub(r"\r\n?", "\n", data.decode(encoding))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        message = f"line {line} is not {encoding}; save the file as UTF-8"
        raise InvalidFileError(message, path=name_of(path)) from None


def _read_start(location: str | os.PathLike[str]) -> bytes:
    path = path_of(location) or ""
    with accessing(name_of(location)):
        if is_url(path):
            with closing(store_for(path).open(path)) as remote:
                return bytes(remote.read(0, min(remote.size, _LARGEST)))
        with open(path, "rb") as file:  # It may be a pipe without an end.
            return file.read(_LARGEST)


def parse(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        # Escaped, a curly quote or a no-break space shows for what it is.
        number = re.search(r"at line (\d+)", str(error))
        line = f": {text.split(chr(10))[int(number[1]) - 1][:100]!a}" if number else ""
        raise InvalidFileError(f"this is not valid TOML: {error}{line}") from None


def keywords(table: Any, known: Collection[str]) -> dict[str, Any]:
    """A table whose keys are keywords, in any case, with "-" or "_"."""
    if not isinstance(table, Mapping):
        raise InvalidFileError(f"expected a table, not {table!r}")
    found = {}
    for key, value in table.items():
        word = key.strip().lower().replace("-", "_")
        if word not in known:
            close = get_close_matches(word, known, 1)
            hint = f"did you mean {close[0]!r}?" if close else f"there are {', '.join(known)}"
            raise InvalidFileError(f"unknown key {key!r}; {hint}")
        if word in found:
            raise InvalidFileError(f"the key {word!r} is there twice")
        found[word] = value
    return found


def text_of(value: Any) -> str:
    """A value as TOML, on one line."""
    if isinstance(value, str):
        return '"' + "".join(map(_escaped, value)) + '"'
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, Mapping):
        return "{ " + ", ".join(assignment(key, item) for key, item in value.items()) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(text_of, value)) + "]"
    return repr(value)


def assignment(key: str, value: Any) -> str:
    return f"{key if re.fullmatch(r'[A-Za-z0-9_-]+', key) else text_of(key)} = {text_of(value)}"


def statement(key: str, value: Any) -> str:
    """An assignment, with a long list spread over lines."""
    line = assignment(key, value)
    if len(line) <= 100 or not isinstance(value, list | tuple):
        return line
    return (
        assignment(key, [])[:-1] + "\n" + "".join(f"    {text_of(item)},\n" for item in value) + "]"
    )


def _escaped(char: str) -> str:
    if char in '"\\':
        return "\\" + char
    return char if char.isprintable() else f"\\U{ord(char):08x}"
