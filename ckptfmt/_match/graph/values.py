"""Recipes found by searching the checkpoint for a place's values."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from itertools import permutations, product
from typing import NamedTuple

import numpy as np

from ckptfmt._frameworks.exported import Norm, batch_norms
from ckptfmt._frameworks.torch.layers import FUSING_OPERATORS, weight_norm_magnitude
from ckptfmt._match.graph import named_folds, structure
from ckptfmt._match.graph.lookup import PointIndex, ends
from ckptfmt._match.graph.proof import COMMON_EPSILONS
from ckptfmt._match.graph.recipes import (
    FOLDED_BIAS,
    FOLDED_WEIGHT,
    Clue,
    Evidence,
    Recipe,
    Weights,
    reshaping,
    rounding_of,
    transposing,
)
from ckptfmt._match.graph.runs import RunIndex, bits_of, gathering
from ckptfmt._model.arithmetic import cast, widened
from ckptfmt._model.dtypes import Array, DType
from ckptfmt._model.errors import RefusedError, UsageError
from ckptfmt._model.graph import Place
from ckptfmt._model.regularity import is_real
from ckptfmt._model.tensor import Tensor
from ckptfmt._rules.folds import BatchNormAsAffine, FoldBatchNorm, FoldWeightNorm
from ckptfmt._rules.steps import (
    Activate,
    Add,
    Broadcast,
    Concatenate,
    Exp,
    Multiply,
    Pad,
    Reorder,
    Reshape,
    Scale,
    Step,
    Transpose,
)

_BY_VALUES = Evidence(Clue.VALUES)
_HIGHEST_PERMUTED_RANK = 5
# Fewer elements could be in proportion by chance.
_FEWEST_IN_PROPORTION = 5
# In roundings: how far a glance at two elements lets them miss.
_MARGIN = 32
# ONNX's LSTM gates, by their positions among Keras's.
_KERAS_GATES = (0, 3, 1, 2)
# The formulas that models often apply to a weight before they use it, each with its inverse.
_FORMULAS: list[tuple[tuple[Step, ...], Callable[[Array], Array]]] = [
    ((Add(1.0),), lambda result: result - 1),
    ((Exp(),), np.log),
    ((Scale(-1.0),), np.negative),
    ((Scale(-1.0), Add(1.0)), lambda result: 1 - result),
    ((Exp(), Scale(-1.0)), lambda result: np.log(-result)),
    ((Activate("tanh"),), np.arctanh),
    ((Activate("sigmoid"),), lambda result: np.log(result / (1 - result))),
    ((Activate("sigmoid"), Scale(-1.0), Add(1.0)), lambda result: np.log((1 - result) / result)),
    ((Activate("softplus"),), lambda result: np.log(np.expm1(result))),
]


class _Contents(NamedTuple):
    """A summary of a tensor's bits that is the same for any order of its elements."""

    size: int
    total: int
    total_of_squares: int


class Values:
    """The source's weights, indexed by their values as the searches come to need that.

    A search only proposes recipes, often on a glance at the first elements. Each is still to be
    proven.
    """

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._distinct = _distinct(weights)
        self._by_size = defaultdict(list)
        for name, tensor in self._distinct.items():
            if is_real(tensor):
                self._by_size[tensor.size].append(name)
        self._coarsest = max(
            (rounding_of(tensor.dtype) for tensor in weights.values() if is_real(tensor)), default=0
        )
        self._by_contents = cache(self._index_contents)
        self._runs = cache(lambda dtype: RunIndex(self._rounded_to(dtype), dtype.bits))
        self._ends = cache(lambda name: ends(weights[name]))
        self._by_ends = cache(lambda size: PointIndex(self._ends_of_size(size)))
        self._by_balance = cache(
            lambda size: PointIndex(
                (name, _balance(pair)) for name, pair in self._ends_of_size(size)
            )
        )

    def searches(self, place: Place) -> Iterator[Iterator[Recipe]]:
        """Yield the candidates of each kind of recipe, from the plainest kind."""
        if is_real(place.tensor):
            yield self._normalized(place)  # At first, a weight norm's direction is its result too.
            yield self._rearranged(place)
            yield self._recurrent(place)
            yield self._fused(place)
            yield self._in_runs(place)
            yield self._masked(place)
            yield self._computed(place)
            yield self._computed_and_repeated(place)
            yield self._affine(place)
            yield self._layer_scaled(place)
            yield named_folds.attention_biases(place, self._weights)
            yield named_folds.interpolations(place, self._distinct)

    def in_proportion(self, place: Place) -> Iterator[Recipe]:
        """Yield the recipes whose result may be the place's, but for a factor."""
        if is_real(place.tensor) and place.tensor.size >= _FEWEST_IN_PROPORTION:
            margins = np.full(2, self._margin(place))
            index = self._by_balance(place.tensor.size)
            for _, name in index.near(_balance(ends(place.tensor)), margins):
                for steps in _alignments(self._weights[name].shape, place.tensor.shape):
                    yield Recipe((name,), steps, _BY_VALUES)

    def twins(self, name: str) -> list[str]:
        """Return the other weights that have the same elements, and are not tied to this one."""
        tensor = self._weights[name]
        equals = self._by_contents(tensor.dtype).get(_contents(tensor), [])
        return [other for other in equals if self._weights[other]._identity is not tensor._identity]

    def holders(self, name: str) -> list[str]:
        """Return the larger weights of which this one equals a part."""
        tensor = self._weights[name]
        if not is_real(tensor) or tensor.size >= max(self._by_size):
            return []
        runs = self._runs(tensor.dtype).holders(tensor.numpy())
        return [run.source for run in runs if self._weights[run.source].size > tensor.size]

    def _margin(self, place: Place) -> float:
        return _MARGIN * max(rounding_of(place.tensor.dtype), self._coarsest)

    def _ends_of_size(self, size: int) -> list[tuple[str, Array]]:
        return [(name, self._ends(name)) for name in self._by_size.get(size, ())]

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
        """Propose each arrangement of a weight that has the place's elements, or of its equal."""
        names = self._by_contents(place.tensor.dtype).get(_contents(place.tensor), ())
        for name in names:
            shape = self._weights[name].shape
            if len(shape) <= _HIGHEST_PERMUTED_RANK:
                for axes in _distinct_permutations(shape):
                    permuted = tuple(shape[axis] for axis in axes)
                    steps = (*transposing(axes), *reshaping(permuted, place.tensor.shape))
                    yield Recipe((name,), steps, _BY_VALUES)
        if names and self.holders(names[0]):
            for recipe in self._in_runs(place):
                if self._weights[recipe.sources[0]].size > place.tensor.size:
                    yield recipe

    def _recurrent(self, place: Place) -> Iterator[Recipe]:
        """Propose each layer of each recurrent module."""
        if not place.uses or not structure.takes_packed_gates(place.uses[0]):
            return
        for name in self._distinct:
            module, marker, layer = name.rpartition("weight_ih_l")
            if marker and layer.isdecimal():
                yield structure.packed_gates(module, int(layer), place, place.uses[0], _BY_VALUES)
            elif name.endswith("/recurrent_kernel") and place.uses[0].op == "LSTM":
                yield _keras_lstm(name.removesuffix("recurrent_kernel"), place)

    @cached_property
    def _norms(self) -> tuple[list[tuple[Norm, float]], Array]:
        """Each BatchNorm with each eps, and the first and the last scale that these give."""
        norms = [
            norm
            for norm in batch_norms(self._distinct)
            if all(is_real(self._weights[name]) for name in norm.present(self._weights))
        ]
        pairs = list(product(norms, COMMON_EPSILONS))
        with np.errstate(all="ignore"):
            scales = [
                (self._ends(norm.gain) if norm.gain in self._weights else 1)
                / np.sqrt(self._ends(norm.variance) + eps)
                for norm, eps in pairs
            ]
        return pairs, np.reshape(scales, (-1, 2))

    def _fused(self, place: Place) -> Iterator[Recipe]:
        """Propose folding a BatchNorm into a kernel, where that gives the place's two ends."""
        pairs, scales = self._norms
        if not place.uses or not pairs:
            return
        use = place.uses[0]
        if use.op not in (*FUSING_OPERATORS, "MatMul") or use.index != structure.WEIGHT_INPUT:
            return
        with np.errstate(all="ignore"):
            wanted = ends(place.tensor) / scales
        margins = self._margin(place) * np.abs(wanted)
        for number, name in self._by_ends(place.tensor.size).near(wanted, margins):
            norm, eps = pairs[number]
            if "/" not in name:
                yield structure.folded_norm(self._weights, name, norm, eps, use, _BY_VALUES)
                continue
            sources = structure.fold_sources(self._weights, name, norm)
            for axis, steps in _keras_layouts(self._weights[name].shape, place):
                yield Recipe(sources, (FoldBatchNorm(eps, axis), *steps), _BY_VALUES)

    @cached_property
    def _affine_parts(self) -> PointIndex[Recipe]:
        """The scale and the shift of each BatchNorm, with each eps."""
        recipes = (
            Recipe(tuple(norm.present(self._weights)), (BatchNormAsAffine(eps),), _BY_VALUES, part)
            for norm, eps in self._norms[0]
            for part in (FOLDED_WEIGHT, FOLDED_BIAS)
        )
        return self._index_results(recipes)

    @cached_property
    def _weight_norms(self) -> PointIndex[Recipe]:
        """The result of each weight norm."""
        return self._index_results(
            Recipe((name, magnitude), (FoldWeightNorm(),), _BY_VALUES)
            for name in self._distinct
            if (magnitude := weight_norm_magnitude(name)) is not None and magnitude in self._weights
        )

    def _index_results(self, recipes: Iterator[Recipe]) -> PointIndex[Recipe]:
        entries = []
        for recipe in recipes:
            with suppress(UsageError):  # The weights only have the names of such a layer.
                entries.append((recipe, ends(recipe.make(self._weights))))
        return PointIndex(entries)

    def _affine(self, place: Place) -> Iterator[Recipe]:
        """Propose the scale or the shift that a BatchNorm comes to."""
        return self._aligned(self._affine_parts, place)

    def _normalized(self, place: Place) -> Iterator[Recipe]:
        """Propose the result of a weight norm."""
        return self._aligned(self._weight_norms, place)

    def _aligned(self, index: PointIndex[Recipe], place: Place) -> Iterator[Recipe]:
        """Propose the indexed recipes that give the place's two ends, laid out as it is."""
        if index.is_empty:
            return
        wanted = ends(place.tensor)
        for _, recipe in index.near(wanted, self._margin(place) * (1 + np.abs(wanted))):
            for steps in _alignments(self._weights[recipe.sources[0]].shape, place.tensor.shape):
                yield replace(recipe, steps=(*recipe.steps, *steps))

    @cached_property
    def _layer_scales(self) -> list[str]:
        return named_folds.layer_scales(self._distinct)

    def _layer_scaled(self, place: Place) -> Iterator[Recipe]:
        """Propose folding a layer scale into a weight, where that gives the place's two ends."""
        scales = self._layer_scales
        with np.errstate(all="ignore"):
            wanted = ends(place.tensor) / np.reshape([self._ends(name) for name in scales], (-1, 2))
        margins = self._margin(place) * np.abs(wanted)
        for number, name in self._by_ends(place.tensor.size).near(wanted, margins):
            for steps in _alignments(self._weights[name].shape, place.tensor.shape):
                yield Recipe((name, scales[number]), (Multiply(), *steps), _BY_VALUES)

    def _in_runs(self, place: Place) -> Iterator[Recipe]:
        """Propose gathering the place from parts of weights, perhaps transposed or repeated."""
        array, index = place.tensor.numpy(), self._runs(place.tensor.dtype)
        core = _without_repeats(array)
        # The rows of the weights may lie along any one axis.
        for last in reversed(range(core.ndim)):
            if core.shape[last] == 1 and last != core.ndim - 1:
                continue
            axes = (*(axis for axis in range(core.ndim) if axis != last), last)
            turned = core.transpose(axes)
            covers = [[run] for run in index.holders(turned)] or [index.cover(turned) or []]
            for runs in filter(None, covers):
                sources = {run.source: self._weights[run.source] for run in runs}
                back = transposing(tuple(np.argsort(axes).tolist()))
                steps = [*gathering(runs, sources, turned.shape), *back]
                if core.shape != array.shape:
                    steps.append(Broadcast(array.shape))
                yield Recipe(tuple(sources), tuple(steps), _BY_VALUES)
            if any(covers):
                return

    def _masked(self, place: Place) -> Iterator[Recipe]:
        """Propose a lookup of attention's scores, with a mask added."""
        if place.tensor.ndim < 3:
            return
        for unmasked, masking in named_folds.unmaskings(widened(place.tensor.numpy())):
            lookup = replace(place, tensor=Tensor(unmasked.astype(place.tensor.dtype.numpy())))
            for recipe in self._in_runs(lookup):
                yield replace(recipe, steps=(*recipe.steps, Broadcast(place.tensor.shape), masking))

    def _computed(self, place: Place) -> Iterator[Recipe]:
        """Propose the few formulas that models often apply to a weight before they use it."""
        with np.errstate(all="ignore"):
            wanted = np.array([inverse(ends(place.tensor)) for _, inverse in _FORMULAS])
        margins = self._margin(place) * (2 + np.abs(wanted))
        for number, name in self._by_ends(place.tensor.size).near(wanted, margins):
            for steps in _alignments(self._weights[name].shape, place.tensor.shape):
                yield Recipe((name,), (*_FORMULAS[number][0], *steps), _BY_VALUES)

    def _computed_and_repeated(self, place: Place) -> Iterator[Recipe]:
        """Propose a formula and then a broadcast, if the exporter has listed every step.

        Otherwise the broadcast's name would hide even the last of them.
        """
        if not place.folded_from:
            return
        core = Tensor(_without_repeats(place.tensor.numpy()))
        if core.shape != place.tensor.shape:
            for recipe in self._computed(replace(place, tensor=core)):
                if recipe.sources[0] in place.folded_from:
                    yield replace(recipe, steps=(*recipe.steps, Broadcast(place.tensor.shape)))


def _alignments(shape: tuple[int, ...], wanted: tuple[int, ...]) -> Iterator[tuple[Step, ...]]:
    """Yield the steps of each usual way in which a tensor lies in another shape."""
    yield reshaping(shape, wanted)
    if len(shape) == 2 and shape[::-1] == wanted and 1 not in shape:
        yield (Transpose(),)


def _distinct_permutations(shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Return a permutation of the axes for each order that it can give the elements."""
    by_order: dict[tuple[int, ...], tuple[int, ...]] = {}
    for axes in permutations(range(len(shape))):
        by_order.setdefault(tuple(axis for axis in axes if shape[axis] > 1), axes)
    return list(by_order.values())


def _keras_layouts(shape: tuple[int, ...], place: Place) -> Iterator[tuple[int, tuple[Step, ...]]]:
    """Yield the axis that counts a Keras kernel's outputs, with the steps to a place's layout."""
    rank, wanted = len(shape), place.tensor.shape
    if rank == 2:
        yield 1, ()
    elif rank > 2:
        axes = (rank - 1, rank - 2, *range(rank - 2))
        steps = (Transpose(axes), *reshaping(tuple(shape[axis] for axis in axes), wanted))
        is_usual = place.uses[0].op == "Conv" and wanted[:1] == shape[-1:]
        # A depthwise or a transposed convolution has its outputs one axis earlier.
        yield rank - (1 if is_usual else 2), steps


def _keras_lstm(cell: str, place: Place) -> Recipe:
    """Return the recipe for an input of an LSTM operator, from a Keras cell."""
    shape, index = place.tensor.shape, place.uses[0].index
    cells = [cell, cell.replace("forward", "backward")] if shape and shape[0] > 1 else [cell]
    part = {1: "kernel", 2: "recurrent_kernel", 3: "bias"}[index]
    steps: list[Step] = [Transpose(), Reorder(_KERAS_GATES)]
    if part == "bias":  # ONNX has a second one.
        steps = [Reorder(_KERAS_GATES), Pad(shape[-1] if shape else 0)]
    sources = tuple(each + part for each in cells)
    return Recipe(sources, (*steps, Concatenate(), Reshape(shape)), _BY_VALUES)


def _balance(pair: Array) -> Array:
    """Return the share of each of two numbers in their magnitudes, which no factor changes."""
    return np.asarray(np.abs(pair) / (np.abs(pair).sum() + np.finfo(float).tiny))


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


def _contents(tensor: Tensor) -> _Contents:
    total = squares = 0
    for chunk in tensor.chunks():
        elements = bits_of(np.frombuffer(chunk, tensor.dtype.numpy())).astype(np.uint64)
        total += int(elements.sum())
        squares += int(elements @ elements)
    return _Contents(tensor.size, total % 2**64, squares % 2**64)


def _without_repeats(array: Array) -> Array:
    """Return an array with each axis along which it only repeats itself cut to length 1."""
    for axis in range(array.ndim):
        first = array.take([0], axis)
        if (array == first).all():
            array = first
    return array
