"""What keeps a checkpoint and its parts from being changed in place."""

from typing import Any, NoReturn, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class ReadOnlyDict(dict[Key, Value]):
    """A dict that refuses changes. A copy of it, or its pickle, is an ordinary dict."""

    __slots__ = ()

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("a checkpoint is immutable; dataclasses.replace makes a changed one")

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


def assign(frozen: object, **fields: Any) -> None:
    """Set the fields of a frozen dataclass, while it is being made."""
    for name, value in fields.items():
        object.__setattr__(frozen, name, value)


def assign_copied(frozen: object, fields: dict[str, Any]) -> None:
    """Set the fields of a frozen dataclass from a copy, in which its dicts are ordinary ones."""
    for name, value in fields.items():
        object.__setattr__(frozen, name, ReadOnlyDict(value) if type(value) is dict else value)
