"""Calls that only Linux has. Elsewhere, or if they are refused, they do nothing."""

import ctypes
import mmap
import os
import sys
from contextlib import suppress
from functools import cache

import numpy as np

_IS_LINUX = sys.platform == "linux"
_FALLOC_FL_KEEP_SIZE = 1
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
_MADV_DONTNEED, _MADV_HUGEPAGE, _MADV_POPULATE_READ = 4, 14, 22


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


def map_in(mapped: memoryview) -> bool:
    """Read in the pages of a mapped file, and return whether all could be.

    Touching a page that the disk can't deliver would kill the process.
    """
    return _advise(mapped, _MADV_POPULATE_READ)


def map_out(mapped: memoryview) -> None:
    """Let go of the pages of a mapped file. They stay in the page cache."""
    _advise(mapped, _MADV_DONTNEED)


def use_huge_pages(memory: memoryview) -> None:
    """Have memory that is yet to be touched filled in pages of 2 MB."""
    _advise(memory, _MADV_HUGEPAGE)


def _advise(memory: memoryview, advice: int) -> bool:
    """Call madvise. Python's own takes only a map, and stops the other threads meanwhile."""
    if not _IS_LINUX:
        return False
    address = np.asarray(memory).__array_interface__["data"][0]
    lead = address % mmap.PAGESIZE
    start, size = ctypes.c_void_p(address - lead), ctypes.c_size_t(lead + len(memory))
    return bool(_libc().madvise(start, size, advice) == 0)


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
