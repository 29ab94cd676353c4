"""Where paths lead: to the local disk, or to whatever fsspec reaches."""

import errno
import os
import stat
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import NamedTuple

from ckptfmt._storage.files import OpenFile, open_path
from ckptfmt._storage.files import is_url as is_url


class FileInfo(NamedTuple):
    """`stamp` changes when the file is replaced."""

    is_folder: bool
    size: int
    stamp: object


class Store(ABC):
    """Files by their whole path or URL. A failure is an OSError, and nothing is cached."""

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
