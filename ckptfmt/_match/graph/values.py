"""Recipes found by searching the checkpoint for a place's values."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import accumulate, pairwise, permutations, product
from math import prod
from typing import Any

import numpy as np

from ckptfmt._frameworks.torch.layers import FUSING_OPERATORS as FUSING
from ckptfmt._match.graph import structure
from ckptfmt._match.graph.runs import Run, RunIndex, bits_of
from ckptfmt._match.recipes import Recipe, Weights
from ckptfmt._model.arithmetic import cast, widened
from ckptfmt._model.dtypes import Array, DType
from ckptfmt._model.errors import RefusedError
from ckptfmt._model.graph import Place
from ckptfmt._model.tensor import Tensor
from ckptfmt._rules import steps
from ckptfmt._rules.steps import Step

_EVIDENCE = "the values"
FITTED = "the values, with a factor that may depend on the weights"
EPSILONS = (1e-5, 1e-3, 1e-4, 1e-6, 2e-5, 1e-2, 1e-7, 1e-8)
_HIGHEST_PERMUTED_RANK = 5


class Values:
    def __init__(self, weights: Weights, loose_norms: list[str]) -> None:
        self._weights, self._loose_norms = weights, loose_norms
        first = {tensor._identity: name for name, tensor in reversed(list(weights.items()))}
        self._distinct = {n: t for n, t in weights.items() if first[t._identity] == n and t.size}
        self._by_contents = cache(self._index_contents)
        self._runs = cache(lambda dtype: RunIndex(self._in(dtype), dtype.bits))
        self._head = cache(lambda name: _head(weights[name]))

    def searches(self, place: Place) -> Iterator[Iterator[Recipe]]:
        """Kinds of recipe, from the plainest. Each is a candidate, still to be proven."""
        if place.tensor.dtype.bits >= 8 and place.tensor.dtype.kind == "float":
            yield self._rearranged(place)
            yield self._recurrent(place)
            yield self._fused(place)
            yield self._in_runs(place)
            yield self._computed(place)

    def _in(self, dtype: DType) -> dict[str, Tensor]:
        """The floating-point weights as they would be in a graph of this dtype."""
        tensors = {}
        for name, tensor in self._distinct.items():
            if tensor.dtype.kind == "float":
                rounded = cast(tensor, dtype)
                try:
                    for _ in rounded.chunks() if rounded is not tensor else ():
                        pass
                except RefusedError:
                    continue
                tensors[name] = rounded
        return tensors

    def _index_contents(self, dtype: DType) -> dict[Any, list[str]]:
        index = defaultdict(list)
        for name, tensor in self._in(dtype).items():
            index[_contents(tensor)].append(name)
        return index

    def twins(self, name: str) -> list[str]:
        """The other weights that have the same elements."""
        tensor = self._weights[name]
        found = self._by_contents(tensor.dtype).get(_contents(tensor), [])
        return [other for other in found if self._weights[other]._identity is not tensor._identity]

    def _rearranged(self, place: Place) -> Iterator[Recipe]:
        shape = place.tensor.shape
        for name in self._by_contents(place.tensor.dtype).get(_contents(place.tensor), ()):
            own = self._weights[name].shape
            for axes in permutations(range(len(own))) if len(own) <= _HIGHEST_PERMUTED_RANK else ():
                moves: list[Step] = [] if list(axes) == sorted(axes) else [_transpose(axes)]
                moves += [steps.Reshape(shape)] * (tuple(own[axis] for axis in axes) != shape)
                yield Recipe((name,), tuple(moves), _EVIDENCE)

    def _recurrent(self, place: Place) -> Iterator[Recipe]:
        for use in place.uses[:1]:
            if use.op in structure.GATES and 1 <= use.index <= 3:
                for name in self._distinct:
                    module, found, layer = name.rpartition("weight_ih_l")
                    if found and layer.isdecimal():
                        yield structure.recurrent(module, int(layer), place, use, _EVIDENCE)

    def _fused(self, place: Place) -> Iterator[Recipe]:
        """A fused filter is its weight's times one number."""
        use = next(iter(place.uses), None)
        if use is None or use.op not in FUSING or use.index != 1 or not self._loose_norms:
            return
        shape = place.tensor.shape
        per_filter = prod(shape[2 if use.op == "ConvTranspose" else 1 :])
        ours = _head(place.tensor)[:per_filter]
        for name, tensor in self._distinct.items():
            if tensor.shape == shape and _factor(self._head(name)[:per_filter], ours):
                for norm, eps in product(self._loose_norms, EPSILONS):
                    yield structure.fused(self._weights, name, norm, eps, use, _EVIDENCE)

    def _in_runs(self, place: Place) -> Iterator[Recipe]:
        array, dtype = place.tensor.numpy(), place.tensor.dtype
        core = without_repeats(array)
        spread = [steps.Broadcast(array.shape)] * (core.shape != array.shape)
        orders = [tuple(range(core.ndim))]
        orders += [(*orders[0][:-2], core.ndim - 1, core.ndim - 2)] * (core.ndim > 1)
        for axes in orders:
            turned = core.transpose(axes)
            if runs := self._runs(dtype).cover(turned):
                sources, picks = self._picks(runs, turned.shape)
                back = [_transpose(axes)] * (axes != orders[0])
                yield Recipe(sources, (*picks, *back, *spread), _EVIDENCE)

    def _picks(self, runs: list[Run], shape: tuple[int, ...]) -> tuple[tuple[str, ...], list[Step]]:
        sources = tuple(dict.fromkeys(run.source for run in runs))
        tensors = [self._weights[name] for name in sources]
        offsets = dict(zip(sources, accumulate((t.size for t in tensors), initial=0), strict=False))
        ranges = [(offsets[run.source] + run.start, offsets[run.source] + run.stop) for run in runs]
        row = prod(tensors[0].shape[1:])
        in_rows = all(t.ndim and t.shape[1:] == tensors[0].shape[1:] for t in tensors)
        in_rows = in_rows and not any(end % row for pair in ranges for end in pair)
        picks: list[Step] = [] if in_rows else [steps.Reshape([-1])]
        picks += [steps.Concatenate()] * (len(sources) > 1)
        unit, total = row if in_rows else 1, sum(tensor.size for tensor in tensors)
        if any(stop != start for (_, stop), (start, _) in pairwise(ranges)):
            picks.append(steps.Take([(start // unit, stop // unit) for start, stop in ranges]))
        elif (ranges[0][0], ranges[-1][1]) != (0, total):
            picks.append(steps.Slice(ranges[0][0] // unit, ranges[-1][1] // unit))
        is_shaped = in_rows and tensors[0].shape[1:] == shape[1:] and len(shape) == tensors[0].ndim
        return sources, picks + [steps.Reshape(shape)] * (not is_shaped)

    def _computed(self, place: Place) -> Iterator[Recipe]:
        """The few formulas that models often apply to a weight before they use it."""
        shape = place.tensor.shape
        for name, tensor in self._distinct.items():
            if tensor.size != place.tensor.size or tensor.dtype.kind != "float":
                continue
            fits: list[tuple[tuple[Step, ...], Array]] = [
                ((steps.Reshape(shape),) * (tensor.shape != shape), _head(place.tensor))
            ]
            if tensor.ndim == 2 and tensor.shape[::-1] == shape:
                fits.append(((steps.Transpose(),), widened(place.tensor[:, :1]).ravel()))
            magnitude = _magnitude_of(name)
            for moves, ours in fits:
                theirs = self._head(name)[: ours.size]
                ours = ours[: theirs.size]
                with np.errstate(all="ignore"):
                    formulas = {steps.Add(1.0): theirs + 1, steps.Exp(): np.exp(theirs)}
                    formulas[steps.Scale(-1.0)] = -theirs
                for step, made in formulas.items():
                    if np.allclose(made, ours, rtol=0.05, atol=1e-3):
                        yield Recipe((name,), (step, *moves), _EVIDENCE)
                if magnitude is not None and magnitude in self._weights:
                    yield Recipe((name, magnitude), (steps.FoldWeightNorm(), *moves), _EVIDENCE)
                elif ours.size > 4 and (factor := _factor(theirs, ours)):
                    yield Recipe((name,), (steps.Scale(float(f"{factor:.9g}")), *moves), FITTED)


def _transpose(axes: tuple[int, ...]) -> Step:
    return steps.Transpose(None if axes == (1, 0) else axes)


def _contents(tensor: Tensor) -> tuple[int, int, int]:
    """The same for any order of the same elements."""
    total = squares = 0
    for chunk in tensor.chunks():
        elements = bits_of(np.frombuffer(chunk, tensor.dtype.numpy())).astype(np.uint64)
        total, squares = total + int(elements.sum()), squares + int(elements @ elements)
    return tensor.size, total % 2**64, squares % 2**64


def _head(tensor: Tensor) -> Array:
    count = min(tensor.size, 256)
    data = tensor._blob.read(0, tensor.dtype.nbytes((count,)))
    return widened(np.frombuffer(data, tensor.dtype.numpy())).astype(float)


def _factor(theirs: Array, ours: Array) -> float | None:
    """The number by which one is about a multiple of the other."""
    with np.errstate(all="ignore"):
        factor = float(theirs @ ours / (theirs @ theirs))
        is_near = np.linalg.norm(factor * theirs - ours) <= 0.02 * np.linalg.norm(ours)
    return factor if is_near else None


def _magnitude_of(name: str) -> str | None:
    for direction, magnitude in (("original1", "original0"), ("_v", "_g")):
        if name.endswith(direction):
            return name.removesuffix(direction) + magnitude
    return None


def without_repeats(array: Array) -> Array:
    for axis in range(array.ndim):
        first = array.take([0], axis)
        array = first if (array == first).all() else array
    return array
