"""A recipe for a place, and how well it rebuilds it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ckptfmt._model.arithmetic import widened
from ckptfmt._model.dtypes import Array, DType
from ckptfmt._model.errors import CheckpointError
from ckptfmt._model.tensor import Tensor, same_bits
from ckptfmt._rules.steps import Cast, Step, run

Weights = Mapping[str, Tensor]

# In roundings of the coarser dtype. Exporters order their arithmetic as they please.
_ROUNDINGS = 8


@dataclass(frozen=True)
class Recipe:
    """`result` says which of the steps' results is the place."""

    sources: tuple[str, ...]
    steps: tuple[Step, ...] = ()
    evidence: str = ""
    result: int = 0

    def make(self, weights: Weights) -> Tensor:
        inputs = [weights[name] for name in self.sources]
        return run(self.steps, inputs, self.sources[0])[self.result]

    def fitted(self, weights: Weights, place: Tensor) -> "Recipe | None":
        """With a cast, if the place needs one; None if it doesn't give the place's shape."""
        try:
            made = self.make(weights)
        except (KeyError, CheckpointError):
            return None
        if made.shape != place.shape or made.dtype.kind != place.dtype.kind:
            return None
        if made.dtype == place.dtype:
            return self
        return replace(self, steps=(*self.steps, Cast(place.dtype)))

    def error(
        self, weights: Weights, place: Tensor, overall: Callable[[Array], Any] = np.max
    ) -> float:
        """Up to 1, the recipe rebuilds the place. Only arithmetic may miss by a bit."""
        try:
            made = self.make(weights)
            if same_bits(made, place):
                return 0
            if all(step._rearranges for step in self.steps):
                return np.inf
            ours, theirs = widened(made.numpy()), widened(place.numpy())
        except CheckpointError as error:
            if error.rule:  # Damage, as opposed to a cast that overflows.
                raise
            return np.inf
        rounding = max(_rounding(tensor.dtype) for tensor in (place, weights[self.sources[0]]))
        scale = np.abs(theirs) + np.abs(theirs).mean() + np.finfo(np.float32).tiny
        with np.errstate(all="ignore"):
            miss = overall(np.nan_to_num(np.abs(ours - theirs) / scale, nan=np.inf))
        return float(miss) / (_ROUNDINGS * rounding)


def _rounding(dtype: DType) -> float:
    return 2.0 ** (-23 if dtype.bits >= 32 else -11 if dtype is DType.FLOAT16 else -8)
