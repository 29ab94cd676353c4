"""Taking lists, tuples and the kinds of dict apart, and putting them together as they were."""

import copy
from collections.abc import Callable, Iterable
from typing import Any


def children(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, dict):
        return list(value.items())
    return list(enumerate(value)) if type(value) in (list, tuple) else []


def emptied(container: Any) -> Any:
    """An empty container of the same type, with the same attributes."""
    if not isinstance(container, dict):
        return type(container)()
    shell = copy.copy(container)
    shell.clear()
    return shell


def refilled(shell: Any, items: Iterable[tuple[Any, Any]]) -> Any:
    if type(shell) in (list, tuple):
        return type(shell)(value for _, value in items)
    container = copy.copy(shell)
    for key, value in items:
        container[key] = value
    return container


def item_at(root: Any, path: Iterable[Any]) -> Any:
    """Raises LookupError if there is none."""
    for key in path:
        root = _item(root, key)
    return root


def changed_at(root: Any, path: tuple[Any, ...], change: Callable[[Any], Any]) -> Any:
    """A copy of the containers along a path, with the value at its end changed."""
    if not path:
        return change(root)
    new = changed_at(_item(root, path[0]), path[1:], change)
    return refilled(emptied(root), [(k, new if k == path[0] else v) for k, v in children(root)])


def _item(container: Any, key: Any) -> Any:
    # A defaultdict would make up what it lacks.
    if type(container) in (list, tuple) or (isinstance(container, dict) and key in container):
        return container[key]
    raise LookupError(key)
