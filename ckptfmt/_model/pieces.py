"""A tensor that lies in several pieces."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate, pairwise, product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ckptfmt._model.blob import CHUNK, Blob, Extent, Generated, allocate, next_chunk
from ckptfmt._model.dtypes import Array
from ckptfmt._model.errors import UnsupportedError
from ckptfmt._model.strides import Shape, c_strides, element_type, strided

# A piece's number along each axis.
Cell = tuple[int, ...]

_MOST_CHUNKS = 8


class Box(NamedTuple):
    """The elements of a tensor from one corner on."""

    corner: Shape
    shape: Shape

    @classmethod
    def whole(cls, shape: Shape) -> "Box":
        """Return the box that covers a tensor of this shape."""
        return cls((0,) * len(shape), shape)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(at, at + length) for at, length in zip(*self, strict=True))

    def intersection(self, outer: "Box") -> "Box":
        """Return its intersection with another box, counted from that one's corner."""
        corner, shape = [], []
        for at, length, start, extent in zip(*self, *outer, strict=True):
            corner.append(max(at - start, 0))
            shape.append(min(at + length - start, extent) - corner[-1])
        return Box(tuple(corner), tuple(shape))

    def offset_in(self, shape: Shape) -> int:
        """Return how many elements come before its corner, in a tensor of this shape."""
        return sum(at * stride for at, stride in zip(self.corner, c_strides(shape), strict=True))


@dataclass(frozen=True)
class Grid:
    """Cuts that go right through a tensor, so that no pieces overlap or leave a gap.

    Attributes:
        lengths: for each axis, the lengths of the pieces along it.
    """

    lengths: tuple[Shape, ...]

    @classmethod
    def around(cls, shape: Shape, boxes: Sequence[Box]) -> "Grid":
        """Return the fewest cuts that include the edges of all the boxes."""
        edges = [{0, length} for length in shape]
        for box in boxes:
            for axis_edges, at, length in zip(edges, *box, strict=True):
                axis_edges.update((at, at + length))
        return cls(tuple(map(_lengths_between, edges)))

    @classmethod
    def in_runs(cls, shape: Shape, most: int) -> "Grid":
        """Return cuts into pieces of at most this many elements, each one run of the tensor."""
        if prod(shape) <= most:
            return cls(tuple((length,) if length else () for length in shape))
        lengths = []
        for length, stride in zip(shape, c_strides(shape), strict=True):
            step = max(1, most // stride)
            count, rest = divmod(length, step)
            pieces = (step,) * count
            lengths.append((*pieces, rest) if rest else pieces)
        return cls(tuple(lengths))

    @cached_property
    def _edges(self) -> list[Shape]:
        return [(0, *accumulate(lengths)) for lengths in self.lengths]

    @cached_property
    def shape(self) -> Shape:
        return tuple(edges[-1] for edges in self._edges)

    @cached_property
    def counts(self) -> Shape:
        """The number of pieces along each axis."""
        return tuple(map(len, self.lengths))

    @cached_property
    def has_runs(self) -> bool:
        """Whether each piece is one run of the tensor."""
        cut = [axis for axis, count in enumerate(self.counts) if count > 1]
        return not cut or self.counts[: cut[-1]] == self.shape[: cut[-1]]

    @cached_property
    def only_cell(self) -> Cell | None:
        """The cell of a tensor that is in one piece, as most are."""
        return (0,) * len(self.counts) if prod(self.counts) == 1 else None

    def number(self, cell: Cell) -> int:
        """Return a cell's place in row-major order."""
        number = 0
        for index, count in zip(cell, self.counts, strict=True):
            number = number * count + index
        return number

    def box(self, cell: Cell) -> Box:
        """Return the elements that a cell holds."""
        if cell == self.only_cell:
            return Box(cell, self.shape)
        corner = tuple(edges[index] for edges, index in zip(self._edges, cell, strict=True))
        shape = tuple(lengths[index] for lengths, index in zip(self.lengths, cell, strict=True))
        return Box(corner, shape)

    def spans(self, box: Box) -> list[range]:
        """Return, for each axis, the pieces that a box reaches into."""
        return [
            range(bisect_right(edges, at) - 1, bisect_left(edges, at + length))
            for edges, at, length in zip(self._edges, *box, strict=True)
        ]

    def cells(self, box: Box | None = None) -> Iterator[Cell]:
        """Yield all the cells, or those that a box reaches into, in row-major order."""
        return product(*(map(range, self.counts) if box is None else self.spans(box)))


class Tiled(Blob):
    """A tensor's bytes, put together from pieces that are fetched only when they are needed."""

    __slots__ = ("_is_random_access", "_piece", "grid", "itemsize")
    has_seams = True

    def __init__(
        self, grid: Grid, itemsize: int, piece: Callable[[Cell], Blob], *, is_random_access: bool
    ) -> None:
        self.grid, self.itemsize, self._piece = grid, itemsize, piece
        self._is_random_access = is_random_access
        self.size = prod(grid.shape) * itemsize

    @property
    def is_random_access(self) -> bool:
        return self._is_random_access

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self._fill(buffer, offset, self._piece)

    def chunks(self) -> Iterator[memoryview]:
        if (cell := self.grid.only_cell) is not None:
            return self._piece(cell).chunks()
        return self._joined_chunks()

    def _joined_chunks(self) -> Iterator[memoryview]:
        @cache
        def cursor(cell: Cell) -> Blob:
            # A piece's chunks don't line up with the tensor's, and none is to be read twice.
            piece = self._piece(cell)
            return Generated(piece.size, piece.chunks)

        # Each piece side by side would hold a chunk. Too many are read again for each block.
        is_wide = not self.grid.has_runs and prod(self.grid.counts[1:]) > _MOST_CHUNKS
        step = CHUNK * (_MOST_CHUNKS if is_wide else 1)
        for offset in range(0, self.size, step):
            block = allocate(min(step, self.size - offset))
            self._fill(block, offset, self._piece if is_wide else cursor)
            yield from (block[at : at + CHUNK] for at in range(0, len(block), CHUNK))

    def boundary_after(self, offset: int) -> int:
        if not self.grid.has_runs or not self.is_random_access:
            return self.size
        _, start, end = self._run_at(offset)
        return min(start + next_chunk(offset - start), end)

    def extent(self, offset: int, size: int) -> Extent | None:
        if not self.grid.has_runs:
            return None
        cell, start, end = self._run_at(offset)
        return self._piece(cell).extent(offset - start, size) if offset + size <= end else None

    def cropped(self, box: Box) -> Blob:
        """Return the bytes of a box, for which no other piece is touched."""
        spans = self.grid.spans(box)
        inner = [self.grid.box(cell).intersection(box) for cell in self.grid.cells(box)]

        def piece(inner_cell: Cell) -> Blob:
            cell = tuple(span[index] for span, index in zip(spans, inner_cell, strict=True))
            outer = self.grid.box(cell)
            return crop(self._piece(cell), self.itemsize, outer.shape, box.intersection(outer))

        grid = Grid.around(box.shape, inner)
        # Only whole rows of a piece are a plain window of it.
        pieces = map(self.grid.box, self.grid.cells(box))
        has_rows = all(box.intersection(outer).shape[1:] == outer.shape[1:] for outer in pieces)
        return Tiled(
            grid, self.itemsize, piece, is_random_access=self.is_random_access and has_rows
        )

    def _run_at(self, offset: int) -> tuple[Cell, int, int]:
        """Return the piece that a byte is in, and where that starts and ends."""
        if (cell := self.grid.only_cell) is not None:
            return cell, 0, self.size
        element = _position(self.grid.shape, offset // self.itemsize)
        cell = next(self.grid.cells(Box(element, (1,) * len(element))))
        box = self.grid.box(cell)
        start = box.offset_in(self.grid.shape) * self.itemsize
        return cell, start, start + prod(box.shape) * self.itemsize

    def _fill(self, buffer: memoryview, offset: int, piece: Callable[[Cell], Blob]) -> None:
        if not self.grid.has_runs:
            self._interleave(buffer, offset, piece)
            return
        while buffer:
            cell, start, end = self._run_at(offset)
            piece(cell).read_into(buffer[: end - offset], offset - start)
            buffer, offset = buffer[end - offset :], end

    def _interleave(self, buffer: memoryview, offset: int, piece: Callable[[Cell], Blob]) -> None:
        """Fill the buffer from pieces that lie side by side."""
        first, skipped = divmod(offset, self.itemsize)
        if skipped or len(buffer) % self.itemsize:
            whole = allocate(-(-(skipped + len(buffer)) // self.itemsize) * self.itemsize)
            self._interleave(whole, offset - skipped, piece)
            buffer[:] = whole[skipped : skipped + len(buffer)]
            return
        elements = np.frombuffer(buffer, element_type(self.itemsize))
        for run in _boxes_of_run(self.grid.shape, first, first + len(elements)):
            block = elements[run.offset_in(self.grid.shape) - first :][: prod(run.shape)]
            for cell in self.grid.cells(run):
                # What a run of the tensor shares with a piece is a run of that piece.
                box = self.grid.box(cell)
                start = run.intersection(box).offset_in(box.shape) * self.itemsize
                shared: Any = (*box.intersection(run).slices, ...)
                _copy(piece(cell), start, block.reshape(run.shape)[shared])


class Part(Blob):
    """The bytes of a tensor of which this process has only one box.

    Attributes:
        is_unique: False if some processes hold none of it, and so may have another of its name.
    """

    def __init__(self, size: int, box: Box, local: Blob, *, is_unique: bool) -> None:
        self.size, self.box, self.local, self.is_unique = size, box, local, is_unique

    def read_into(self, buffer: memoryview, offset: int) -> None:
        if self.local.size != self.size:
            raise UnsupportedError("this needs all the values of a tensor that is sharded")
        self.local.read_into(buffer, offset)


def held_part(blob: Blob) -> Blob:
    """Return as much of a blob as this process has."""
    return blob.local if type(blob) is Part else blob


def crop(blob: Blob, itemsize: int, shape: Shape, box: Box) -> Blob:
    """Return the bytes of a box within a tensor."""
    if box.shape == shape or 0 in box.shape:
        return blob.window(0, prod(box.shape) * itemsize)
    if type(blob) is Tiled and (blob.grid.shape, blob.itemsize) == (shape, itemsize):
        return blob.cropped(box)
    return strided(blob, itemsize, box.offset_in(shape), box.shape, c_strides(shape))


def _lengths_between(edges: set[int]) -> Shape:
    return tuple(end - start for start, end in pairwise(sorted(edges)))


def _copy(piece: Blob, start: int, target: Array) -> None:
    """Fill an array, which may be strided, with a piece's bytes from `start` on."""
    if target.flags.c_contiguous:
        piece.read_into(target.reshape(-1).view(np.uint8).data, start)
    else:
        data = np.frombuffer(piece.read(start, target.nbytes), np.uint8)
        target[...] = data.view(target.dtype).reshape(target.shape)


def _position(shape: Shape, element: int) -> Shape:
    """Return the index of an element, given its place in C order."""
    return tuple(element // n % length for n, length in zip(c_strides(shape), shape, strict=True))


def _boxes_of_run(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """Yield the few boxes that make up these elements of a tensor, each as large as can be."""
    strides = c_strides(shape)
    while start < stop:
        axis = next(a for a, n in enumerate(strides) if not start % n and n <= stop - start)
        corner = _position(shape, start)
        count = min((stop - start) // strides[axis], shape[axis] - corner[axis])
        yield Box(corner, (*(1,) * axis, count, *shape[axis + 1 :]))
        start += count * strides[axis]
