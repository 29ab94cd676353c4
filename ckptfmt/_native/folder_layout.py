"""Which pieces a folder's manifest puts in which shard. Nothing here reads a file."""

from collections import defaultdict
from collections.abc import Iterator
from math import prod

from ckptfmt._model import limits
from ckptfmt._model.dtypes import DType
from ckptfmt._model.errors import InvalidFileError, quote_names
from ckptfmt._model.pieces import Cell, Grid
from ckptfmt._model.strides import Shape
from ckptfmt._native import schema, unpacking
from ckptfmt._native.packing import stand_in

# No piece's entry and digest take less of its shard's header.
_LEAST_HEADER_BYTES = 64


class Layout:
    """The pieces of a folder's tensors, checked against each other.

    It takes time and memory in proportion to the manifest, however many pieces that implies.

    Attributes:
        forms: each tensor's dtype and shape.
        cut_as: each tensor's dtype as it is cut.
        grids: each tensor's grid.
    """

    def __init__(self, manifest: schema.Manifest) -> None:
        self._manifest = manifest
        self._grids = [_grid(entry, len(manifest.shards)) for entry in manifest.grids]
        self.forms: list[tuple[DType, Shape]] = []
        self.cut_as: list[DType] = []
        self.grids: list[Grid] = []
        # Each tensor's shards, in the order of its grid's cells.
        self._shard_numbers: list[tuple[int, ...]] = []
        # The tensors of each grid.
        self._users: dict[int, list[int]] = defaultdict(list)
        for entry in manifest.tensors:
            self._add(entry)
        self._check_sizes()
        self._cells: list[list[tuple[int, Cell]]] = [[] for _ in manifest.shards]
        for grid in self._users:
            cells = self._grids[grid].cells()
            for shard, cell in zip(manifest.grids[grid].shards, cells, strict=True):
                self._cells[shard].append((grid, cell))
        idle = [
            shard.name for number, shard in enumerate(manifest.shards) if not self._cells[number]
        ]
        if idle:
            raise InvalidFileError(
                f"no tensor has a piece in {quote_names(idle)}", rule="shard-match"
            )

    def shard_of(self, tensor: int, cell: Cell) -> int:
        """Return the number of the shard that has one piece of a tensor."""
        return self._shard_numbers[tensor][self.grids[tensor].number(cell)]

    def pieces_in(self, shard: int) -> Iterator[tuple[int, Shape]]:
        """Yield each tensor that has a piece in a shard, with that piece's shape."""
        for grid, cell in self._cells[shard]:
            shape = self._grids[grid].box(cell).shape
            for tensor in self._users[grid]:
                yield tensor, shape

    def _add(self, entry: schema.TensorEntry) -> None:
        dtype, shape = unpacking.form_of(entry)
        cut_as, cut_shape = (dtype, shape) if dtype.bits >= 8 else stand_in(dtype, shape)
        grid = entry.grid
        fits = grid is not None and grid < len(self._grids) and self._grids[grid].shape == cut_shape
        if grid is None or not fits or entry.xxh3 or entry.copies:
            raise InvalidFileError(
                f"tensor {entry.key!r} must have a grid of its shape, and no digests or copies",
                rule="tensor-grid",
            )
        self._users[grid].append(len(self.forms))
        self.forms.append((dtype, shape))
        self.cut_as.append(cut_as)
        self.grids.append(self._grids[grid])
        self._shard_numbers.append(self._manifest.grids[grid].shards)

    def _check_sizes(self) -> None:
        """Raise if the shards are too small for the tensors, before anything is allocated."""
        needed = sum(dtype.nbytes(shape) for dtype, shape in self.forms)
        needed += _LEAST_HEADER_BYTES * sum(map(len, self._shard_numbers))
        available = sum(shard.size for shard in self._manifest.shards)
        if needed > available:
            raise InvalidFileError(
                f"the tensors take at least {needed:,} bytes, and the shards have {available:,}",
                rule="shard-match",
            )


def _grid(entry: schema.GridEntry, shard_count: int) -> Grid:
    """Check an entry of the manifest, and return its grid."""
    is_sound = (
        len(entry.lengths) <= limits.RANK
        and prod(map(len, entry.lengths)) == len(entry.shards) == len(set(entry.shards))
        and all(shard < shard_count for shard in entry.shards)
        and all(length > 0 for axis in entry.lengths for length in axis)
    )
    if not is_sound:
        raise InvalidFileError(
            f"a grid must have at most {limits.RANK} axes, positive lengths, and a shard of its "
            "own for each piece",
            rule="tensor-grid",
        )
    return Grid(entry.lengths)
