"""Resizing a grid, as torch's `interpolate` does without aligned corners or antialiasing."""

from typing import Literal

import numpy as np

from ckptfmt._model.dtypes import Array

Mode = Literal["bicubic", "bilinear"]
# The slope of the cubic kernel at a distance of 1, in both torch and ONNX.
_SLOPE = -0.75


def resized(grid: Array, size: tuple[int, int], mode: Mode) -> Array:
    """Return a grid of shape (height, width, channels) with another height and width."""
    rows, columns = (_shares(old, new, mode) for old, new in zip(grid.shape, size, strict=False))
    return np.asarray(columns @ np.tensordot(rows, grid, 1))


def _shares(old: int, new: int, mode: Mode) -> Array:
    """Return the share of each old position in each new one, along one axis."""
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    neighbours = np.floor(centres).astype(int) + np.arange(-1, 3)
    distances = np.abs(neighbours - centres)
    if mode == "bilinear":
        kernel = np.maximum(1 - distances, 0)
    else:
        near = np.polyval([_SLOPE + 2, -_SLOPE - 3, 0, 1], distances)
        kernel = np.where(distances <= 1, near, _SLOPE * np.polyval([1, -5, 8, -4], distances))
    shares = np.zeros((new, old))
    # A neighbour beyond the edge stands for the one at the edge.
    np.add.at(shares, (np.arange(new)[:, None], neighbours.clip(0, old - 1)), kernel)
    return shares
