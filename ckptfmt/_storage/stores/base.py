"""What every store can do."""

import errno
import re
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

from ckptfmt._storage.drafts import TemporaryFile
from ckptfmt._storage.files import OpenFile


@dataclass(frozen=True, slots=True)
class FileInfo:
    """What a store knows of a file or folder.

    Attributes:
        stamp: a value that changes when the file is replaced.
        modified: when it was written, in seconds since 1970, if the store says.
    """

    is_folder: bool
    size: int
    stamp: object
    modified: float | None = field(default=None, compare=False)


class Store(ABC):
    """Files by their whole path or URL. A failure is an OSError, and nothing is cached.

    The methods that are not abstract do nothing on a store without real folders and locks.

    Attributes:
        can_share: whether it has a way to `share` a file.
        guards_content: whether it checks what it holds, so that one stamp means one content.
    """

    can_share = False
    guards_content = False

    @abstractmethod
    def stat(self, path: str) -> FileInfo | None:
        """Describe what is at a path; None if nothing is."""

    @abstractmethod
    def list(self, folder: str) -> dict[str, FileInfo]:
        """Return what a folder holds, by name; nothing if there is no such folder."""

    @abstractmethod
    def open(self, path: str) -> OpenFile:
        """Open a file as it is now. If it changes, reads give the old bytes or fail."""

    @abstractmethod
    def draft(self, path: str, *, fsync: bool) -> TemporaryFile:
        """Start a file for `put` to place at this path, or beside it."""

    @abstractmethod
    def put(self, draft: TemporaryFile, path: str) -> None:
        """Place a finished draft, in one step. If this fails, the old file is still there."""

    @abstractmethod
    def remove(self, path: str) -> None:
        """Delete a file, if it is there."""

    @abstractmethod
    def remove_folder(self, folder: str) -> None:
        """Delete a folder, if it is there and empty."""

    def share(self, source: str, info: FileInfo, path: str) -> None:
        """Put the file that `info` describes at a second path, durably, without sending its bytes.

        Either path can then be deleted or replaced without harm to the other.
        """
        raise OSError(errno.ENOTSUP, "this store can't share a file")

    def make_folders(self, folder: str) -> None:  # noqa: B027
        """Make a folder and its parents, durably."""

    def sync(self, folder: str) -> None:  # noqa: B027
        """Make durable what was put into a folder."""

    def remove_abandoned(self, folder: str, targets: re.Pattern[str]) -> None:  # noqa: B027
        """Delete the drafts that killed writers left for targets whose names match."""

    def lock(self, folder: str, *, wait: bool = False) -> AbstractContextManager[bool | None]:
        """Keep other writers out of a folder for a block.

        Yields True if they are kept out, False if one is in it, and None without locks. It never
        waits for a lock that the same thread holds.
        """
        return nullcontext()
