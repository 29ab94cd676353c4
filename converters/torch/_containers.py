"""Taking lists, tuples and the kinds of dict apart, and putting them together as they were."""

import copy
from collections.abc import Iterable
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
    if not isinstance(shell, dict):
        return type(shell)(value for _, value in items)
    container = copy.copy(shell)
    for key, value in items:
        container[key] = value
    return container
