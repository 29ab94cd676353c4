"""A recipe for a place of a graph, the evidence for it, and how well it rebuilds the place."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

import numpy as np

from ckptfmt._model.arithmetic import widened
from ckptfmt._model.dtypes import Array, DType
from ckptfmt._model.errors import CheckpointError
from ckptfmt._model.tensor import Tensor, same_bits
from ckptfmt._rules.folds import BatchNormAsAffine, FoldBatchNorm
from ckptfmt._rules.steps import Cast, Interpolate, Reshape, Step, Transpose, run

Weights = Mapping[str, Tensor]

# The results of a folded BatchNorm.
FOLDED_WEIGHT, FOLDED_BIAS = 0, 1
# In roundings of the coarser dtype. Exporters order their arithmetic as they please.
_TOLERANCE = 8
# Tools round the positions that they interpolate at, which moves a result by much more.
_ROUNDING_OF_INTERPOLATION = 2.0**-15


class Clue(Enum):
    """What suggested a recipe."""

    SAME_NAME = "the same name"
    METADATA = "the node's metadata"
    NODE_NAME = "the node's name"
    NODE_NAME_AND_ORDER = "the node's name and order"
    FOLLOWING_BIAS = "the bias that follows"
    NEIGHBOURING_NORM = "the BatchNorm beside it"
    NEIGHBOURING_WEIGHT = "the weight beside it"
    ATTENTION_SCALE = "the values, and the scale of the other side of attention"
    VALUES = "the values"


@dataclass(frozen=True)
class Evidence:
    """Why a recipe is thought to be right. `str` says it for the user.

    Attributes:
        assumed_eps: that of a folded BatchNorm, if neither the graph nor the values settle it.
        rival: a weight that has the place's values, although the recipe doesn't read it.
    """

    clue: Clue
    assumed_eps: float | None = None
    rival: str | None = None

    def __str__(self) -> str:
        text = self.clue.value
        if self.assumed_eps is not None:
            text += f", with eps assumed to be {self.assumed_eps}"
        if self.rival is not None:
            text += f", though {self.rival!r} has its values"
        return text


@dataclass(frozen=True)
class Recipe:
    """A way to make a place's tensor from the source's weights.

    Attributes:
        result: which of the first step's results the others make the place from, if it is a fold.
    """

    sources: tuple[str, ...]
    steps: tuple[Step, ...]
    evidence: Evidence
    result: int = 0

    @property
    def fold(self) -> FoldBatchNorm | BatchNormAsAffine | None:
        """The step that folds a BatchNorm, if the recipe begins with one."""
        if self.steps and isinstance(self.steps[0], FoldBatchNorm | BatchNormAsAffine):
            return self.steps[0]
        return None

    def make(self, weights: Weights) -> Tensor:
        """Return the tensor that the recipe makes. Nothing is read until it is."""
        inputs = [weights[name] for name in self.sources]
        if self.fold is None:
            return run(self.steps, inputs, self.sources[0])[0]
        folded = run([self.fold], inputs, self.sources[0])[self.result]
        return run(self.steps[1:], [folded], self.sources[0])[0]

    def cast_for(self, weights: Weights, expected: Tensor) -> "Recipe | None":
        """Return the recipe with any cast that it needs; None if it can't give such a tensor."""
        try:
            actual = self.make(weights)
        except (KeyError, CheckpointError):
            return None
        if actual.shape != expected.shape or actual.dtype.kind != expected.dtype.kind:
            return None
        if actual.dtype == expected.dtype:
            return self
        return replace(self, steps=(*self.steps, Cast(expected.dtype)))

    def rebuilds(self, weights: Weights, expected: Tensor) -> bool:
        """Tell whether the recipe gives these values: exactly, or to rounding if it computes."""
        return self.error(weights, expected) <= 1

    def error(
        self, weights: Weights, expected: Tensor, overall: Callable[[Array], Any] = np.max
    ) -> float:
        """Return by how much the recipe misses these values, as a share of what rounding explains.

        Args:
            overall: makes one number of the errors of the elements.
        """
        try:
            actual = self.make(weights)
            if same_bits(actual, expected):
                return 0
            if all(step._rearranges for step in self.steps):
                return np.inf
            actual_values, expected_values = widened(actual.numpy()), widened(expected.numpy())
        except CheckpointError as error:
            if error.rule:  # Damage, as opposed to a cast that overflows.
                raise
            return np.inf
        rounding = max(rounding_of(expected.dtype), rounding_of(weights[self.sources[0]].dtype))
        if any(isinstance(step, Interpolate) for step in self.steps):
            rounding = max(rounding, _ROUNDING_OF_INTERPOLATION)
        magnitudes = np.abs(expected_values)
        scale = magnitudes + magnitudes.mean() + np.finfo(np.float32).tiny
        with np.errstate(all="ignore"):
            misses = np.abs(actual_values - expected_values) / scale
            miss = overall(np.nan_to_num(misses, nan=np.inf))
        return float(miss) / (_TOLERANCE * rounding)


def identities_read(recipes: Iterable[Recipe], weights: Weights) -> set[object]:
    """Return the identities of the weights that recipes read, which tied names share."""
    return {weights[name]._identity for recipe in recipes for name in recipe.sources}


def transposing(axes: tuple[int, ...]) -> tuple[Step, ...]:
    """Return the step that permutes axes so, if one is needed."""
    if list(axes) == sorted(axes):
        return ()
    return (Transpose(),) if axes == (1, 0) else (Transpose(axes),)


def reshaping(shape: tuple[int, ...], wanted: tuple[int, ...]) -> tuple[Step, ...]:
    """Return the step from one shape to another, if one is needed."""
    return () if shape == wanted else (Reshape(wanted),)


def rounding_of(dtype: DType) -> float:
    """Return the relative error of one rounding, which is never taken for less than float32's."""
    if dtype.bits >= 32:
        return 2.0**-23
    return 2.0**-11 if dtype is DType.FLOAT16 else 2.0**-8
