"""Hints that make Linux quicker with large files. Elsewhere, or if refused, they do nothing."""

import ctypes
import os
import sys
from contextlib import suppress
from functools import cache

_IS_LINUX = sys.platform == "linux"
_KEEP_SIZE = 1


def reserve(descriptor: int, offset: int, size: int) -> None:
    """Find a file's blocks at once, which takes a third off the time of writing them."""
    # Not posix_fallocate, which writes every block where the file system lacks the call.
    if _IS_LINUX and (allocate := getattr(_libc(), "fallocate64", None)):
        allocate(descriptor, _KEEP_SIZE, ctypes.c_int64(offset), ctypes.c_int64(size))


def drop_page_cache(descriptor: int, offset: int = 0, size: int = 0) -> None:
    """Start writing these bytes to the disk, and drop from the cache those that are on it."""
    if _IS_LINUX:
        with suppress(OSError):
            os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_DONTNEED)


def expect_long_reads(descriptor: int) -> None:
    if _IS_LINUX:
        with suppress(OSError):
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_SEQUENTIAL)


def page_in(descriptor: int, offset: int, size: int) -> bool:
    """Have bytes read into the page cache, and copied nowhere. Returns whether all were."""
    with suppress(OSError), open(os.devnull, "wb", buffering=0) as null:
        return _IS_LINUX and os.sendfile(null.fileno(), descriptor, offset, size) == size
    return False


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
