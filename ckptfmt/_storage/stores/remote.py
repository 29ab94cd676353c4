"""What the stores behind URLs share."""

import errno
import io
import json
import os
import tempfile
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any

from fsspec.core import strip_protocol

from ckptfmt._model.blob import Bytes
from ckptfmt._model.errors import UsageError
from ckptfmt._storage.checksums import digest
from ckptfmt._storage.drafts import TemporaryFile, exactly, remove_abandoned
from ckptfmt._storage.files import OpenFile, name_of
from ckptfmt._storage.stores.base import FileInfo, Store
from ckptfmt._storage.stores.exclusive import must_be_new, taken
from ckptfmt._storage.stores.failures import reporting

# S3's limits are 5 MiB and 10,000.
_SMALLEST_PART = 2**23
_MOST_PARTS = 10_000

# What fsspec's file systems call the fact that changes with a file, the most telling first.
_VERSIONS = (
    *("ETag", "etag", "generation", "blob_id", "sha"),
    *("mtime", "modify", "modificationTime", "last_modified", "created"),
)
_TIMES = ("LastModified", "mtime", "last_modified", "created")

Entry = Mapping[str, Any]


class RemoteStore(Store):
    """One of fsspec's file systems.

    A subclass gives the private methods, and lets its library's errors pass: they are worded here.
    """

    def __init__(self, system: Any) -> None:
        self._system = system

    def stat(self, path: str) -> FileInfo | None:
        with suppress(FileNotFoundError), reporting("look for it", path):
            return self._stat(path)
        return None

    def list(self, folder: str) -> dict[str, FileInfo]:
        with suppress(FileNotFoundError), reporting("list", folder):
            return _by_name(self._entries(folder), path_in_system(folder))
        return {}

    def open(self, path: str) -> OpenFile:
        with reporting("read", path):
            return self._open(path)

    def draft(self, path: str, *, fsync: bool) -> TemporaryFile:
        draft = TemporaryFile.in_temporary_folder()
        # An upload starts with the header, which is known last. So the data is read twice.
        draft.postpones = True
        return draft

    def put(self, draft: TemporaryFile, path: str) -> None:
        self.upload(path, draft.size, draft.chunks())

    def upload(self, url: str, size: int, chunks: Iterable[Bytes]) -> None:
        """Replace a file whole, or not at all.

        If the answer to the last request is lost, this fails though the new file is in place.
        """
        remove_abandoned(tempfile.gettempdir(), exactly(_note_name(url)), self._abort_noted)
        self._upload(url, size, _parts(chunks, size))

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError), reporting("delete", path):
            self._remove(path)

    def remove_folder(self, folder: str) -> None:
        with suppress(FileNotFoundError), reporting("delete", folder):
            self._remove_folder(folder)

    @abstractmethod
    def _stat(self, url: str) -> FileInfo:
        """Describe a file or folder, or raise FileNotFoundError."""

    @abstractmethod
    def _entries(self, url: str) -> Iterable[Entry]:
        """List a folder as fsspec's `ls` does in detail."""

    @abstractmethod
    def _open(self, url: str) -> OpenFile: ...

    @abstractmethod
    def _upload(self, url: str, size: int, parts: Iterator[bytes]) -> None:
        """Send a file. Only the library's calls go under `reporting`, and not the parts' errors."""

    @abstractmethod
    def _remove(self, url: str) -> None: ...

    def _check_free(self, url: str) -> None:
        """Raise if a URL must be new and is not. Call it just before the file would appear."""
        if must_be_new(url) and self.stat(url) is not None:
            raise taken(url)

    def _remove_folder(self, url: str) -> None:
        """Delete an empty folder, on a system that has such a thing."""

    def _abort(self, upload: Mapping[str, str]) -> None:
        """Delete what was sent of the unfinished upload that `_aborting` was given."""

    @contextmanager
    def _aborting(self, url: str, upload: Mapping[str, str]) -> Iterator[None]:
        """Abort an upload if the block fails.

        A killed or cut-off process can't, so it leaves a note for this machine's next upload to
        that host. Only the note's lock can show that the upload is ours, and no longer running.
        """
        note = TemporaryFile(tempfile.gettempdir(), _note_name(url), 0o600)
        try:
            note.write_at(0, json.dumps(upload).encode())
            yield
        except BaseException:
            with suppress(Exception):  # The first failure says more.
                self._abort(upload)
                note.discard()
            raise
        else:
            note.discard()
        finally:
            note.close()

    def _abort_noted(self, descriptor: int) -> None:
        status = os.fstat(descriptor)
        if status.st_uid == os.geteuid():  # Anyone may write into the temporary folder.
            with suppress(Exception):
                self._abort(json.loads(os.pread(descriptor, status.st_size, 0)))


def _note_name(url: str) -> str:
    scheme, _, rest = name_of(url).partition("://")
    host = rest.partition("/")[0]
    return f"{scheme}-{digest(os.fsencode(host))}"


def path_in_system(url: str) -> str:
    """Return what a URL's file system calls it."""
    return str(strip_protocol(url))


def info_from(entry: Entry) -> FileInfo:
    """Translate what fsspec's `info` returns."""
    if entry["type"] == "directory":
        return FileInfo(True, 0, None)
    version = next((entry[key] for key in _VERSIONS if entry.get(key)), None)
    if isinstance(version, datetime):  # A listing may give the same time as a number.
        version = version.timestamp()
    # FTP's times are whole seconds, but its "unique" changes when a file is renamed over another.
    stamp = (entry["size"], version, entry.get("unique"))
    return FileInfo(False, int(entry["size"]), stamp, _time_written(entry))


def _time_written(entry: Entry) -> float | None:
    for key in _TIMES:
        time = entry.get(key)
        if isinstance(time, datetime):
            return time.timestamp()
        if isinstance(time, int | float):
            return float(time)
    return None


def require_file(info: FileInfo) -> FileInfo:
    if info.is_folder:
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
    return info


def _by_name(entries: Iterable[Entry], folder: str) -> dict[str, FileInfo]:
    by_name = {}
    # A key can be both an object and a prefix. `stat` gives the object, so that goes last.
    for entry in sorted(entries, key=lambda entry: entry["type"] != "directory"):
        path = entry["name"].strip("/")
        if path != folder.strip("/"):
            by_name[path.rpartition("/")[2]] = info_from(entry)
    return by_name


def part_size(size: int) -> int:
    """Return the length of the parts in which a file of this size is sent."""
    return max(_SMALLEST_PART, -(-size // _MOST_PARTS))


def _parts(chunks: Iterable[Bytes], size: int) -> Iterator[bytes]:
    """Yield parts of one length but for the last, as some servers demand."""
    length = part_size(size)
    part, total = io.BytesIO(), 0
    for chunk in chunks:
        rest = memoryview(chunk)
        total += len(rest)
        if total > size:
            break
        while rest:
            taken = part.write(rest[: length - part.tell()])
            rest = rest[taken:]
            if part.tell() == length:
                yield part.getvalue()
                part = io.BytesIO()
    if total != size:
        raise UsageError(f"an upload of {size:,} bytes was given {total:,}")
    if part.tell():
        yield part.getvalue()
