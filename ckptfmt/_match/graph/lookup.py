"""Finding, among many tensors, those that begin or end with about a given number."""

from collections.abc import Iterable
from typing import Generic, TypeVar

import numpy as np

from ckptfmt._model.dtypes import Array
from ckptfmt._model.regularity import elements_at
from ckptfmt._model.tensor import Tensor

_Item = TypeVar("_Item")


def ends(tensor: Tensor) -> Array:
    """Return a tensor's first and last element, which no permutation of its axes moves."""
    return np.concatenate([elements_at(tensor, 0, 1), elements_at(tensor, tensor.size - 1, 1)])


class PointIndex(Generic[_Item]):
    """Items that each have a pair of numbers, sorted by the first."""

    def __init__(self, entries: Iterable[tuple[_Item, Array]]) -> None:
        listed = list(entries)
        points = np.array([point for _, point in listed]).reshape(-1, 2)
        order = np.argsort(points[:, 0], kind="stable")
        self._items = [listed[position][0] for position in order]
        self.is_empty = not listed
        self._firsts, self._seconds = points[order].T.copy()

    def near(self, points: Array, margins: Array) -> list[tuple[int, _Item]]:
        """Return the items within a margin of any of some points, each with that point's number."""
        points, margins = points.reshape(-1, 2), margins.reshape(-1, 2)
        with np.errstate(all="ignore"):
            starts = np.searchsorted(self._firsts, points[:, 0] - margins[:, 0])
            stops = np.searchsorted(self._firsts, points[:, 0] + margins[:, 0], "right")
            found = []
            for number in np.flatnonzero(stops > starts):
                misses = np.abs(self._seconds[starts[number] : stops[number]] - points[number, 1])
                # A second number that is unknown rules nothing out.
                hits = starts[number] + np.flatnonzero(~(misses > margins[number, 1]))
                found += [(int(number), self._items[hit]) for hit in hits]
        return found
