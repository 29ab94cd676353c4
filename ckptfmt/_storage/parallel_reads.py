"""Reading many tensors at once, on all the cores."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing

from ckptfmt._model.blob import CHUNK, Blob, Extent, copy
from ckptfmt._model.tensor import Tensor
from ckptfmt._storage.checksums import digest
from ckptfmt._storage.leases import Leases
from ckptfmt._storage.threads import for_each, worker_count

# A thread reads this much in a row, or the system would not see that it is to read ahead.
_STRETCH = 16 * CHUNK
# Fewer bytes are quicker to read than to map.
_WORTH_A_MAP = 2**17

# A blob's number, and where a part of it starts and ends.
_Span = tuple[int, int, int]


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
        self._checked: set[tuple[Extent, int]] = set()

    def check(self, tensors: Iterable[Tensor]) -> None:
        """Raise now whatever reading these tensors would raise later."""
        blobs = list(dict.fromkeys(tensor._blob for tensor in tensors))

        def check_span(number: int, start: int, end: int) -> None:
            if not self._read_mapped(blobs[number], start, end - start, None):
                blobs[number].check(start, end - start)

        _for_spans(blobs, check_span)

    def fill(self, jobs: Iterable[tuple[Blob, memoryview]]) -> None:
        """Fill each buffer with its blob's bytes."""
        listed = list(jobs)

        def fill_span(number: int, start: int, end: int) -> None:
            blob, buffer = listed[number]
            if not self._read_mapped(blob, start, end - start, buffer[start:end]):
                blob.read_into(buffer[start:end], start)

        _for_spans([blob for blob, _ in listed], fill_span)

    def close(self) -> None:
        self._checked.clear()
        self._leases.close()

    def _read_mapped(self, blob: Blob, offset: int, size: int, buffer: memoryview | None) -> bool:
        """Check bytes where they lie, and copy them if there is a buffer. False if that failed."""
        extent = blob.extent(offset, size) if size >= _WORTH_A_MAP else None
        lease = None if extent is None else self._leases.on(extent.file)
        if extent is None or lease is None:
            return False
        needs_check = extent.digest is not None and (extent, size) not in self._checked

        def take(data: memoryview) -> bool:
            if needs_check and digest(data) != extent.digest:
                return False
            if buffer is not None:
                copy(data, buffer)
            return True

        if not lease.use(extent.offset, size, take):
            return False
        self._checked.add((extent, size))
        return True


def _for_spans(blobs: Sequence[Blob], work: Callable[[int, int, int], None]) -> None:
    """Do the work for every span of every blob, on several threads."""

    def run(stretch: list[_Span]) -> None:
        for span in stretch:
            work(*span)

    for_each(run, _stretches(blobs))


def _stretches(blobs: Sequence[Blob]) -> Iterator[list[_Span]]:
    """Yield each thread's next spans: fewer towards the end, so that all finish together."""
    left, shares = sum(blob.size for blob in blobs), 2 * worker_count()
    stretch: list[_Span] = []
    size = 0
    for number, blob in enumerate(blobs):
        start = 0
        while start < blob.size:
            end = blob.boundary_after(start)
            stretch.append((number, start, end))
            size, start = size + end - start, end
            if size >= min(_STRETCH, left // shares):
                yield stretch
                stretch, left, size = [], left - size, 0
    yield stretch
