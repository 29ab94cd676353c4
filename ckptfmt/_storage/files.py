"""Files and file objects as blobs."""

import errno
import io
import os
import re
import shutil
import stat
import tempfile
import threading
import weakref
from collections.abc import Callable
from typing import Any, BinaryIO

from ckptfmt._model.blob import CHUNK, Blob, Extent, InMemory
from ckptfmt._model.errors import InvalidFileError, UsageError, storage_error
from ckptfmt._storage import kernel
from ckptfmt._storage.logins import public_url

Location = str | os.PathLike[str] | BinaryIO

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+(://|::.*://)")
# pathlib makes one slash of a URL's two. That is no URL any more, but it still has its secrets.
_ONCE_A_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+(::.*)?:/")


def is_url(path: str) -> bool:
    return _URL.match(path) is not None


def path_of(location: Location) -> str | None:
    """Return a local path, or a URL of anything else; None for a file object."""
    if not isinstance(location, str | os.PathLike):
        return None
    path = os.fspath(location)
    if path.startswith("file://"):
        from urllib.parse import unquote

        return unquote(path.removeprefix("file://").removeprefix("localhost"))
    return path


def is_remote(location: Location) -> bool:
    return is_url(path_of(location) or "")


def name_of(location: Location) -> str:
    """Return what to call a location in messages, without a URL's login and query."""
    name = path_of(location) or getattr(location, "name", None)
    if not isinstance(name, str):
        return "<stream>"
    return public_url(name) if _ONCE_A_URL.match(name) else name


def check_stream(stream: Any, method: str) -> None:
    """Raise unless this is a binary file object that has the method."""
    if isinstance(stream, io.TextIOBase) or not hasattr(stream, method):
        raise UsageError(f"expected a path or a file opened in binary mode, not {type(stream)}")


def replaced_while_open() -> OSError:
    return OSError(errno.ESTALE, "the file was replaced while it was open; load it again")


def stamp_of(status: os.stat_result) -> tuple[int, ...]:
    """Return what tells a file from any other, and from itself after a write."""
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


class OpenFile(Blob):
    """A file that can be read until it is closed."""

    close: Callable[[], object]


class FileBlob(OpenFile):
    """An open file, read with pread: mapped pages would count as our memory.

    If another file takes its name, or it is deleted, it still gives its old bytes. If it is
    written to, reads fail.
    """

    is_random_access = True

    def __init__(self, descriptor: int, name: str) -> None:
        self._descriptor, self._name = descriptor, name
        self.close = self._finalizer = weakref.finalize(self, os.close, descriptor)
        self._finalizer.atexit = False  # Background work may still be reading at exit.
        status = os.fstat(descriptor)
        self.size, self._modified = status.st_size, status.st_mtime_ns
        self.stamp = stamp_of(status)
        kernel.expect_long_reads(descriptor)

    @property
    def descriptor(self) -> int:
        return self._descriptor

    def extent(self, offset: int, size: int) -> Extent | None:
        return Extent(self, offset) if self._finalizer.alive else None

    def check(self, offset: int, size: int) -> None:
        is_large = size > 2**16 and self._finalizer.alive
        if is_large and kernel.page_in(self._descriptor, offset, size):
            self._check_unchanged()
        else:
            super().check(offset, size)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self._read_unwatched(buffer, offset)
        self._check_unchanged()

    def _read_unwatched(self, buffer: memoryview, offset: int) -> None:
        if not self._finalizer.alive:
            raise UsageError("the checkpoint is closed; read its tensors first", path=self._name)
        while buffer:
            try:
                count = os.preadv(self._descriptor, [buffer[: 2**30]], offset)
            except OSError as error:
                raise storage_error(error, "read", self._name) from error
            if not count:
                raise InvalidFileError("the file shrank while it was open", path=self._name)
            buffer, offset = buffer[count:], offset + count

    def _check_unchanged(self) -> None:
        """Raise if what was just read may be of a newer file. A write sets the time first."""
        try:
            status = os.fstat(self._descriptor)
        except OSError as error:
            raise storage_error(error, "read", self._name) from error
        # Not the ctime, which a rename, a chmod or a new link changes too.
        if status.st_mtime_ns != self._modified or status.st_size != self.size:
            raise storage_error(replaced_while_open(), "read", self._name)


class Unwatched(Blob):
    """A file whose reads save the look for changes, since checksums will show any."""

    is_random_access = True

    def __init__(self, file: FileBlob) -> None:
        self._file, self.size = file, file.size

    def extent(self, offset: int, size: int) -> Extent | None:
        return self._file.extent(offset, size)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self._file._read_unwatched(buffer, offset)


class _StreamBlob(Blob):
    """A seekable file object, which stays its owner's."""

    def __init__(self, stream: BinaryIO, name: str) -> None:
        self._stream, self._name = stream, name
        self._lock = threading.Lock()
        self.size = stream.seek(0, os.SEEK_END)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        with self._lock:
            if getattr(self._stream, "closed", False):
                raise UsageError("the file is closed; read its tensors first", path=self._name)
            self._stream.seek(offset)
            while buffer:
                data = self._stream.read(min(len(buffer), CHUNK))
                if not data:
                    raise InvalidFileError("the file shrank while it was open", path=self._name)
                buffer[: len(data)] = data
                buffer = buffer[len(data) :]


def open_path(path: str) -> FileBlob:
    """Open a local file, or read a pipe to its end."""
    try:
        with open(path, "rb", buffering=0) as file:
            if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                return FileBlob(os.dup(file.fileno()), path)
            return _spool(file, path)
    except OSError as error:
        raise storage_error(error, "read", name_of(path)) from error


def open_stream(stream: BinaryIO, name: str) -> tuple[Blob, int]:
    """Return a file object's bytes, and where in them it stood."""
    check_stream(stream, "read")
    try:
        if not (hasattr(stream, "seekable") and stream.seekable()):
            return _spool(stream, name), 0
        start = stream.tell()
        blob: Blob
        if type(stream) is io.BytesIO:
            blob = InMemory(stream.getvalue())
        elif type(getattr(stream, "raw", stream)) is io.FileIO:
            stream.flush()
            blob = FileBlob(os.dup(stream.fileno()), name)
        else:
            blob = _StreamBlob(stream, name)
    except OSError as error:
        raise storage_error(error, "read", name) from error
    # A buffer that was just written stands at its end, where there is nothing to read.
    return blob, (0 if start >= blob.size else start)


def _spool(stream: BinaryIO, name: str) -> FileBlob:
    """Copy a pipe's contents to a temporary file, since lazy tensors need to seek."""
    with tempfile.TemporaryFile() as spool:
        shutil.copyfileobj(stream, spool, CHUNK)
        spool.flush()
        return FileBlob(os.dup(spool.fileno()), name)


class _RawReader(io.RawIOBase):
    """A blob with a position."""

    def __init__(self, blob: Blob) -> None:
        self._blob, self._position = blob, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._blob.size}
        position = origins[whence] + offset
        if position < 0:
            raise OSError("seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(0, self._blob.size - self._position)]
        if view:
            self._blob.read_into(view, self._position)
        self._position += len(view)
        return len(view)


def as_file(blob: Blob) -> BinaryIO:
    """Return a blob as a file object, for the libraries that want one."""
    return io.BufferedReader(_RawReader(blob))
