"""Files and file objects as blobs."""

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

from ckptfmt._model.blob import CHUNK, Blob, InMemory
from ckptfmt._model.errors import InvalidFileError, UsageError, storage_error
from ckptfmt._storage import kernel

Location = str | os.PathLike[str] | BinaryIO

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+(://|::.*://)")
# A password before the host, and a query, which may be a signature.
_SECRETS = re.compile(r"(?<=://)[^/@]*:[^/@]*@|(?<=\?).*")


def is_url(path: str) -> bool:
    return _URL.match(path) is not None


def path_of(location: Location) -> str | None:
    """A local path, or a URL of anything else; None for a file object."""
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
    """What to call a location in messages."""
    name = path_of(location) or getattr(location, "name", None)
    if not isinstance(name, str):
        return "<stream>"
    return _SECRETS.sub("", name).removesuffix("?") if is_url(name) else name


def check_stream(stream: Any, method: str) -> None:
    if isinstance(stream, io.TextIOBase) or not hasattr(stream, method):
        raise UsageError(f"expected a path or a file opened in binary mode, not {type(stream)}")


class OpenFile(Blob):
    """A file that can be read until it is closed."""

    close: Callable[[], object]


class FileBlob(OpenFile):
    """An open file, read with pread: mapped pages would count as our memory."""

    is_random_access = True

    def __init__(self, descriptor: int, name: str) -> None:
        self._descriptor, self._name = descriptor, name
        self.close = self._finalizer = weakref.finalize(self, os.close, descriptor)
        self._finalizer.atexit = False  # Background work may still be reading at exit.
        self.size = os.fstat(descriptor).st_size
        kernel.expect_long_reads(descriptor)

    def check(self, offset: int, size: int) -> None:
        is_large = size > 2**16 and self._finalizer.alive
        if not (is_large and kernel.page_in(self._descriptor, offset, size)):
            super().check(offset, size)

    def read_into(self, buffer: memoryview, offset: int) -> None:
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
    try:
        with open(path, "rb", buffering=0) as file:
            if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                return FileBlob(os.dup(file.fileno()), path)
            return _spool(file, path)
    except OSError as error:
        raise storage_error(error, "read", path) from error


def open_stream(stream: BinaryIO, name: str) -> tuple[Blob, int]:
    """A file object's bytes, and where in them it stood."""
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
    """Lazy tensors need to seek, so a pipe's contents go to a temporary file."""
    with tempfile.TemporaryFile() as spool:
        shutil.copyfileobj(stream, spool, CHUNK)
        spool.flush()
        return FileBlob(os.dup(spool.fileno()), name)


class _RawReader(io.RawIOBase):
    def __init__(self, blob: Blob) -> None:
        self._blob, self._position = blob, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._blob.size)[whence]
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
    """A blob as a file object, for the libraries that want one."""
    return io.BufferedReader(_RawReader(blob))
