"""OmegaConf's configs, to and from dicts and lists.

An interpolation such as `${eval:...}` calls a resolver when its value is read. So the only ones
that come back from a file are references to other keys and to the environment.
"""

import copy
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from ckptfmt._live.classes import attributes_in
from ckptfmt._model.records import Global, Record
from ckptfmt._reset.undo import Undo

DICT = Global("omegaconf.dictconfig", "DictConfig")
LIST = Global("omegaconf.listconfig", "ListConfig")

_ENVIRONMENT = "${oc.env:"
_HARMLESS = re.compile(r"\$\{([\w.\[\]-]+|oc\.env:[^${}]*)\}")
# One that no backslash escapes.
_OPENING = re.compile(r"(?<!\\)((?:\\\\)*)\$\{")


def _library() -> Any:
    return sys.modules["omegaconf"]


def is_config(value: Any) -> bool:
    return "omegaconf" in sys.modules and isinstance(value, _library().Container)


def contents(config: Any) -> Any:
    """Return a config as dicts and lists, with values in place of what could not come back."""
    library = _library()
    is_root = config._get_parent() is None

    def stays(text: str) -> bool:
        # The environment may hold secrets, and a reference may lead out of a part of a config.
        return _is_harmless(text) and (is_root or _ENVIRONMENT in text)

    def resolved(node: Any, raw: Any) -> Any:
        for key, item in list(raw.items() if isinstance(raw, dict) else enumerate(raw)):
            if isinstance(item, dict | list):
                resolved(node[key], item)
            elif type(item) is str and _OPENING.search(item) and not stays(item):
                with suppress(library.errors.OmegaConfBaseException):
                    value = node[key]
                    raw[key] = contents(value) if is_config(value) else _escaped(value)
        return raw

    return resolved(config, library.OmegaConf.to_container(config))


def values(config: Any) -> Any:
    """Return a config as dicts and lists of the values that reading it gives, where it has any."""
    library = _library()
    try:
        return library.OmegaConf.to_container(config, resolve=True)
    except library.errors.OmegaConfBaseException:
        return contents(config)


def saved_contents(record: Record) -> Any:
    """Return what a record of a config holds, be it as `contents` or as pickle wrote it."""
    if record.args:
        return record.args[0]

    def plain(node: Any) -> Any:
        if type(node) is dict:
            return {key: plain(child) for key, child in node.items()}
        if type(node) is list:
            return list(map(plain, node))
        if type(node) is Record and str(node.cls).startswith("omegaconf."):
            attributes = attributes_in(node.state)
            return plain(attributes.get("_content", attributes.get("_val")))
        return node

    return plain(record)


def create(saved: Any, otherwise: Callable[[dict[Any, Any]], Any]) -> Any:
    """Make a config. If the program hasn't imported OmegaConf, `otherwise` makes each dict."""

    def copied(value: Any, make_dict: Callable[[Any], Any]) -> Any:
        if type(value) is dict:
            return make_dict({key: copied(item, make_dict) for key, item in value.items()})
        if type(value) in (list, tuple):
            return [copied(item, make_dict) for item in value]
        if isinstance(value, str) and not _is_harmless(value):
            return _escaped(value)
        return value

    if type(saved) not in (dict, list, tuple):
        raise ValueError("it holds neither a dict nor a list")
    if "omegaconf" not in sys.modules:
        return copied(saved, otherwise)
    return _library().OmegaConf.create(copied(saved, dict), flags={"allow_objects": True})


def is_read_only(config: Any) -> bool:
    return bool(_library().OmegaConf.is_readonly(config))


def refill(config: Any, saved: Any, undo: Undo) -> None:
    """Merge a saved config into a live one."""
    undo.append(partial(config._set_value, copy.deepcopy(config)))
    with _library().open_dict(config):
        config.merge_with(saved if is_config(saved) else create(saved, dict))


def _is_harmless(text: str) -> bool:
    return not _OPENING.search(_HARMLESS.sub("x", text))


def _escaped(value: Any) -> Any:
    return _OPENING.sub(r"\1\\${", value) if isinstance(value, str) else value
