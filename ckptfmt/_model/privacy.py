"""Settings without what is private to their author: credentials, and paths of local files."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

_SECRET_NAME = (
    r"((hf|hub|auth|access|api|bearer|session|refresh|github|wandb)[-_]?token"
    r"|(api|access|secret|private)[-_]?key(_id)?|secret|password|authorization)"
)
_SECRET_KEY = re.compile(rf"(?i){_SECRET_NAME}$")
# A secret's name and its value, in a repr, a command line or YAML.
_SECRET_IN_TEXT = re.compile(
    rf"""(?i)(({_SECRET_NAME}|\btoken)(\\*['"]: ?\\*['"]| ?= ?['"]?)"""
    rf"""|{_SECRET_NAME}: ['"]?(?=\S+$)"""
    rf"|--[\w-]{{0,20}}{_SECRET_NAME} )(?!(none|null|true|false)\b)\w",
    re.MULTILINE,
)
# Hugging Face's tokens, a login in a URL, and a URL's signature.
_SECRET = re.compile(
    r"\bhf_[A-Za-z0-9]{30,}|://[^/\s:@]+:[^/\s@]+@|[?&][\w-]{0,20}(?i:token|sig|signature)="
)
# Their values are a model's text, in which "/m/09x0r" is a label and "./" a token.
_TEXT_KEY = re.compile(
    r"id2label|label2id|added_tokens_decoder|(.*_)?(template|prompts?|pattern|regex|labels|vocab)"
    r"|.+_tokens?"
)
_PATH_KEY = re.compile(r"(^|[_.])(path|file|dir|directory|folder|root)s?$")
_FOLDER_KEY = re.compile(r"(^|_)(cache|output|logging|log|offload|save|data)_(dir|folder)$")
_PATH_START = r"([/\\]|~[\w.-]*[/\\]|\.\.?[/\\]|[A-Za-z]:[/\\]|file://)"
_ANY_PATH = re.compile(f"{_PATH_START}|~")
# Where the key says nothing, a lone separator or word such as "/think" is no path.
_SURE_PATH = re.compile(rf"{_PATH_START}[\\]?[\w.@ -]+[/\\.][\w.]|(~|\.\.?|[A-Za-z]:)[/\\]\w")
# A local URL, a path that is quoted or is a setting's value, and a home folder after a space.
_PATH_IN_TEXT = re.compile(
    r"""\bfile:/|\w:///|(['"=]|: |--[\w-]{1,40} )(/[\w.@-]+/\w|~/\w|[A-Za-z]:[/\\]+\w)"""
    r"|\s/(home|Users)/\w"
)
_LONGEST_PATH = 4096


def public_settings(settings: Any, key: str = "", *, is_text: bool = False) -> Any:
    """Return a JSON value without its private entries, at any depth, also of JSON in a string.

    Args:
        key: the key that the value has.
        is_text: whether it lies within a model's text, where nothing is taken for a path.
    """
    is_text = is_text or _TEXT_KEY.fullmatch(key) is not None
    if (inner := _json_in(settings)) is not None:
        public = public_settings(inner, key, is_text=is_text)
        return settings if json.dumps(public) == json.dumps(inner) else json.dumps(public)
    if type(settings) is list:
        return [
            public_settings(item, key, is_text=is_text)
            for item in settings
            if not _is_private(key, item, is_text=is_text)
        ]
    if type(settings) is not dict:
        return settings
    return {
        name: public_settings(value, name, is_text=is_text)
        for name, value in settings.items()
        if not _is_private(name, value, is_text=is_text)
        and not _is_private("", name, is_text=is_text)
    }


def public_metadata(metadata: Mapping[str, str]) -> dict[str, str]:
    """Return a header's metadata without its private entries, also within values that are JSON."""
    public: dict[str, str] = {}
    for key, text in metadata.items():
        with suppress(RecursionError):  # What is too deep to be checked is not published.
            public |= public_settings({key: text})
    return public


def _json_in(value: Any) -> Any:
    """Return the object or the list that a string spells in JSON, or else None."""
    if type(value) is not str or not value.lstrip().startswith(("{", "[")):
        return None
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return None


def _is_private(key: str, value: Any, *, is_text: bool) -> bool:
    if type(value) is not str or not value:
        return False
    if _SECRET_KEY.search(key) or _FOLDER_KEY.search(key) or (key == "token" and not is_text):
        return True
    if _json_in(value) is not None:  # Its private entries go alone.
        return False
    if _SECRET.search(value):
        return True
    if is_text or _TEXT_KEY.fullmatch(key):
        return False
    if _SECRET_IN_TEXT.search(value) or _PATH_IN_TEXT.search(value):
        return True
    path = _ANY_PATH if _PATH_KEY.search(key) else _SURE_PATH
    # What begins like a path and is longer may be a picture in base64.
    return len(value) <= _LONGEST_PATH and path.match(value) is not None
