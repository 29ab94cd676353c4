"""Paths in a saved object, and copies of its lists, tuples and dicts that keep their types."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

from ckptfmt._model.records import Record
from ckptfmt._model.tree import Path


def children(value: Any) -> list[tuple[Any, Any]]:
    """Return a container's keys or indices, each with its value. Other values have none."""
    if isinstance(value, dict):
        return list(value.items())
    if type(value) in (list, tuple):
        return list(enumerate(value))
    return []


def emptied(container: Any) -> Any:
    """Return a container's shell: an empty one of the same type, with the same attributes."""
    if not isinstance(container, dict):
        return type(container)()
    shell = copy.copy(container)
    shell.clear()
    return shell


def refilled(shell: Any, items: Iterable[tuple[Any, Any]]) -> Any:
    """Return a copy of a shell that holds these items. A sequence takes only their values."""
    if type(shell) in (list, tuple):
        return type(shell)(value for _, value in items)
    container = copy.copy(shell)
    for key, value in items:
        container[key] = value
    return container


def item_at(root: Any, path: Iterable[Any]) -> Any:
    """Return the value at a path through containers, or raise LookupError."""
    value = root
    for key in path:
        value = _item(value, key)
    return value


def changed_at(root: Any, path: Path, change: Callable[[Any], Any]) -> Any:
    """Return a tree in which the value at a path is changed. Only the path is copied."""
    if not path:
        return change(root)
    items = dict(children(root))
    items[path[0]] = changed_at(_item(root, path[0]), path[1:], change)
    return refilled(emptied(root), items.items())


def _item(container: Any, key: Any) -> Any:
    # A defaultdict would make up what it lacks.
    if type(container) in (list, tuple) or (isinstance(container, dict) and key in container):
        return container[key]
    raise LookupError(key)


def attributes_of(value: Any) -> Any:
    """Return a record's attributes, or any other value as it is."""
    return value.state if type(value) is Record else value


def value_at(root: Any, path: Path) -> Any:
    """Return the value at a path through dicts and records, or None. -1 is a list's last item."""
    value = root
    for key in path:
        holder = attributes_of(value)
        if isinstance(holder, dict):
            value = holder.get(key)
        elif type(holder) is list and holder and key == -1:
            value = holder[-1]
        else:
            return None
    return value
