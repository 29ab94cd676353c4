"""Where paths lead: to the local disk, or to whatever fsspec reaches."""

import errno
import fcntl
import os
import re
import stat
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, suppress
from typing import NamedTuple

from ckptfmt._storage import destinations, temporary
from ckptfmt._storage.files import OpenFile, open_path
from ckptfmt._storage.files import is_url as is_url


class FileInfo(NamedTuple):
    """`stamp` changes when the file is replaced."""

    is_folder: bool
    size: int
    stamp: object


class Store(ABC):
    """Files by their whole path or URL. A failure is an OSError, and nothing is cached."""

    def stat(self, path: str) -> FileInfo | None:
        return self.facts(path)

    def list(self, folder: str) -> dict[str, FileInfo]:
        return self.listing(folder)

    def make_folders(self, folder: str) -> None:
        if not is_url(folder):
            temporary.make_folders(os.path.abspath(folder))

    def remove_abandoned(self, folder: str, targets: re.Pattern[str]) -> None:
        if not is_url(folder):
            temporary.remove_abandoned(folder, targets)

    def lock(self, folder: str, *, wait: bool = False) -> AbstractContextManager[bool | None]:
        if wait and not is_url(folder):
            return destinations._locked(folder, fcntl.LOCK_EX)
        return destinations.try_lock(folder)

    @abstractmethod
    def facts(self, path: str) -> FileInfo | None:
        """None if nothing is there."""

    @abstractmethod
    def listing(self, folder: str) -> dict[str, FileInfo]:
        """What a folder holds, by name; nothing if there is no such folder."""

    @abstractmethod
    def open(self, path: str) -> OpenFile:
        """The file as it is now. If it is replaced, reads give the old bytes or fail."""

    @abstractmethod
    def remove(self, path: str) -> None:
        """Delete a file, if it is there."""

    @abstractmethod
    def remove_folder(self, folder: str) -> None:
        """Delete a folder, if it is there and empty."""


class _Disk(Store):
    def facts(self, path: str) -> FileInfo | None:
        try:
            # A broken link is listed, so that reading it fails and it isn't passed over.
            found = os.stat(path, follow_symlinks=os.path.exists(path))
        except (FileNotFoundError, NotADirectoryError):
            return None
        stamp = (found.st_ino, found.st_size, found.st_mtime_ns)
        return FileInfo(stat.S_ISDIR(found.st_mode), found.st_size, stamp)

    def listing(self, folder: str) -> dict[str, FileInfo]:
        try:
            names = os.listdir(folder or os.curdir)
        except FileNotFoundError:
            return {}
        return {name: facts for name in names if (facts := self.facts(os.path.join(folder, name)))}

    def open(self, path: str) -> OpenFile:
        return open_path(path)

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(path)

    def remove_folder(self, folder: str) -> None:
        try:
            os.rmdir(folder)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTEMPTY):
                raise


def store_for(path: str) -> Store:
    if not is_url(path):
        return _Disk()
    from ckptfmt._storage.remote import Remote

    return Remote(path)
