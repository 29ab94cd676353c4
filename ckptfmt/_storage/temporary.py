"""Files that are still being written, and the folders that they are to appear in."""

import errno
import fcntl
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress

from ckptfmt._model.blob import CHUNK, Blob, Bytes
from ckptfmt._model.errors import RefusedError
from ckptfmt._storage import kernel
from ckptfmt._storage.checksums import digest, digest_at

# Told the number of bytes each time that some are written.
Progress = Callable[[int], None]

_NAME = re.compile(r"\.(?P<target>.*)\.[0-9a-f]{12}\.ckptfmt-tmp", re.DOTALL)

_WORTH_A_HINT = 2**19
# Reusing pages is quicker than taking new ones, and spares the cache of the training data.
_MOST_CACHED = 2**31


class TemporaryFile:
    """A file that takes its real name only once it is whole.

    Its writer holds a lock on it, by which others tell it from one that a killed writer left.

    Attributes:
        discards: whether data is dropped, as in a dry run.
        postpones: whether large blobs are only noted, to be read again by `chunks`.
        is_to_be_synced: whether an fsync will follow.
    """

    def __init__(self, folder: str, target: str, mode: int, progress: Progress | None) -> None:
        self.progress, self.discards, self.postpones = progress, False, False
        self.is_to_be_synced = False
        self._postponed: dict[int, tuple[Blob, str]] = {}
        stem = os.fsencode(target)[:200].decode(errors="ignore")
        while True:
            self.path = os.path.join(folder, f".{stem}.{os.urandom(6).hex()}.ckptfmt-tmp")
            self.descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)
            with suppress(OSError):  # Not every file system has locks.
                fcntl.flock(self.descriptor, fcntl.LOCK_EX)
            if os.path.exists(self.path):
                return
            os.close(self.descriptor)  # It was taken for abandoned before it was locked.

    def write_at(self, offset: int, data: Bytes) -> None:
        view = memoryview(data)
        while view and not self.discards:
            count = os.pwrite(self.descriptor, view, offset)
            if self.is_to_be_synced and count >= _WORTH_A_HINT:
                # The disk works while we do, so that the fsync finds little left.
                kernel.drop_page_cache(self.descriptor, offset, count)
                if offset >= _MOST_CACHED:
                    kernel.drop_page_cache(self.descriptor, offset - _MOST_CACHED, 2 * count)
            view, offset = view[count:], offset + count

    def leave_cache(self) -> None:
        """Once it is synced, for a file that is one of many."""
        if self.is_to_be_synced:
            kernel.drop_page_cache(self.descriptor)

    def expect(self, offset: int, size: int) -> None:
        """These bytes are about to be written."""
        if size >= _WORTH_A_HINT and not self.discards and not self.postpones:
            kernel.reserve(self.descriptor, offset, size)

    def postpone(self, offset: int, blob: Blob, digests: str) -> None:
        self._postponed[offset] = blob, digests

    @property
    def size(self) -> int:
        ends = [offset + blob.size for offset, (blob, _) in self._postponed.items()]
        return max([os.fstat(self.descriptor).st_size, *ends])

    def chunks(self) -> Iterator[Bytes]:
        """The whole file, from start to end."""
        position, size = 0, self.size
        for offset in sorted(self._postponed):
            blob, digests = self._postponed[offset]
            yield from self._written(position, offset)
            for index, chunk in enumerate(blob.chunks()):
                data = bytes(chunk)  # What is checked must not change before it is sent.
                if digest(data) != digest_at(digests, index):
                    raise RefusedError("a tensor changed while it was being saved")
                yield data
            position = offset + blob.size
        yield from self._written(position, size)

    def _written(self, start: int, end: int) -> Iterator[bytes]:
        while start < end:
            count = min(CHUNK, end - start)
            # Padding between postponed blobs may lie beyond what was written.
            data = os.pread(self.descriptor, count, start) or bytes(count)
            start += len(data)
            yield data

    def discard(self) -> None:
        if self.descriptor < 0:
            return
        with suppress(OSError):
            os.unlink(self.path)
        # A process forked meanwhile shares the lock, which would keep HDF5 from the file.
        with suppress(OSError):
            fcntl.flock(self.descriptor, fcntl.LOCK_UN)
        with suppress(OSError):
            os.close(self.descriptor)
        self.descriptor = -1


def is_draft(name: str, targets: re.Pattern[str]) -> bool:
    return bool((found := _NAME.fullmatch(name)) and targets.fullmatch(found["target"]))


def remove_abandoned(folder: str, targets: re.Pattern[str]) -> None:
    """Delete what killed writers left of files whose names match."""
    for name in os.listdir(folder):
        if is_draft(name, targets):
            path = os.path.join(folder, name)
            with suppress(OSError), open(path, "r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.unlink(path)


def sync_folder(folder: str) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Not every file system can.
            raise
    finally:
        os.close(descriptor)


def make_folders(folder: str) -> None:
    """Durably: a synced file is lost all the same if its new folder is."""
    if not os.path.isdir(folder):
        parent = os.path.dirname(folder)
        make_folders(parent)
        with suppress(FileExistsError):
            os.mkdir(folder)
        sync_folder(parent)
