"""Finding a tensor as runs of other tensors' elements: slices, lookups and concatenations."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from ckptfmt._model.dtypes import Array
from ckptfmt._model.tensor import Tensor

_MOST_RUNS = 50_000
_MOST_STARTS = 64
# A shorter run could be chance.
_SHORTEST_BITS = 64
_ODD = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Run:
    source: str
    start: int
    stop: int


def bits_of(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(f"u{min(array.itemsize, 8)}")


class RunIndex:
    """Knows how each row of a matrix begins, and each tail of a vector. All have one dtype."""

    def __init__(self, tensors: Mapping[str, Tensor], bits: int) -> None:
        self._names, self._width = list(tensors), max(2, _SHORTEST_BITS // bits)
        self._elements = lru_cache(4)(lambda name: bits_of(tensors[name].numpy()))
        keys, owners, starts = ([np.empty(0, dtype)] for dtype in (np.uint64, int, int))
        for number, (name, tensor) in enumerate(tensors.items()):
            row = next((length for length in tensor.shape[:0:-1] if length > 1), 1)
            row = row if tensor.size > row else 1
            starts.append(np.arange(0, tensor.size - self._width + 1, row))
            keys.append(self._keys(self._elements(name), starts[-1]))
            owners.append(np.full(len(starts[-1]), number))
        order = np.argsort(np.concatenate(keys))
        self._sorted, self._owners, self._starts = (
            np.concatenate(a)[order] for a in (keys, owners, starts)
        )

    def _keys(self, elements: Array, starts: Array) -> Array:
        keys = np.zeros(len(starts), np.uint64)
        for offset in range(self._width):
            keys = (keys + elements[starts + offset]) * _ODD
        return keys

    def cover(self, array: Array) -> list[Run] | None:
        """None unless each part of the array is in one place only, and is not a mere fill."""
        wanted, at = bits_of(array), 0
        runs: list[Run] = []
        while at < wanted.size:
            if at + self._width > wanted.size or len(runs) == _MOST_RUNS:
                return None
            key = self._keys(wanted, np.array([at]))[0]
            hits = range(
                np.searchsorted(self._sorted, key), np.searchsorted(self._sorted, key, "right")
            )
            if not 0 < len(hits) <= _MOST_STARTS:
                return None
            found = sorted(
                (self._run(hit, wanted[at:]) for hit in hits), key=lambda r: r.start - r.stop
            )
            length = found[0].stop - found[0].start
            is_tie = len(found) > 1 and found[1].stop - found[1].start == length
            if length < self._width or is_tie or (wanted[at : at + length] == wanted[at]).all():
                return None
            runs.append(found[0])
            at += length
        return runs

    def _run(self, hit: int, wanted: Array) -> Run:
        name, start = self._names[self._owners[hit]], int(self._starts[hit])
        offered, length, step = self._elements(name)[start : start + wanted.size], 0, 256
        while length < offered.size:
            ours = offered[length : length + step]
            differs = ours != wanted[length : length + ours.size]
            if differs.any():
                return Run(name, start, start + length + int(differs.argmax()))
            length, step = length + ours.size, 4 * step
        return Run(name, start, start + length)
