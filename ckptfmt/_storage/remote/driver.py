"""What differs between file systems. Whatever a library raises is left for `Remote` to word."""

import errno
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from datetime import datetime
from typing import Any, ClassVar

from ckptfmt._storage.files import OpenFile
from ckptfmt._storage.stores import FileInfo

# What fsspec's file systems call the fact that changes with a file, the most telling first.
_VERSIONS = (
    *("ETag", "etag", "generation", "blob_id", "sha"),
    *("mtime", "modify", "modificationTime", "last_modified", "created"),
)


class Upload(ABC):
    """A file on its way. Nothing shows at its path until `commit`.

    Attributes:
        is_parallel: whether parts may be sent in any order, from several threads.
    """

    is_parallel = False

    def begin(self) -> None:  # noqa: B027
        """Whatever `abort` would have to undo starts here, and not in the constructor."""

    @abstractmethod
    def send(self, index: int, part: bytes) -> None: ...

    @abstractmethod
    def commit(self) -> None: ...

    def abort(self) -> None:  # noqa: B027
        """Take back what was sent. It may follow a failure of any other method."""


class Driver(ABC):
    """The methods of a `Store`, on one of fsspec's file systems."""

    options: ClassVar[Mapping[str, object]] = {}

    def __init__(self, system: Any) -> None:
        self.system = system

    def path_of(self, url: str) -> str:
        return str(self.system._strip_protocol(url))

    def facts(self, url: str) -> FileInfo:
        self.system.invalidate_cache()
        return facts_from(self.system.info(self.path_of(url)))

    def listing(self, url: str) -> dict[str, FileInfo]:
        folder = self.path_of(url).strip("/")
        found = {}
        # A key can be both an object and a prefix. `facts` gives the object, so that goes last.
        entries = self.entries(self.path_of(url))
        for entry in sorted(entries, key=lambda entry: entry["type"] != "directory"):
            path = entry["name"].strip("/")
            if path != folder:
                found[path.rpartition("/")[2]] = facts_from(entry)
        return found

    def entries(self, path: str) -> Any:
        self.system.invalidate_cache()
        return self.system.ls(path, detail=True)

    def remove(self, url: str) -> None:
        self.system.rm_file(self.path_of(url))

    def remove_folder(self, url: str) -> None:  # noqa: B027
        """An object store has no folders, and its `rmdir` would delete an empty bucket."""

    @abstractmethod
    def open(self, url: str) -> OpenFile: ...

    @abstractmethod
    def upload(self, url: str, size: int, part_count: int) -> Upload: ...


def facts_from(info: Mapping[str, Any]) -> FileInfo:
    if info["type"] == "directory":
        return FileInfo(True, 0, None)
    version = next((info[key] for key in _VERSIONS if info.get(key)), None)
    if isinstance(version, datetime):  # A listing may give the same time as a number.
        version = version.timestamp()
    # FTP's times are whole seconds, but its "unique" changes when a file is renamed over another.
    return FileInfo(False, int(info["size"]), (info["size"], version, info.get("unique")))


def require_file(facts: FileInfo) -> FileInfo:
    if facts.is_folder:
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
    return facts


def replaced() -> OSError:
    return OSError(errno.ESTALE, "the file was replaced while it was open; load it again")
