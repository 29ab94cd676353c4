"""Files that are still being written, and the folders that they are to appear in."""

import errno
import fcntl
import os
import re
from collections.abc import Callable
from contextlib import suppress

from ckptfmt._model.blob import Bytes

# Told the number of bytes each time that some are written.
Progress = Callable[[int], None]

_NAME = re.compile(r"\.(?P<target>.*)\.[0-9a-f]{12}\.ckptfmt-tmp", re.DOTALL)


class TemporaryFile:
    """A file that takes its real name only once it is whole.

    Its writer holds a lock on it, by which others tell it from one that a killed writer left.
    """

    def __init__(self, folder: str, target: str, mode: int, progress: Progress | None) -> None:
        self.progress, self.discards = progress, False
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
            view, offset = view[count:], offset + count

    def discard(self) -> None:
        with suppress(OSError):
            os.unlink(self.path)
        # A process forked meanwhile shares the lock, which would keep HDF5 from the file.
        with suppress(OSError):
            fcntl.flock(self.descriptor, fcntl.LOCK_UN)
        with suppress(OSError):
            os.close(self.descriptor)


def remove_abandoned(folder: str, targets: re.Pattern[str]) -> None:
    """Delete what killed writers left of files whose names match."""
    for name in os.listdir(folder):
        if (found := _NAME.fullmatch(name)) and targets.fullmatch(found["target"]):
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
