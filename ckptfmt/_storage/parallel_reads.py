"""Reading many tensors at once, on all the cores."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import partial
from typing import NamedTuple

from ckptfmt._model.blob import CHUNK, Blob, Extent, copy
from ckptfmt._model.tensor import Tensor
from ckptfmt._storage.checksums import digest
from ckptfmt._storage.leases import Lease, Leases
from ckptfmt._storage.threads import for_each, worker_count

# A thread reads this much in a row, or the system would not see that it is to read ahead.
_STRETCH = 16 * CHUNK
# Neighbours in a file are mapped together, since each change of a map interrupts all the cores.
_MOST_MAPPED, _LONGEST_GAP = 8 * CHUNK, 2**16
# Fewer bytes are quicker to read than to map.
_WORTH_A_MAP = 2**17

# A blob, and the buffer for its bytes; None if they are only to be checked.
_Job = tuple[Blob, memoryview | None]


class _Span(NamedTuple):
    """A part of a job."""

    blob: Blob
    start: int
    size: int
    buffer: memoryview | None


class _Group:
    """Spans that lie one after the other in a file, from `start` to `end`."""

    def __init__(self, span: _Span, extent: Extent) -> None:
        self.file, self.start, self.end = extent.file, extent.offset, extent.offset + span.size
        self.members = [(span, extent)]

    def takes(self, span: _Span, extent: Extent) -> bool:
        """Add a span if it comes next in the file, and return whether it does."""
        is_next = extent.file is self.file and 0 <= extent.offset - self.end <= _LONGEST_GAP
        if not is_next or self.end - self.start >= _MOST_MAPPED:
            return False
        self.members.append((span, extent))
        self.end = extent.offset + span.size
        return True


def read_through(tensors: Iterable[Tensor]) -> None:
    """Raise now whatever reading these tensors would raise later."""
    with closing(Reader()) as reader:
        reader.check(tensors)


def read_all(jobs: Iterable[tuple[Blob, memoryview]]) -> None:
    """Fill each buffer with its blob's bytes."""
    with closing(Reader()) as reader:
        reader.fill(jobs)


class Reader:
    """Reads blobs, and holds off the writers of their files, where it can, until it is closed.

    Bytes that it has checked in such a file can't change, and are not hashed again.
    """

    def __init__(self) -> None:
        self._leases = Leases()
        self._checked: set[Extent] = set()

    def check(self, tensors: Iterable[Tensor]) -> None:
        """Raise now whatever reading these tensors would raise later."""
        blobs = dict.fromkeys(tensor._blob for tensor in tensors)
        for_each(self._read_stretch, _stretches([(blob, None) for blob in blobs]))

    def fill(self, jobs: Iterable[tuple[Blob, memoryview]]) -> None:
        """Fill each buffer with its blob's bytes."""
        for_each(self._read_stretch, _stretches(list(jobs)))

    def close(self) -> None:
        self._checked.clear()
        self._leases.close()

    def _read_stretch(self, spans: list[_Span]) -> None:
        group: _Group | None = None
        for span in spans:
            extent = span.blob.extent(span.start, span.size)
            if extent is None:
                _read_unmapped(span)
            elif group is None or not group.takes(span, extent):
                if group is not None:
                    self._read_group(group)
                group = _Group(span, extent)
        if group is not None:
            self._read_group(group)

    def _read_group(self, group: _Group) -> None:
        size = group.end - group.start
        lease = self._leases.on(group.file) if size >= _WORTH_A_MAP else None
        if lease is not None and lease.use(group.start, size, partial(self._take, lease, group)):
            self._checked.update(extent for _, extent in group.members)
            return
        for span, _ in group.members:
            _read_unmapped(span)

    def _take(self, lease: Lease, group: _Group, mapped: memoryview) -> bool:
        """Check a group's bytes where they lie, and copy them. Return whether all went well."""
        for span, extent in group.members:
            start = extent.offset - group.start
            data = mapped[start : start + span.size]
            needs_check = extent.digest is not None and extent not in self._checked
            if needs_check and not (lease.holds() and digest(data) == extent.digest):
                return False
            if span.buffer is not None:
                if not lease.holds():
                    return False
                copy(data, span.buffer)
        return True


def _read_unmapped(span: _Span) -> None:
    if span.buffer is None:
        span.blob.check(span.start, span.size)
    else:
        span.blob.read_into(span.buffer, span.start)


def _stretches(jobs: list[_Job]) -> Iterator[list[_Span]]:
    """Yield each thread's next spans: fewer towards the end, so that all finish together."""
    left, shares = sum(blob.size for blob, _ in jobs), 2 * worker_count()
    stretch: list[_Span] = []
    size = 0
    for blob, buffer in jobs:
        start = 0
        while start < blob.size:
            end = blob.boundary_after(start)
            part = None if buffer is None else buffer[start:end]
            stretch.append(_Span(blob, start, end - start, part))
            size, start = size + end - start, end
            if size >= min(_STRETCH, left // shares):
                yield stretch
                stretch, left, size = [], left - size, 0
    yield stretch
