"""Guards against the two ways in which reading with h5py can hang.

A damaged heap: the heaps that hold a file's text have no checksum, and HDF5 loops for ever over
one in which an entry has no length.

The garbage collector: h5py holds one global lock while it reads, and takes that lock to free any of
its objects. The bytes of a remote file come from another thread, which would wait for ever if it
collected one.
"""

import gc
import io
import struct
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from ckptfmt._model.blob import Blob
from ckptfmt._model.errors import InvalidFileError
from ckptfmt._storage.files import as_file, is_url
from ckptfmt._storage.source import Source

_HEAP_SIGNATURE = b"GCOL\x01"
# A heap's header, and likewise an entry's: its number, and then its size.
_HEADER = struct.Struct("<H6xQ")


class HeapCheckingFile(io.RawIOBase):
    """A file object for h5py, which looks at each heap as the library fetches it.

    Attributes:
        checks_heaps: whether to look. Only the usual layout, with 8-byte lengths, is understood.
    """

    def __init__(self, blob: Blob) -> None:
        self._blob = blob
        self._file = as_file(blob)
        self.checks_heaps = False

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        start = self._file.tell()
        count: int = self._file.readinto(buffer)  # type: ignore[attr-defined]
        if self.checks_heaps and _is_heap(buffer):
            _, size = _HEADER.unpack(self._blob.window(start, _HEADER.size).read())
            _check_heap(self._blob.window(start, size).read())
        return count


def _is_heap(buffer: Any) -> bool:
    return bytes(memoryview(buffer)[: len(_HEAP_SIGNATURE)]) == _HEAP_SIGNATURE


def _check_heap(heap: memoryview) -> None:
    """Refuse a heap unless each entry has a length, and ends within it."""
    offset = _HEADER.size
    while offset + _HEADER.size <= len(heap):
        number, size = _HEADER.unpack_from(heap, offset)
        is_free_space = number == 0  # Its size counts its header, and it has no padding.
        length = size if is_free_space else _HEADER.size + size + -size % 8
        if not 0 < length <= len(heap) - offset:
            raise InvalidFileError("the HDF5 file is damaged in a heap that holds its text")
        offset += length


def collector_paused(source: Source) -> AbstractContextManager[None]:
    """Keep the garbage collector off in a block, if the source is a URL or a file object."""
    may_be_remote = source.path is None or is_url(source.path)
    return _PAUSE.held() if may_be_remote else nullcontext()


class _CollectorPause:
    """Keeps the collector off for as long as any thread holds it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders = 0
        self._was_enabled = False

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            if not self._holders:
                self._was_enabled = gc.isenabled()
                gc.disable()
            self._holders += 1
        try:
            _wait_for_running_collection()
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders and self._was_enabled:
                    gc.enable()


_PAUSE = _CollectorPause()


class _Cycle:
    """Garbage that only the collector frees."""

    def __init__(self) -> None:
        self.itself = self


def _wait_for_running_collection() -> None:
    """Wait until no other thread is collecting, which is when `gc.collect` frees a probe."""
    for _ in range(10_000):
        probe = weakref.ref(_Cycle())
        gc.collect(0)
        if probe() is None:
            return
        time.sleep(0.001)
