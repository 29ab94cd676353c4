"""Fetching what is about to be read from URLs: in few requests, of which several are in flight."""

import _thread
import threading
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain

from ckptfmt._model.blob import CHUNK, Blob, Bytes, copy
from ckptfmt._storage.stores.ranges import LONGEST_SKIP, RangedFile
from ckptfmt._storage.threads import for_each, using_workers

_BLOCK = 4 * CHUNK
# As many as botocore has connections.
_IN_FLIGHT = 10

# Where some bytes start and end in a file.
_Span = tuple[int, int]


@contextmanager
def prefetching(blobs: Iterable[Blob]) -> Iterator[None]:
    """Fetch these blobs' remote bytes ahead of the reads of a block, which is to read each once.

    Bytes are kept until they are read. So reads in the files' order hold a few requests' worth,
    and those in any other order at most all of the blobs.
    """
    with using_workers(_IN_FLIGHT):
        blocks_of = {file: _blocks(file, spans) for file, spans in _spans_by_file(blobs).items()}
        in_order = list(chain.from_iterable(blocks_of.values()))
        for number, block in enumerate(in_order, 1):
            block.following = in_order[number : number + _IN_FLIGHT - 1]
        try:
            for file, blocks in blocks_of.items():
                file.read_prefetched = partial(_read, blocks)
            yield
        finally:
            for file in blocks_of:
                file.read_prefetched = None
            for block in in_order:
                block.forget()


class _Block:
    """The bytes of one request.

    Attributes:
        unread: how many of them are still to be read.
        following: the blocks that are fetched along with it.
    """

    def __init__(self, file: RangedFile, start: int) -> None:
        self._file, self.start, self.end = file, start, start
        self.unread = 0
        self.following: Sequence[_Block] = ()
        self._data: Bytes | None = None
        self._is_requested = False
        self._lock = threading.Lock()

    def take(self, buffer: memoryview, offset: int) -> bool:
        """Fill the buffer, unless the bytes have been read before or could not be fetched."""
        following, self.following = self.following, ()
        if following:
            for block in (self, *following):
                block._request()
        self._fetch()
        with self._lock:
            data, self.unread = self._data, self.unread - len(buffer)
            if self.unread <= 0:
                self._data = None
        if data is not None:
            copy(memoryview(data)[offset - self.start :][: len(buffer)], buffer)
        return data is not None

    def forget(self) -> None:
        self.unread, self._data, self.following = 0, None, ()

    def _request(self) -> None:
        if not self._is_requested:
            self._is_requested = True
            with suppress(RuntimeError):  # Out of threads: whoever reads it fetches it.
                _thread.start_new_thread(self._fetch, ())

    def _fetch(self) -> None:
        """Fetch the bytes, or wait for the thread that does."""
        with self._lock:
            if self._data is None and self.unread > 0:
                try:
                    self._data = self._file.fetch(self.start, self.end - self.start)
                except Exception:  # A read then asks for its own bytes, and may raise.
                    self.unread = 0


def _read(blocks: Sequence[_Block], buffer: memoryview, offset: int) -> tuple[memoryview, int]:
    """Fill as much of the buffer as the blocks can. The rest is returned."""
    while buffer:
        block = blocks[bisect_right(blocks, offset, key=lambda block: block.start) - 1]
        if not block.start <= offset < block.end:
            break
        part = buffer[: block.end - offset]
        if not block.take(part, offset):
            break
        buffer, offset = buffer[len(part) :], offset + len(part)
    return buffer, offset


def _spans_by_file(blobs: Iterable[Blob]) -> dict[RangedFile, list[_Span]]:
    """Return where the blobs lie, with the files in the order of their first blobs."""
    listed = list(blobs)
    shares = [defaultdict[RangedFile, list[_Span]](list) for _ in range(_IN_FLIGHT)]

    def locate(number: int) -> None:
        first, last = (len(listed) * n // _IN_FLIGHT for n in (number, number + 1))
        for blob in listed[first:last]:
            for file, span in _spans_of(blob):
                shares[number][file].append(span)

    # Finding a piece in a shard takes requests for the shard's header.
    for_each(locate, range(_IN_FLIGHT))
    spans: dict[RangedFile, list[_Span]] = defaultdict(list)
    for share in shares:
        for file, found in share.items():
            spans[file] += found
    return spans


def _spans_of(blob: Blob) -> Iterator[tuple[RangedFile, _Span]]:
    """Yield where a blob's bytes lie in remote files. Those that are computed lie nowhere."""
    start = 0
    while start < blob.size:
        end = blob.boundary_after(start)
        extent = blob.extent(start, end - start)
        if extent is not None and isinstance(extent.file, RangedFile):
            yield extent.file, (extent.offset, extent.offset + end - start)
        start = end


def _blocks(file: RangedFile, spans: list[_Span]) -> list[_Block]:
    """Join the spans that lie close together, and cut the long ones."""
    blocks: list[_Block] = []
    covered = 0
    for span_start, end in sorted(spans):
        while (start := max(span_start, covered)) < end:
            if not blocks or start - covered > LONGEST_SKIP or start - blocks[-1].start >= _BLOCK:
                blocks.append(_Block(file, start))
            block = blocks[-1]
            block.end = covered = min(end, block.start + _BLOCK)
            block.unread += covered - start
    return blocks
