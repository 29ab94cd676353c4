"""A tensor that was saved as boxes, which must cover it exactly."""

from collections.abc import Sequence
from math import prod

import numpy as np

from ckptfmt._model.blob import Blob
from ckptfmt._model.dtypes import Array
from ckptfmt._model.errors import InvalidFileError, UnsupportedError
from ckptfmt._model.pieces import Box, Cell, Grid, Tiled, crop
from ckptfmt._model.strides import Shape

# The boxes' edges cut a tensor into cells: one for each box, if the sharding is regular.
_CELLS_PER_BOX = 1024


def tiled(
    name: str, shape: Shape, itemsize: int, boxes: Sequence[Box], blobs: Sequence[Blob]
) -> Blob:
    """Return the bytes of a tensor, given those of each box. Errors call it by its `name`."""
    grid, box_numbers = _tiling(name, shape, boxes)
    if len(blobs) == 1:
        return blobs[0]

    def cell_data(cell: Cell) -> Blob:
        box, blob = boxes[box_numbers[cell]], blobs[box_numbers[cell]]
        return crop(blob, itemsize, box.shape, grid.box(cell).intersection(box))

    return Tiled(grid, itemsize, cell_data, is_random_access=False)


def _tiling(name: str, shape: Shape, boxes: Sequence[Box]) -> tuple[Grid, Array]:
    """Return the grid of the boxes' edges, and the number of the one box that has each cell."""

    def broken(how: str) -> InvalidFileError:
        return InvalidFileError(f"the chunks of {name!r}, {list(shape)}, {how}", tensor=name)

    if not all(_lies_inside(box, shape) for box in boxes):
        raise broken("reach outside it")
    grid = Grid.around(shape, boxes)
    if prod(grid.counts) > _CELLS_PER_BOX * max(1, len(boxes)):
        raise UnsupportedError(f"the chunks of {name!r} are too irregular to be checked")
    box_numbers = np.full(grid.counts, -1, np.int32)
    for number, box in enumerate(boxes):
        cells = tuple(slice(span.start, span.stop) for span in grid.spans(box))
        if (box_numbers[cells] >= 0).any():
            raise broken("overlap")
        box_numbers[cells] = number
    if missing := prod(shape) - sum(prod(box.shape) for box in boxes):
        raise broken(f"leave {missing:,} of its values out; not every rank saved its part")
    return grid, box_numbers


def _lies_inside(box: Box, shape: Shape) -> bool:
    if len(box.corner) != len(shape) or len(box.shape) != len(shape):
        return False
    return all(at + size <= length for at, size, length in zip(*box, shape, strict=True))
