"""How a finished file reaches a disk, a stream or an object store, in one step."""

import fcntl
import os
import stat
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

from ckptfmt._storage.files import is_url
from ckptfmt._storage.temporary import Progress, TemporaryFile, sync_folder


class Destination(ABC):
    """By default a file is drafted in the system's temporary folder, and folders need no care."""

    def draft(self, path: str, progress: Progress | None) -> TemporaryFile:
        """A file that is to appear at this path, or beside it."""
        return TemporaryFile(tempfile.gettempdir(), "draft", 0o600, progress)

    @abstractmethod
    def put(self, file: TemporaryFile, path: str) -> None:
        """If this fails, what was at the path is still there."""

    def resolve(self, path: str) -> str:
        return path

    def sync(self, folder: str) -> None:  # noqa: B027
        """Make durable what was put into the folder."""

    def holding(self, folder: str) -> AbstractContextManager[object]:
        """Make the folder, and keep other writers out of it."""
        return nullcontext()


class Nowhere(Destination):
    def draft(self, path: str, progress: Progress | None) -> TemporaryFile:
        file = super().draft(path, progress)
        file.discards = True
        return file

    def put(self, file: TemporaryFile, path: str) -> None:
        pass


class Stream(Destination):
    """A file object, or the path of a pipe or the like, which a rename would destroy."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def put(self, file: TemporaryFile, path: str) -> None:
        is_path = isinstance(self._stream, str)
        with open(self._stream, "wb") if is_path else nullcontext(self._stream) as stream:
            for chunk in file.chunks():
                while chunk:
                    # An unbuffered stream may take only a part, and a home-made one may not say.
                    count = stream.write(bytes(chunk))
                    chunk = chunk[len(chunk) if count is None else count :]
            if hasattr(stream, "flush"):
                stream.flush()


class ObjectStore(Destination):
    """An upload starts with the header, which is known last. So the data is read twice.

    With `read_once` it is kept in the draft instead.
    """

    def __init__(self, url: str, *, read_once: bool) -> None:
        from ckptfmt._storage.remote import Remote

        self._remote, self._read_once = Remote(url), read_once

    def draft(self, path: str, progress: Progress | None) -> TemporaryFile:
        file = super().draft(path, progress)
        file.postpones = not self._read_once
        return file

    def put(self, file: TemporaryFile, path: str) -> None:
        self._remote.upload(path, file.size, file.chunks())


class Disk(Destination):
    def __init__(self, *, fsync: bool) -> None:
        self._fsync = fsync

    def draft(self, path: str, progress: Progress | None) -> TemporaryFile:
        file = TemporaryFile(*os.path.split(os.path.abspath(path)), 0o666, progress)
        file.is_to_be_synced = self._fsync
        # Some file systems have no permissions to keep.
        with suppress(OSError):
            os.fchmod(file.descriptor, stat.S_IMODE(os.stat(path).st_mode))
        return file

    def put(self, file: TemporaryFile, path: str) -> None:
        if self._fsync:
            os.fsync(file.descriptor)
        os.replace(file.path, path)

    def resolve(self, path: str) -> str:
        return os.path.realpath(path)

    def sync(self, folder: str) -> None:
        if self._fsync:
            sync_folder(folder or os.curdir)

    @contextmanager
    def holding(self, folder: str) -> Iterator[None]:
        is_new = False
        with suppress(FileExistsError):
            os.mkdir(folder)
            is_new = True
        try:
            if is_new:
                self.sync(os.path.dirname(os.path.abspath(folder)))
            with _locked(folder, fcntl.LOCK_EX):
                yield
        finally:
            if is_new:
                with suppress(OSError):  # It is empty only if nothing was committed.
                    os.rmdir(folder)


def try_lock(folder: str) -> AbstractContextManager[bool | None]:
    """True while we keep writers out of a folder, False if one is in it, None without locks."""
    return nullcontext() if is_url(folder) else _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextmanager
def _locked(folder: str, how: int) -> Iterator[bool | None]:
    descriptor, is_held = os.open(folder, os.O_RDONLY), None
    try:
        try:
            fcntl.flock(descriptor, how)
            is_held = True
        except OSError as error:  # Not every file system has locks.
            is_held = False if isinstance(error, BlockingIOError) else None
        yield is_held
    finally:
        if is_held:  # Closing is not enough: a process forked meanwhile shares the lock.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
