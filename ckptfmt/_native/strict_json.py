"""JSON that means the same to every parser."""

import json
from collections import Counter
from typing import Any, TypeVar

import msgspec

from ckptfmt._model import limits
from ckptfmt._model.errors import InvalidFileError

T = TypeVar("T")


def decode(text: bytes, model: type[T], what: str, rule: str | None = None) -> T:
    """Parse a text as the model, and refuse a repeated key. `what` and `rule` go into errors."""
    try:
        value = msgspec.json.decode(text, type=model)
        # msgspec lets the last of two equal keys win. Text that it would itself have
        # written has none, which spares our own files the slow second parse.
        if msgspec.json.encode(value) != text.rstrip(b" "):
            json.loads(text, object_pairs_hook=lambda pairs: _refuse_repeats(pairs, what))
    except InvalidFileError:
        raise
    except RecursionError:
        raise too_deep(what) from None
    except (ValueError, msgspec.DecodeError) as error:
        raise InvalidFileError(f"{what} is not valid: {error}", rule=rule) from None
    return value


def too_deep(what: str) -> InvalidFileError:
    return InvalidFileError(f"{what} is nested more than {limits.NESTING} deep", rule="tree-depth")


def _refuse_repeats(pairs: list[tuple[str, Any]], what: str) -> None:
    if len(dict(pairs)) != len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise InvalidFileError(f"{what} has the key {key!r} twice", rule="json-keys")
