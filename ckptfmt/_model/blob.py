"""Runs of bytes that are fetched on demand: what every tensor is made of."""

import threading
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from ckptfmt._model.dtypes import Array
from ckptfmt._model.errors import InvalidFileError

CHUNK = 4 * 2**20

Bytes = bytes | bytearray | memoryview


def allocate(size: int) -> memoryview:
    """Return a writable buffer that, unlike a bytearray, is not cleared first."""
    return np.empty(size, np.uint8).data


def bytes_of(array: Array) -> memoryview:
    """Return an array's elements in C order, without a copy if they already lie that way."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def copy(source: memoryview, target: memoryview) -> None:
    # NumPy lets other threads run while it copies; memoryview does not.
    np.copyto(np.asarray(target), np.asarray(source))


def next_chunk(offset: int) -> int:
    """Return where the chunk after this offset's begins."""
    return offset - offset % CHUNK + CHUNK


class Extent(NamedTuple):
    """Where some bytes lie, just as they are, in a file.

    Attributes:
        digest: the one that they must have, if they have one.
    """

    file: "Blob"
    offset: int
    digest: str | None = None


class Blob(ABC):
    """A known number of bytes. Reading is safe from several threads."""

    __slots__ = ("size",)
    size: int

    @property
    def is_random_access(self) -> bool:
        """Whether reads in any order, and so from several threads, are as cheap as in turn."""
        return False

    @property
    def has_seams(self) -> bool:
        """Whether it matters where a read begins, as it does with a checksum for each chunk."""
        return False

    def boundary_after(self, offset: int) -> int:
        """Return where a read from here should stop, so that the next repeats none of its work."""
        return min(next_chunk(offset), self.size) if self.is_random_access else self.size

    def extent(self, offset: int, size: int) -> Extent | None:
        """Return where these bytes lie, if they can be taken straight from a file."""
        return None

    @abstractmethod
    def read_into(self, buffer: memoryview, offset: int) -> None:
        """Fill the buffer with the bytes from `offset` on, checked if there is a checksum."""

    def read(self, offset: int = 0, size: int | None = None) -> memoryview:
        """Return some or all of the bytes, which the caller must not change."""
        buffer = allocate(self.size - offset if size is None else size)
        self.read_into(buffer, offset)
        return buffer

    def check(self, offset: int, size: int) -> None:
        """Raise whatever reading these bytes would raise."""
        if size == self.size > CHUNK:
            for _ in self.chunks():
                pass
            return
        for start in range(offset, offset + size, CHUNK):
            self.read(start, min(CHUNK, offset + size - start))

    def tobytes(self) -> bytes:
        return bytes(self.read())

    def chunks(self) -> Iterator[memoryview]:
        """Yield all the bytes, CHUNK at a time.

        A checksum that covers the whole blob may fail as late as the last chunk.
        """
        for offset in range(0, self.size, CHUNK):
            yield self.read(offset, min(CHUNK, self.size - offset))

    def window(self, offset: int, size: int) -> "Blob":
        """Return a part of the bytes, unread."""
        if offset < 0 or size < 0 or offset + size > self.size:
            raise InvalidFileError(
                f"bytes {offset} to {offset + size} are needed, but there are only {self.size}; "
                "the file is cut short or damaged"
            )
        return self if size == self.size else _Window(self, offset, size)

    def __reduce__(self) -> tuple[type["Blob"], tuple[bytes]]:
        # A deep copy or a pickle holds the bytes themselves, and so outlives an open file.
        return InMemory, (self.tobytes(),)


class _Window(Blob):
    """A part of another blob."""

    __slots__ = ("_offset", "_whole")

    def __init__(self, whole: Blob, offset: int, size: int) -> None:
        self._whole, self._offset, self.size = whole, offset, size

    @property
    def is_random_access(self) -> bool:
        return self._whole.is_random_access

    def boundary_after(self, offset: int) -> int:
        if not self._whole.has_seams:
            return super().boundary_after(offset)
        return min(self._whole.boundary_after(self._offset + offset) - self._offset, self.size)

    @property
    def has_seams(self) -> bool:
        return self._whole.has_seams

    def extent(self, offset: int, size: int) -> Extent | None:
        return self._whole.extent(self._offset + offset, size)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self._whole.read_into(buffer, self._offset + offset)

    def check(self, offset: int, size: int) -> None:
        self._whole.check(self._offset + offset, size)

    def read(self, offset: int = 0, size: int | None = None) -> memoryview:
        return self._whole.read(self._offset + offset, self.size - offset if size is None else size)


class InMemory(Blob):
    """Bytes, or the memory of an array in C order."""

    __slots__ = ("_data",)
    is_random_access = True

    def __init__(self, data: Bytes | Array) -> None:
        self._data = data
        self.size = data.nbytes if isinstance(data, np.ndarray) else len(data)

    def tobytes(self) -> bytes:
        return self._data.tobytes() if isinstance(self._data, np.ndarray) else bytes(self._data)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        copy(self.read(offset, len(buffer)), buffer)

    def read(self, offset: int = 0, size: int | None = None) -> memoryview:
        data = self._data
        view = bytes_of(data) if isinstance(data, np.ndarray) else memoryview(data)
        return view[offset : None if size is None else offset + size].toreadonly()


class Joined(Blob):
    """Several blobs, end to end."""

    def __init__(self, parts: Sequence[Blob]) -> None:
        self._parts = parts
        self._starts = [0, *accumulate(part.size for part in parts)]
        self.size = self._starts[-1]

    def read_into(self, buffer: memoryview, offset: int) -> None:
        index = bisect_right(self._starts, offset) - 1
        while buffer:
            part, within = self._parts[index], offset - self._starts[index]
            count = min(len(buffer), part.size - within)
            part.read_into(buffer[:count], within)
            buffer, offset, index = buffer[count:], offset + count, index + 1


class Generated(Blob):
    """Bytes that come out of a generator, in pieces of any size.

    Reads that move forward share one run of the generator. The run and its current
    piece are dropped at the end, so a blob that was read through holds no memory.
    """

    def __init__(self, size: int, generate: Callable[[], Iterable[Bytes]]) -> None:
        self.size = size
        self._generate = generate
        self._lock = threading.Lock()
        self._rewind()

    def _rewind(self) -> None:
        self._run: Iterator[Bytes] | None = None
        self._piece, self._start = memoryview(b""), 0

    def read_into(self, buffer: memoryview, offset: int) -> None:
        if not buffer:
            return
        with self._lock:
            try:
                self._advance(buffer, offset)
            except BaseException:
                self._rewind()
                raise

    def _advance(self, buffer: memoryview, offset: int) -> None:
        """Run the generator until the buffer is full, from its start if it is past `offset`."""
        if self._run is None or offset < self._start:
            self._rewind()
            self._run = iter(self._generate())
        while buffer:
            available = self._piece[offset - self._start :][: len(buffer)]
            buffer[: len(available)] = available
            buffer, offset = buffer[len(available) :], offset + len(available)
            if buffer:
                self._start += len(self._piece)
                self._piece = memoryview(b"")  # Free one piece before making the next.
                piece = next(self._run, None)
                if piece is None:
                    raise InvalidFileError(f"data ends after {self._start} of {self.size} bytes")
                self._piece = memoryview(piece)
        if offset == self.size:
            if self._start + len(self._piece) > self.size or any(map(len, self._run)):
                raise InvalidFileError(f"data is longer than its stated {self.size} bytes")
            self._rewind()


def computed(size: int, compute: Callable[[], Array]) -> Blob:
    """Return the bytes of an array that is made when it is read, and not kept."""
    return Generated(size, lambda: [bytes_of(compute())])


def mapped(blob: Blob, size: int, convert: Callable[[memoryview], Array]) -> Blob:
    """Return a blob with a function applied to each chunk."""
    return Generated(size, lambda: (bytes_of(convert(chunk)) for chunk in blob.chunks()))
