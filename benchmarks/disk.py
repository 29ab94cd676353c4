"""Putting the disk and the page cache into a known state."""

import os
import shutil
from pathlib import Path


def files(path: Path) -> list[Path]:
    return [own for own in path.rglob("*") if own.is_file()] if path.is_dir() else [path]


def clear(folder: Path) -> Path:
    """Leave an empty folder, and no dirty pages for the next contestant to wait for."""
    if folder.exists():
        shutil.rmtree(folder)
    folder.mkdir(parents=True)
    os.sync()
    return folder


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


def preload(path: Path) -> None:
    buffer = bytearray(1 << 22)
    for name in files(path):
        with name.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
