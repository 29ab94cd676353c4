"""Inert stand-ins for Python objects."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True)
class Global:
    """The name of a class or function. Nothing is ever imported on its account."""

    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


@dataclass(eq=False, repr=False, slots=True)
class Record:
    """An object as pickle describes it, never instantiated.

    Attributes:
        cls: what would be called.
        args: its positional arguments.
        kwargs: its keyword arguments.
        new: whether `cls.__new__` would be called instead of `cls`.
        state: what the object would then be given; usually its attributes.
        items: what would be appended to it.
        entries: the keys and values that would be set on it.
    """

    cls: "Global | Record"
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    new: bool = False
    state: Any = None
    items: list[Any] = field(default_factory=list)
    entries: list[tuple[Any, Any]] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"Record({self.cls if isinstance(self.cls, Global) else '...'})"
