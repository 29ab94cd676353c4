"""Options in messages: flags on the command line, and keywords in Python."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

_ON_COMMAND_LINE = ContextVar("on_command_line", default=False)


@contextmanager
def spelt_as_flags() -> Iterator[None]:
    """Have the messages that are made in this block speak to a user of the command line."""
    token = _ON_COMMAND_LINE.set(True)
    try:
        yield
    finally:
        _ON_COMMAND_LINE.reset(token)


@dataclass(frozen=True)
class Spelling:
    """Something to type, which `str` spells for the interface that is in use."""

    command_line: str
    python: str

    def __str__(self) -> str:
        return self.command_line if _ON_COMMAND_LINE.get() else self.python


def option(keyword: str, value: str | bool | None = None) -> Spelling:
    """Spell an option: `--extra ignore` or `extra="ignore"`. Without a value, it is only named."""
    flag = "--" + keyword.replace("_", "-")
    if value is None:
        return Spelling(flag, f"{keyword}=")
    if isinstance(value, bool):
        return Spelling(flag, f"{keyword}={value}")
    return Spelling(f"{flag} {value}", f'{keyword}="{value}"')


def assumption(*keys: str) -> Spelling:
    """Spell assumptions that need values: `--assume step=...` or `assume={"step": ...}`."""
    flags = " ".join(f"--assume {key}=..." for key in keys)
    entries = ", ".join(f'"{key}": ...' for key in keys)
    return Spelling(flags, f"assume={{{entries}}}")


def command(name: str) -> Spelling:
    """Spell a command, or the function of the same name."""
    return Spelling(f"`ckptfmt {name}`", f"ckptfmt.{name}()")
