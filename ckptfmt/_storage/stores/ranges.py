"""A remote file as a blob: one request for each read, unless many small ones follow each other."""

import errno
import threading
import weakref
from collections import deque
from collections.abc import Callable

from ckptfmt._model.blob import CHUNK, Bytes, Extent
from ckptfmt._model.errors import UsageError
from ckptfmt._storage.files import OpenFile, name_of
from ckptfmt._storage.stores.failures import reporting
from ckptfmt._storage.threads import for_each

# Gives the bytes from a start to an end, of one version of the file; fewer if the line drops.
Fetch = Callable[[int, int], Bytes]

HEAD = 4096
_ATTEMPTS = 3
_LARGEST_REQUEST = 2 * CHUNK
# Below this, a request's latency costs more than its bytes.
_SMALL = 2**18
# A response's own headers take as much, and a zip's tiny member comes with its header.
_LEAST_AHEAD = 512
LONGEST_SKIP = 2**14
# After this many small reads in a row, the same fraction of what they covered is read ahead.
_RUN = 16
_MOST_AHEAD = 2**20
# Shared among the open files, since a checkpoint may have a thousand shards.
_ALL_AHEAD = 2**24

_open_files: "weakref.WeakSet[RangedFile]" = weakref.WeakSet()


def _allowance() -> int:
    """Return how many bytes one file may fetch ahead."""
    return min(_MOST_AHEAD, _ALL_AHEAD // max(1, len(_open_files)))


class _Run:
    """Small reads that lie close together. Threads may shuffle them a little."""

    def __init__(self, start: int) -> None:
        self._end, self._count, self._covered = start, 0, 0

    def is_continued_at(self, offset: int) -> bool:
        return -_MOST_AHEAD <= offset - self._end <= LONGEST_SKIP

    def extend(self, offset: int, size: int) -> int:
        """Add a read, and return how far beyond it it is worth fetching."""
        self._count += 1
        self._covered += size + max(0, offset - self._end)
        self._end = max(self._end, offset + size)
        if self._count <= _RUN:
            return _LEAST_AHEAD
        return max(_LEAST_AHEAD, self._covered // _RUN)


class RangedFile(OpenFile):
    """A file that `fetch` reads by range. `head` is its start, if that is known already.

    Attributes:
        read_prefetched: fills what it can of a buffer from an offset, and returns the rest.
    """

    is_random_access = True

    def __init__(
        self,
        url: str,
        size: int,
        fetch: Fetch,
        *,
        head: bytes = b"",
        release: Callable[[], object] = lambda: None,
    ) -> None:
        self.size = size
        self._url, self._fetch, self._head = url, fetch, head
        self.read_prefetched: Callable[[memoryview, int], tuple[memoryview, int]] | None = None
        self._lock = threading.Lock()
        self._run = _Run(0)
        self._kept: deque[tuple[int, Bytes]] = deque()
        self._release = weakref.finalize(self, release)
        self._release.atexit = False  # Background work may still be reading at exit.
        _open_files.add(self)

    def close(self) -> None:
        _open_files.discard(self)
        self._kept = deque()
        with reporting("close", self._url):
            self._release()

    def extent(self, offset: int, size: int) -> Extent:
        return Extent(self, offset)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        if not self._release.alive:
            name = name_of(self._url)
            raise UsageError("the checkpoint is closed; read its tensors first", path=name)
        if read_prefetched := self.read_prefetched:
            buffer, offset = read_prefetched(buffer, offset)
        with self._lock:
            buffer, offset = self._read_nearby(buffer, offset)

        def read_piece(start: int) -> None:
            piece = buffer[start : start + _LARGEST_REQUEST]
            piece[:] = self.fetch(offset + start, len(piece))

        if len(buffer) > _LARGEST_REQUEST:
            for_each(read_piece, range(0, len(buffer), _LARGEST_REQUEST))
        elif buffer:
            read_piece(0)

    def _read_nearby(self, buffer: memoryview, offset: int) -> tuple[memoryview, int]:
        """Serve what is kept, and what is worth keeping. The rest is returned."""
        if not buffer:
            return buffer, offset
        if len(buffer) >= _SMALL or not self._run.is_continued_at(offset):
            self._run = _Run(offset)
        allowance = _allowance()
        ahead = min(self._run.extend(offset, len(buffer)), allowance)
        if not self._head and offset + len(buffer) <= HEAD:
            self._head = bytes(self.fetch(0, min(HEAD, self.size)))
        if offset == 0 and len(self._head) < len(buffer) <= allowance:
            # A header, which detection, the reader and validation may each ask for.
            self._head += self.fetch(len(self._head), len(buffer) - len(self._head))
        while buffer and (known := self._known(offset)[: len(buffer)]):
            buffer[: len(known)] = known
            buffer, offset = buffer[len(known) :], offset + len(known)
        if not buffer or ahead < len(buffer):
            return buffer, offset
        left_in_file = max(0, self.size - offset - len(buffer))
        data = self.fetch(offset, len(buffer) + min(ahead, left_in_file))
        buffer[:] = memoryview(data)[: len(buffer)]
        self._keep(offset, data, 2 * allowance)
        return buffer[:0], offset

    def _keep(self, offset: int, data: Bytes, most_bytes: int) -> None:
        """Remember a response, and forget the oldest ones."""
        self._kept.appendleft((offset, data))
        while len(self._kept) > 4 * _RUN or sum(len(kept) for _, kept in self._kept) > most_bytes:
            self._kept.pop()

    def _known(self, offset: int) -> memoryview:
        """Return the bytes from an offset on that need no request."""
        for start, data in (*self._kept, (0, self._head)):
            if start <= offset < start + len(data):
                return memoryview(data)[offset - start :]
        return memoryview(b"")

    def fetch(self, offset: int, size: int) -> Bytes:
        """Fetch these bytes, asking again if the line drops."""
        with reporting("read", self._url):
            for _ in range(_ATTEMPTS):
                data = self._fetch(offset, offset + size)
                if len(data) == size:
                    return data
            raise OSError(
                errno.EIO, f"asked for {size:,} bytes at {offset:,}, and got {len(data):,}"
            )
