"""Calls that only Linux has. Elsewhere, or if they are refused, they do nothing."""

import ctypes
import os
import sys
from contextlib import suppress
from functools import cache

_IS_LINUX = sys.platform == "linux"
_FALLOC_FL_KEEP_SIZE = 1
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def reserve(descriptor: int, offset: int, size: int) -> None:
    """Find a file's blocks at once, which takes a third off the time of writing them."""
    # Not posix_fallocate, which writes every block where the file system lacks the call.
    if _IS_LINUX and (allocate := getattr(_libc(), "fallocate64", None)):
        allocate(descriptor, _FALLOC_FL_KEEP_SIZE, ctypes.c_int64(offset), ctypes.c_int64(size))


def drop_page_cache(descriptor: int, offset: int = 0, size: int = 0) -> None:
    """Start writing these bytes to the disk, and drop from the cache those that are on it."""
    if _IS_LINUX:
        with suppress(OSError):
            os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_DONTNEED)


def expect_long_reads(descriptor: int) -> None:
    """Have the system read further ahead in a file."""
    if _IS_LINUX:
        with suppress(OSError):
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_SEQUENTIAL)


def page_in(descriptor: int, offset: int, size: int) -> bool:
    """Have bytes read into the page cache, and copied nowhere. Returns whether all were."""
    with suppress(OSError), open(os.devnull, "wb", buffering=0) as null:
        return _IS_LINUX and os.sendfile(null.fileno(), descriptor, offset, size) == size
    return False


def is_on_local_disk(descriptor: int) -> bool:
    """Return whether a file is known to lie on a block device, and not on a network."""
    device = os.fstat(descriptor).st_dev
    return _IS_LINUX and os.path.exists(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}")


def exchange(first: str, second: str) -> bool:
    """Swap two paths in one step. Returns whether the system could."""
    if _IS_LINUX and (rename := getattr(_libc(), "renameat2", None)):
        paths = (_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second))
        return bool(rename(*paths, _RENAME_EXCHANGE) == 0)
    return False


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
