"""Recipes found by searching the checkpoint for a place's values."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import permutations, product
from math import prod
from typing import NamedTuple

import numpy as np

from ckptfmt._frameworks.torch.layers import FUSING_OPERATORS, weight_norm_magnitude
from ckptfmt._match.graph import structure
from ckptfmt._match.graph.proof import COMMON_EPSILONS
from ckptfmt._match.graph.recipes import Clue, Evidence, Recipe, Weights
from ckptfmt._match.graph.runs import RunIndex, bits_of, gathering
from ckptfmt._model.arithmetic import cast, widened
from ckptfmt._model.dtypes import Array, DType
from ckptfmt._model.errors import RefusedError
from ckptfmt._model.graph import Graph, Place
from ckptfmt._model.tensor import Tensor
from ckptfmt._rules.steps import (
    Add,
    Broadcast,
    Exp,
    FoldWeightNorm,
    Reshape,
    Scale,
    Step,
    Transpose,
)

_BY_VALUES = Evidence(Clue.VALUES)
_HIGHEST_PERMUTED_RANK = 5
_HEAD_LENGTH = 256
# Fewer elements could be in proportion by chance.
_FEWEST_IN_PROPORTION = 5


class _Contents(NamedTuple):
    """A summary of a tensor's bits that is the same for any order of its elements."""

    size: int
    total: int
    total_of_squares: int


class _Alignment(NamedTuple):
    """A weight, the steps that give it a place's shape, and the first elements of both."""

    name: str
    steps: tuple[Step, ...]
    weight_head: Array
    place_head: Array


class Values:
    """The source's weights, indexed by their values as the searches come to need that.

    A search only proposes recipes, often on a glance at the first elements. Each is still to be
    proven.
    """

    def __init__(self, graph: Graph, weights: Weights) -> None:
        self._weights = weights
        self._absent_norms = structure.absent_norms(graph, weights)
        self._distinct = _distinct(weights)
        self._by_contents = cache(self._index_contents)
        self._runs = cache(lambda dtype: RunIndex(self._rounded_to(dtype), dtype.bits))
        self._head = cache(lambda name: _head(weights[name]))

    def searches(self, place: Place) -> Iterator[Iterator[Recipe]]:
        """Yield the candidates of each kind of recipe, from the plainest kind."""
        if _is_searchable(place):
            yield self._rearranged(place)
            yield self._recurrent(place)
            yield self._fused(place)
            yield self._in_runs(place)
            yield self._computed(place)

    def in_proportion(self, place: Place) -> Iterator[Recipe]:
        """Yield the recipes whose result seems to be the place's, but for a factor."""
        if _is_searchable(place):
            for name, steps, weight_head, place_head in self._alignments(place):
                is_telling = place_head.size >= _FEWEST_IN_PROPORTION
                if is_telling and _seem_proportional(weight_head, place_head):
                    yield Recipe((name,), steps, _BY_VALUES)

    def twins(self, name: str) -> list[str]:
        """Return the other weights that have the same elements, and are not tied to this one."""
        tensor = self._weights[name]
        equals = self._by_contents(tensor.dtype).get(_contents(tensor), [])
        return [other for other in equals if self._weights[other]._identity is not tensor._identity]

    def _rounded_to(self, dtype: DType) -> dict[str, Tensor]:
        """Return the floating-point weights as they would be in a graph of this dtype."""
        return {
            name: cast(tensor, dtype)
            for name, tensor in self._distinct.items()
            if tensor.dtype.kind == "float" and not _overflows(tensor, dtype)
        }

    def _index_contents(self, dtype: DType) -> dict[_Contents, list[str]]:
        index = defaultdict(list)
        for name, tensor in self._rounded_to(dtype).items():
            index[_contents(tensor)].append(name)
        return index

    def _rearranged(self, place: Place) -> Iterator[Recipe]:
        """Propose each permutation of the axes of a weight that has the place's elements."""
        for name in self._by_contents(place.tensor.dtype).get(_contents(place.tensor), ()):
            shape = self._weights[name].shape
            if len(shape) > _HIGHEST_PERMUTED_RANK:
                continue
            for axes in permutations(range(len(shape))):
                permuted = tuple(shape[axis] for axis in axes)
                steps = (*_transposing(axes), *_reshaping(permuted, place.tensor.shape))
                yield Recipe((name,), steps, _BY_VALUES)

    def _recurrent(self, place: Place) -> Iterator[Recipe]:
        """Propose each layer of each recurrent module."""
        if not place.uses or not structure.takes_packed_gates(place.uses[0]):
            return
        for name in self._distinct:
            module, marker, layer = name.rpartition("weight_ih_l")
            if marker and layer.isdecimal():
                yield structure.packed_gates(module, int(layer), place, place.uses[0], _BY_VALUES)

    def _fused(self, place: Place) -> Iterator[Recipe]:
        """Propose folding each BatchNorm into a weight whose first filter is in proportion."""
        if not place.uses or not self._absent_norms:
            return
        use, shape = place.uses[0], place.tensor.shape
        if use.op not in FUSING_OPERATORS or use.index != structure.WEIGHT_INPUT:
            return
        filter_size = prod(shape[2:] if use.op == "ConvTranspose" else shape[1:])
        first_filter = _head(place.tensor)[:filter_size]
        for name, tensor in self._distinct.items():
            if tensor.shape != shape:
                continue
            if _seem_proportional(self._head(name)[:filter_size], first_filter):
                for norm, eps in product(self._absent_norms, COMMON_EPSILONS):
                    yield structure.folded_norm(self._weights, name, norm, eps, use, _BY_VALUES)

    def _in_runs(self, place: Place) -> Iterator[Recipe]:
        """Propose gathering the place from parts of weights, perhaps transposed or repeated."""
        array = place.tensor.numpy()
        core = _without_repeats(array)
        as_it_is = tuple(range(core.ndim))
        orders = [as_it_is]
        if core.ndim > 1:
            orders.append((*as_it_is[:-2], core.ndim - 1, core.ndim - 2))
        for axes in orders:
            turned = core.transpose(axes)
            runs = self._runs(place.tensor.dtype).cover(turned)
            if not runs:
                continue
            sources = {run.source: self._weights[run.source] for run in runs}
            steps = [*gathering(runs, sources, turned.shape), *_transposing(axes)]
            if core.shape != array.shape:
                steps.append(Broadcast(array.shape))
            yield Recipe(tuple(sources), tuple(steps), _BY_VALUES)

    def _computed(self, place: Place) -> Iterator[Recipe]:
        """Propose the few formulas that models often apply to a weight before they use it."""
        for name, steps, weight_head, place_head in self._alignments(place):
            with np.errstate(all="ignore"):
                formulas = {
                    Add(1.0): weight_head + 1,
                    Exp(): np.exp(weight_head),
                    Scale(-1.0): -weight_head,
                }
            for formula, head in formulas.items():
                if np.allclose(head, place_head, rtol=0.05, atol=1e-3):
                    yield Recipe((name,), (formula, *steps), _BY_VALUES)
            magnitude = weight_norm_magnitude(name)
            if magnitude is not None and magnitude in self._weights:
                yield Recipe((name, magnitude), (FoldWeightNorm(), *steps), _BY_VALUES)

    def _alignments(self, place: Place) -> Iterator[_Alignment]:
        """Yield each way in which a weight of the place's size can lie in it."""
        shape = place.tensor.shape
        for name, tensor in self._distinct.items():
            if tensor.size != place.tensor.size or tensor.dtype.kind != "float":
                continue
            head = self._head(name)
            yield _Alignment(name, _reshaping(tensor.shape, shape), head, _head(place.tensor))
            if tensor.ndim == 2 and tensor.shape[::-1] == shape:
                column = widened(place.tensor[:, :1]).ravel()[: head.size]
                yield _Alignment(name, (Transpose(),), head[: column.size], column)


def _is_searchable(place: Place) -> bool:
    return place.tensor.dtype.kind == "float" and place.tensor.dtype.bits >= 8


def _distinct(weights: Weights) -> dict[str, Tensor]:
    """Return the weights that have elements, and each tied one under its first name only."""
    first_names: dict[object, str] = {}
    for name, tensor in weights.items():
        first_names.setdefault(tensor._identity, name)
    return {name: weights[name] for name in first_names.values() if weights[name].size}


def _overflows(tensor: Tensor, dtype: DType) -> bool:
    """Tell whether a tensor has a value that doesn't fit a dtype."""
    if tensor.dtype == dtype:
        return False
    try:
        for _ in cast(tensor, dtype).chunks():
            pass
    except RefusedError:
        return True
    return False


def _transposing(axes: tuple[int, ...]) -> tuple[Step, ...]:
    """Return the step that permutes axes so, if one is needed."""
    if list(axes) == sorted(axes):
        return ()
    return (Transpose(),) if axes == (1, 0) else (Transpose(axes),)


def _reshaping(shape: tuple[int, ...], wanted: tuple[int, ...]) -> tuple[Step, ...]:
    """Return the step from one shape to another, if one is needed."""
    return () if shape == wanted else (Reshape(wanted),)


def _contents(tensor: Tensor) -> _Contents:
    total = squares = 0
    for chunk in tensor.chunks():
        elements = bits_of(np.frombuffer(chunk, tensor.dtype.numpy())).astype(np.uint64)
        total += int(elements.sum())
        squares += int(elements @ elements)
    return _Contents(tensor.size, total % 2**64, squares % 2**64)


def _head(tensor: Tensor) -> Array:
    """Return a tensor's first elements, without reading the rest."""
    count = min(tensor.size, _HEAD_LENGTH)
    data = tensor._blob.read(0, tensor.dtype.nbytes((count,)))
    return widened(np.frombuffer(data, tensor.dtype.numpy())).astype(float)


def _seem_proportional(first: Array, second: Array) -> bool:
    """Tell whether one vector is a multiple of another, to within the coarsest rounding."""
    with np.errstate(all="ignore"):
        factor = first @ second / (first @ first)
        miss = np.linalg.norm(factor * first - second)
        return bool(factor != 0 and miss <= 0.02 * np.linalg.norm(second))


def _without_repeats(array: Array) -> Array:
    """Return an array with each axis along which it only repeats itself cut to length 1."""
    for axis in range(array.ndim):
        first = array.take([0], axis)
        if (array == first).all():
            array = first
    return array
