"""Putting the disk and the page cache into a known state."""

import os
import shutil
from pathlib import Path

import numpy as np

# More than any contestant takes, with its page cache.
_TOUCHED_BYTES = 5 * 10**9


def files(path: Path) -> list[Path]:
    return [file for file in path.rglob("*") if file.is_file()] if path.is_dir() else [path]


def clear(folder: Path) -> Path:
    """Leave an empty folder, and no dirty pages for the next contestant to wait for."""
    if folder.exists():
        shutil.rmtree(folder)
    folder.mkdir(parents=True)
    os.sync()
    _touch_free_memory()
    return folder


def _touch_free_memory() -> None:
    """A virtual machine gives idle memory back to its host, and whoever needs it next waits."""
    np.ones(_TOUCHED_BYTES, np.uint8)


def sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def evict(path: Path) -> None:
    """Make the cache cold. It needs Linux, and doesn't reach a cache below the kernel's."""
    for name in files(path):
        with name.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    _touch_free_memory()


def preload(path: Path) -> None:
    buffer = bytearray(1 << 22)
    for name in files(path):
        with name.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
