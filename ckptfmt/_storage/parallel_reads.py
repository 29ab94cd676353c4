"""Reading many tensors at once, on all the cores."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from ckptfmt._model.blob import CHUNK, Blob
from ckptfmt._model.tensor import Tensor
from ckptfmt._storage.threads import for_each, worker_count

# A thread reads this much in a row, or the system would not see that it is to read ahead.
_STRETCH = 16 * CHUNK

# A blob's number, and where a part of it starts and ends.
_Span = tuple[int, int, int]


def read_through(tensors: Iterable[Tensor]) -> None:
    """Raise now whatever reading these tensors would raise later."""
    blobs = list(dict.fromkeys(tensor._blob for tensor in tensors))
    _for_spans(blobs, lambda number, start, end: blobs[number].check(start, end - start))


def read_all(jobs: Iterable[tuple[Blob, memoryview]]) -> None:
    """Fill each buffer with its blob's bytes."""
    listed = list(jobs)

    def read(number: int, start: int, end: int) -> None:
        blob, buffer = listed[number]
        blob.read_into(buffer[start:end], start)

    _for_spans([blob for blob, _ in listed], read)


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
