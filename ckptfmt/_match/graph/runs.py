"""Finding a tensor as runs of other tensors' elements: slices, lookups and concatenations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from math import prod

import numpy as np

from ckptfmt._model.dtypes import Array
from ckptfmt._model.tensor import Tensor
from ckptfmt._rules.steps import Concatenate, Reshape, Slice, Step, Take

_MOST_RUNS = 50_000
_MOST_STARTS = 64
# A shorter run could be chance.
_SHORTEST_BITS = 64
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Run:
    """Consecutive elements of a weight, counted in C order."""

    source: str
    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start


def bits_of(array: Array) -> Array:
    """Return an array's elements as a vector of unsigned integers, which compare bit for bit."""
    return np.ascontiguousarray(array).reshape(-1).view(f"u{min(array.itemsize, 8)}")


class RunIndex:
    """An index of how each row of a matrix begins, and each tail of a vector.

    All the tensors have one dtype, of `bits` bits.
    """

    def __init__(self, tensors: Mapping[str, Tensor], bits: int) -> None:
        self._names = list(tensors)
        self._shortest = max(2, _SHORTEST_BITS // bits)
        self._elements = lru_cache(4)(lambda name: bits_of(tensors[name].numpy()))
        keys: list[Array] = [np.empty(0, np.uint64)]
        owners: list[Array] = [np.empty(0, int)]
        starts: list[Array] = [np.empty(0, int)]
        for number, (name, tensor) in enumerate(tensors.items()):
            row_starts = np.arange(0, tensor.size - self._shortest + 1, _row_length(tensor))
            keys.append(self._keys_at(self._elements(name), row_starts))
            owners.append(np.full(len(row_starts), number))
            starts.append(row_starts)
        all_keys = np.concatenate(keys)
        order = np.argsort(all_keys)
        self._keys = all_keys[order]
        self._owners = np.concatenate(owners)[order]
        self._starts = np.concatenate(starts)[order]

    def cover(self, array: Array) -> list[Run] | None:
        """Return the runs that make up an array; None if a part is nowhere, or is in doubt."""
        elements, done = bits_of(array), 0
        runs: list[Run] = []
        while done < elements.size:
            run = self._first_run(elements[done:])
            if run is None or len(runs) == _MOST_RUNS:
                return None
            runs.append(run)
            done += run.length
        return runs

    def holders(self, array: Array) -> list[Run]:
        """Return each run that has the whole of an array."""
        elements = bits_of(array)
        return [run for run in self._runs_beginning(elements) if run.length == elements.size]

    def _runs_beginning(self, wanted: Array) -> list[Run]:
        """Return the runs that these elements begin with, unless there are too many to tell."""
        if wanted.size < self._shortest:
            return []
        [key] = self._keys_at(wanted, np.array([0]))
        hits = range(np.searchsorted(self._keys, key), np.searchsorted(self._keys, key, "right"))
        return [self._run_from(hit, wanted) for hit in hits] if len(hits) <= _MOST_STARTS else []

    def _first_run(self, wanted: Array) -> Run | None:
        """Return the longest run that these elements begin with, unless it is a tie or a fill."""
        runs = self._runs_beginning(wanted)
        if not runs:
            return None
        longest = max(runs, key=lambda run: run.length)
        is_tie = sum(run.length == longest.length for run in runs) > 1
        is_fill = (wanted[: longest.length] == wanted[0]).all()
        if longest.length < self._shortest or is_tie or is_fill:
            return None
        return longest

    def _keys_at(self, elements: Array, starts: Array) -> Array:
        """Return a hash of the shortest run from each of these starts."""
        keys = np.zeros(len(starts), np.uint64)
        for offset in range(self._shortest):
            keys = (keys + elements[starts + offset]) * _HASH_MULTIPLIER
        return keys

    def _run_from(self, hit: int, wanted: Array) -> Run:
        """Return the run from an entry of the index, for as long as it has the wanted elements."""
        name, start = self._names[self._owners[hit]], int(self._starts[hit])
        offered = self._elements(name)[start : start + wanted.size]
        # Most runs are short, so the stretches that are compared begin small and grow.
        length, stretch = 0, 256
        while length < offered.size:
            stop = min(length + stretch, offered.size)
            differs = offered[length:stop] != wanted[length:stop]
            if differs.any():
                return Run(name, start, start + length + int(differs.argmax()))
            length, stretch = stop, 4 * stretch
        return Run(name, start, start + length)


def _row_length(tensor: Tensor) -> int:
    """Return the length of the last axis that is longer than 1; for a vector, 1."""
    lengths = [length for length in tensor.shape if length > 1]
    return lengths[-1] if len(lengths) > 1 else 1


def gathering(
    runs: Sequence[Run], sources: Mapping[str, Tensor], shape: tuple[int, ...]
) -> list[Step]:
    """Return the steps that gather runs from their sources, given in order, into a shape."""
    offsets, total = {}, 0
    for name, tensor in sources.items():
        offsets[name] = total
        total += tensor.size
    ranges = [(offsets[run.source] + run.start, offsets[run.source] + run.stop) for run in runs]

    # Rules are easier to read in whole rows than in elements.
    first = next(iter(sources.values()))
    row_shape = first.shape[1:]
    rows_agree = all(tensor.ndim and tensor.shape[1:] == row_shape for tensor in sources.values())
    in_rows = rows_agree and all(end % prod(row_shape) == 0 for ends in ranges for end in ends)
    unit = prod(row_shape) if in_rows else 1

    steps: list[Step] = []
    if not in_rows:
        steps.append(Reshape([-1]))
    if len(sources) > 1:
        steps.append(Concatenate())
    first_start, last_stop = ranges[0][0], ranges[-1][1]
    if any(stop != start for (_, stop), (start, _) in pairwise(ranges)):
        steps.append(Take([(start // unit, stop // unit) for start, stop in ranges]))
    elif (first_start, last_stop) != (0, total):
        steps.append(Slice(first_start // unit, last_stop // unit))
    if not (in_rows and row_shape == shape[1:] and first.ndim == len(shape)):
        steps.append(Reshape(shape))
    return steps
