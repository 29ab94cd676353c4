"""The system calls that a commit rests on, whose behaviour differs between file systems."""

import errno
import fcntl
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_LACKS_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.ENOTTY)
_LACKS_RENAME = (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EXDEV)

# The process, thread, device and inode of each lock that `locked` holds or waits for.
_claims: set[tuple[int, int, int, int]] = set()


def sync_file(descriptor: int) -> None:
    """Return once a file is on the disk, and would survive a power cut."""
    # The fsync of macOS leaves the data in the drive's cache.
    if hasattr(fcntl, "F_FULLFSYNC"):
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        except OSError as error:
            if error.errno not in _LACKS_SYNC:
                raise
        else:
            return
    os.fsync(descriptor)


def sync_folder(folder: str) -> None:
    """Make a folder's entries durable, where the file system can."""
    descriptor = os.open(folder or os.curdir, os.O_RDONLY)
    try:
        sync_file(descriptor)
    except OSError as error:
        if error.errno not in _LACKS_SYNC:
            raise
    finally:
        os.close(descriptor)


def raise_delayed_errors(descriptor: int) -> None:
    """Raise what only `close` reports, as NFS does a full quota. The file stays open and locked."""
    os.close(os.dup(descriptor))


def rename(source: str, target: str) -> None:
    """Give a file or folder the target's name, in one step."""
    try:
        os.replace(source, target)
    except OSError as error:
        if error.errno in _LACKS_RENAME:
            raise OSError(
                error.errno,
                f"this file system cannot rename a file into place ({error.strerror}), which a "
                "safe save needs; write to another disk, or to the URL of a mounted bucket",
            ) from error
        if error.errno == errno.EPERM:  # Some file systems without rename answer this too.
            raise OSError(error.errno, f"the rename into place failed: {error.strerror}") from error
        raise


def is_at(descriptor: int, path: str) -> bool:
    """Return whether a path still leads to this open file."""
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except FileNotFoundError:
        return False


@contextmanager
def locked(descriptor: int, *, wait: bool) -> Iterator[bool | None]:
    """Lock an open file or folder for a block, and close it afterwards.

    Yields True if the lock is held, False if another has it, and None where there are no locks.
    A thread never waits for itself, as a signal handler otherwise would for ever.
    """
    status = os.fstat(descriptor)
    claim = (os.getpid(), threading.get_ident(), status.st_dev, status.st_ino)
    is_nested = claim in _claims
    try:
        _claims.add(claim)
        yield _take_lock(descriptor, wait=wait and not is_nested)
    finally:
        unlock_and_close(descriptor)
        if not is_nested:
            _claims.discard(claim)


def _take_lock(descriptor: int, *, wait: bool) -> bool | None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


def unlock_and_close(descriptor: int) -> None:
    """Let go of a file whose errors no longer matter."""
    # Closing is not enough: a process forked meanwhile shares the lock.
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    with suppress(OSError):
        os.close(descriptor)
