"""Settings without what is private to their author: credentials, and paths of local files."""

import json
import re
from collections.abc import Mapping
from typing import Any

_SECRET_KEY = re.compile(
    r"(?i)((hf|hub|auth|access|api|bearer|session|refresh|github|wandb)[-_]?token"
    r"|(api|access|secret|private)[-_]?key(_id)?|secret|password|authorization)$"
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
_HOME_IN_COMMAND = re.compile(r"[\s=]/(home|Users)/\w")
_LONGEST_PATH = 4096


def public_settings(settings: Any, key: str = "", *, is_text: bool = False) -> Any:
    """Return a JSON value without its private entries, at any depth.

    Args:
        key: the key that the value has.
        is_text: whether it lies within a model's text, where nothing is taken for a path.
    """
    is_text = is_text or _TEXT_KEY.fullmatch(key) is not None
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
        if not _is_private(name, value, is_text=is_text) and (is_text or not _SURE_PATH.match(name))
    }


def public_metadata(metadata: Mapping[str, str]) -> dict[str, str]:
    """Return a header's metadata without its private entries, also within values that are JSON."""
    public: dict[str, str] = public_settings(
        {key: _public_text(key, text) for key, text in metadata.items()}
    )
    return public


def _public_text(key: str, text: str) -> str:
    try:
        value = json.loads(text)
        public = public_settings(value, key)
        return text if json.dumps(public) == json.dumps(value) else json.dumps(public)
    except (ValueError, RecursionError):
        return text


def _is_private(key: str, value: Any, *, is_text: bool) -> bool:
    if type(value) is not str or not value:
        return False
    if _SECRET_KEY.search(key) or _FOLDER_KEY.search(key) or (key == "token" and not is_text):
        return True
    if _SECRET.search(value):
        return True
    # What begins like a path and is longer may be a picture in base64.
    if is_text or _TEXT_KEY.fullmatch(key) or len(value) > _LONGEST_PATH:
        return False
    path = _ANY_PATH if _PATH_KEY.search(key) else _SURE_PATH
    return bool(path.match(value) or _HOME_IN_COMMAND.search(value))
