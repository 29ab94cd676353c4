"""Drafts: hidden files and folders that are still being written.

A writer holds a lock on its draft, by which others tell it from one that a killed writer left.
"""

import fcntl
import mmap
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Self

from ckptfmt._model.blob import CHUNK, Blob, Bytes
from ckptfmt._model.errors import RefusedError
from ckptfmt._storage import kernel
from ckptfmt._storage.checksums import digest, digest_at
from ckptfmt._storage.file_system import is_at, locked, unlock_and_close

# Told the number of bytes each time that some are written.
Progress = Callable[[int], None]

_SUFFIX = ".ckptfmt-tmp"
_NAME = re.compile(r"\.(?P<target>.*)\.[0-9a-f]{12}\.ckptfmt-tmp", re.DOTALL)
# With what a draft's name adds, this fits the 255 bytes that file systems allow.
_LONGEST_TARGET = 200
ANY_TARGET = re.compile(".*", re.DOTALL)
# The file that is locked for a folder. On NFS, other machines don't see a folder's lock.
_FOLDER_LOCK = "lock"

_WORTH_A_HINT = 2**19
# Reusing pages is quicker than taking new ones, and spares the cache of the training data.
_MOST_CACHED = 2**31


class TemporaryFile:
    """A file that takes its real name only once it is whole.

    Attributes:
        progress: what its writers tell how many bytes they have written.
        discards: whether data is dropped, as in a dry run.
        postpones: whether large blobs are only noted, to be read again by `chunks`.
        is_to_be_synced: whether an fsync will follow.
    """

    def __init__(self, folder: str, target: str, mode: int) -> None:
        self.progress: Progress | None = None
        self.discards = False
        self.postpones = False
        self.is_to_be_synced = False
        self._postponed: dict[int, tuple[Blob, str]] = {}
        descriptor = None
        while descriptor is None:
            self.path = os.path.join(folder, draft_name(target))
            descriptor = _create_locked(self.path, mode)
        self.descriptor = descriptor

    @classmethod
    def in_temporary_folder(cls) -> Self:
        """Start a file that will be copied to its place, and clear those of killed writers."""
        folder = tempfile.gettempdir()
        remove_abandoned(folder, exactly("draft"))
        return cls(folder, "draft", 0o600)

    def write_at(self, offset: int, data: Bytes) -> None:
        """Write all of the data at an offset."""
        if not self.discards:
            self._write(offset, data)
            self._start_write_back(offset, len(data))

    @cached_property
    def can_map(self) -> bool:
        """Whether `write_and_map` may be used. On a network, a map is slow and can crash us."""
        return not self.discards and not self.postpones and kernel.is_on_local_disk(self.descriptor)

    @contextmanager
    def write_and_map(self, offset: int, data: Bytes) -> Iterator[memoryview]:
        """Write data, and yield the bytes that the file then holds, without copying them."""
        self._write(offset, data)
        lead = offset % mmap.ALLOCATIONGRANULARITY
        with (
            mmap.mmap(
                self.descriptor, lead + len(data), prot=mmap.PROT_READ, offset=offset - lead
            ) as pages,
            memoryview(pages)[lead:] as written,
        ):
            yield written
        self._start_write_back(offset, len(data))

    def _write(self, offset: int, data: Bytes) -> None:
        view = memoryview(data)
        while view:
            count = os.pwrite(self.descriptor, view, offset)
            view, offset = view[count:], offset + count

    def _start_write_back(self, offset: int, size: int) -> None:
        """Have the disk work while we do, so that the fsync finds little left."""
        if self.is_to_be_synced and size >= _WORTH_A_HINT:
            kernel.drop_page_cache(self.descriptor, offset, size)
            if offset >= _MOST_CACHED:
                kernel.drop_page_cache(self.descriptor, offset - _MOST_CACHED, 2 * size)

    def leave_cache(self) -> None:
        """Drop a synced file from the page cache, since it is one of many."""
        if self.is_to_be_synced:
            kernel.drop_page_cache(self.descriptor)

    def expect(self, offset: int, size: int) -> None:
        """Make room for bytes that are about to be written."""
        if size >= _WORTH_A_HINT and not self.discards and not self.postpones:
            kernel.reserve(self.descriptor, offset, size)

    def postpone(self, offset: int, blob: Blob, digests: str) -> None:
        """Note that a blob belongs at an offset, and must still have these digests then."""
        self._postponed[offset] = blob, digests

    @property
    def size(self) -> int:
        ends = [offset + blob.size for offset, (blob, _) in self._postponed.items()]
        return max([os.fstat(self.descriptor).st_size, *ends])

    def chunks(self) -> Iterator[Bytes]:
        """Yield the whole file, from start to end."""
        position, size = 0, self.size
        for offset in sorted(self._postponed):
            blob, digests = self._postponed[offset]
            yield from self._written(position, offset)
            for index, chunk in enumerate(blob.chunks()):
                data = bytes(chunk)  # What is checked must not change before it is sent.
                if digest(data) != digest_at(digests, index):
                    raise changed_while_saved()
                yield data
            position = offset + blob.size
        yield from self._written(position, size)

    def _written(self, start: int, end: int) -> Iterator[bytes]:
        while start < end:
            count = min(CHUNK, end - start)
            data = os.pread(self.descriptor, count, start)
            if not data:  # Padding between postponed blobs may lie beyond what was written.
                data = bytes(count)
            start += len(data)
            yield data

    def discard(self) -> None:
        """Delete the draft, unless it has been renamed, and close it."""
        if self.descriptor >= 0:
            with suppress(OSError):
                os.unlink(self.path)
        self.close()

    def close(self) -> None:
        """Close the draft, which from now on counts as abandoned."""
        descriptor, self.descriptor = self.descriptor, -1
        if descriptor >= 0:
            unlock_and_close(descriptor)


def changed_while_saved() -> RefusedError:
    return RefusedError(
        "a tensor changed while it was being saved; pause whatever writes to it, or save a copy"
    )


def draft_name(target: str, token: str | None = None) -> str:
    """Return a hidden name for a draft of the target, by default a new one."""
    return f".{_shortened(target)}.{token or os.urandom(6).hex()}{_SUFFIX}"


def _shortened(target: str) -> str:
    return os.fsencode(target)[:_LONGEST_TARGET].decode(errors="ignore")


def exactly(target: str) -> re.Pattern[str]:
    """Return the pattern that matches the drafts of one target."""
    return re.compile(re.escape(_shortened(target)))


def is_draft(name: str, targets: re.Pattern[str]) -> bool:
    """Return whether a name is that of a draft whose target matches."""
    match = _NAME.fullmatch(name)
    return match is not None and targets.fullmatch(match["target"]) is not None


def create_draft_folder(parent: str, target: str) -> tuple[str, int]:
    """Make a hidden folder, and return its path and the descriptor that holds its lock."""
    while True:
        path = os.path.join(parent, draft_name(target))
        os.mkdir(path)
        with suppress(FileNotFoundError, FileExistsError):  # It was taken for abandoned.
            descriptor = _create_locked(os.path.join(path, _FOLDER_LOCK), 0o666)
            if descriptor is not None:
                return path, descriptor


def _create_locked(path: str, mode: int) -> int | None:
    """Make and lock a file. Returns None if it was taken for abandoned before it was locked."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)
    with suppress(OSError):  # Not every file system has locks.
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    if os.path.exists(path):
        return descriptor
    os.close(descriptor)
    return None


@contextmanager
def taking_turns(path: str) -> Iterator[bool | None]:
    """Wait for the other writers of a file, and hold them off. Yields what `locked` does."""
    folder, target = os.path.split(path)
    # Named as a draft, so that it is cleared like one.
    lock_path = os.path.join(folder, draft_name(target, "0" * 12))
    while True:
        descriptor = os.open(lock_path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        with locked(descriptor, wait=True) as is_held:
            if is_held and not is_at(descriptor, lock_path):
                continue  # The writer before us has deleted it.
            try:
                yield is_held
            finally:
                if is_held is not False:
                    with suppress(OSError):
                        os.unlink(lock_path)
            return


def remove_abandoned(
    folder: str, targets: re.Pattern[str], before: Callable[[int], None] | None = None
) -> None:
    """Delete the drafts that killed writers left for targets whose names match.

    `before` is given each one's descriptor first. What can't be deleted is only litter.
    """
    try:
        names = [name for name in os.listdir(folder or os.curdir) if name.endswith(_SUFFIX)]
    except OSError:
        return
    for name in names:
        if is_draft(name, targets):
            with suppress(OSError):
                _remove_if_unlocked(os.path.join(folder, name), before)


def _remove_if_unlocked(path: str, before: Callable[[int], None] | None) -> None:
    mode = os.lstat(path).st_mode
    if stat.S_ISDIR(mode):
        lock_path = os.path.join(path, _FOLDER_LOCK)
        descriptor = os.open(lock_path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    elif stat.S_ISREG(mode):
        lock_path = path
        # NFS locks a file only if it is open for writing, but a draft may be read-only.
        access = os.O_RDWR if os.access(path, os.W_OK) else os.O_RDONLY
        descriptor = os.open(path, access | os.O_NOFOLLOW)
    else:
        return
    with locked(descriptor, wait=False) as is_held:
        if not is_held or not is_at(descriptor, lock_path):
            return
        if before is not None:
            before(descriptor)
        os.unlink(lock_path)
    if stat.S_ISDIR(mode):
        shutil.rmtree(path)
