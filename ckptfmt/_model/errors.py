"""The errors and the warning. Each kind calls for a different response from the caller."""

import sys
import warnings
from collections.abc import Iterable
from typing import Any


class CheckpointError(Exception):
    """The base of every error that ckptfmt raises.

    A message of several lines is given as a list. A line break within a string may have come from
    a file, so it is escaped, like all else that a terminal would act on.

    Attributes:
        message: what went wrong, without the path and the rule.
        path: the file concerned, if there is one.
        rule: the identifier of the broken rule, for rules of the specification.
        tensor: the tensor concerned, if there is one.
    """

    def __init__(
        self,
        message: str | list[str],
        *,
        path: str | None = None,
        rule: str | None = None,
        tensor: str | None = None,
    ) -> None:
        lines = [message] if isinstance(message, str) else message
        self.message = "\n".join(map(printable, lines))
        super().__init__(self.message)
        self.path = path
        self.rule = rule
        self.tensor = tensor

    def __str__(self) -> str:
        path = f"{printable(self.path)}: " if self.path else ""
        rule = f" [{self.rule}]" if self.rule else ""
        return f"{path}{self.message}{rule}"


class InvalidFileError(CheckpointError, ValueError):
    """The file is damaged, or breaks the rules of its format."""


class UnsupportedError(CheckpointError):
    """The file may be valid, but it is of a kind or a size that we don't handle."""


class UsageError(CheckpointError, ValueError):
    """The caller passed something that makes no sense."""


class RefusedError(CheckpointError):
    """Going on would lose or guess something. Nothing was changed.

    Attributes:
        report: the operation's full account, where it has one.
    """

    report: Any = None


class StorageError(CheckpointError, OSError):
    """The operating system failed to read or write."""


class MixtureError(StorageError):
    """A read failed while live tensors were being overwritten, so only some have new values."""


class MissingFileError(StorageError, FileNotFoundError):
    """A file or folder does not exist."""


class CheckpointWarning(UserWarning):
    """The operation went on, but its result may not be what was meant."""


def warn(message: str) -> None:
    """Warn, in the name of the nearest caller outside ckptfmt."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("ckptfmt."):
        frame, level = frame.f_back, level + 1
    warnings.warn(printable(message), CheckpointWarning, stacklevel=level)


def storage_error(error: OSError, action: str, path: str) -> StorageError:
    """Return our error for one that the system raised during an action such as "read"."""
    kind = MissingFileError if isinstance(error, FileNotFoundError) else StorageError
    wrapped = kind(f"cannot {action}: {error.strerror or error}", path=path)
    wrapped.errno = error.errno
    return wrapped


def printable(text: str) -> str:
    """Escape whatever a terminal would act on."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def quote_names(names: Iterable[str], most: int = 8) -> str:
    """Quote the first few names, for a message."""
    listed = list(names)
    more = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(map(repr, listed[:most])) + more
