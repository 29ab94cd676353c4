"""The steps that fold a norm into its layer, as exporters do."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ckptfmt._model.checkpoint import fits
from ckptfmt._model.dtypes import Array
from ckptfmt._model.errors import UsageError
from ckptfmt._model.tensor import Tensor, describe, filled
from ckptfmt._rules.steps import _Arithmetic, checked_axis


@dataclass(frozen=True)
class FoldWeightNorm(_Arithmetic):
    """A weight from its direction and its magnitude, whose axes of length 1 the norm spans."""

    def _apply(self, tensors: list[Tensor], name: str) -> list[Tensor]:
        if len(tensors) != 2 or not _is_magnitude_of(tensors[1], tensors[0]):
            raise UsageError("it takes a direction, and then a magnitude that broadcasts to it")
        shape = tensors[1].shape
        # A scalar magnitude is that of the whole tensor.
        axes = tuple(axis for axis, length in enumerate(shape) if length == 1) if shape else None

        def fold(direction: Array, magnitude: Array) -> Any:
            return direction * (magnitude / np.sqrt(np.square(direction).sum(axes, keepdims=True)))

        return [self._compute(tensors[0], fold, *tensors)]


def _is_magnitude_of(magnitude: Tensor, direction: Tensor) -> bool:
    return magnitude.ndim in (0, direction.ndim) and fits(magnitude.shape, direction.shape)


@dataclass(frozen=True)
class FoldBatchNorm(_Arithmetic):
    """The weight and the bias of a layer and its BatchNorm, as one layer.

    It takes the layer's weight and optional bias, the norm's optional weight and bias, and then
    the mean and the variance. `axis` counts output channels: those of one of several `groups`, in
    a transposed convolution.
    """

    eps: float
    axis: int = 0
    groups: int = 1

    def _apply(self, tensors: list[Tensor], name: str) -> list[Tensor]:
        weight, *vectors = tensors
        axis = checked_axis(self.axis, weight)
        if self.groups != 1 and (self.groups < 1 or axis != 1 or weight.shape[0] % self.groups):
            raise UsageError(f"{describe(weight)} has no {self.groups} groups of axis {axis}")
        channels = (weight.shape[axis] * self.groups,)
        if not 2 <= len(vectors) <= 5 or any(vector.shape != channels for vector in vectors):
            raise UsageError(
                f"it takes a weight, and 2 to 5 vectors as long as its axis {axis}, not "
                + ", ".join(map(describe, tensors))
            )
        if len(vectors) >= 4:
            *bias, gamma, beta, mean, variance = vectors
        else:  # The norm is not affine.
            *bias, mean, variance = vectors
            gamma, beta = filled(weight.dtype, channels, 1), filled(weight.dtype, channels, 0)
        spread = [-1 if each == axis else 1 for each in range(weight.ndim)]

        def folded_weight(weight: Array, gamma: Array, variance: Array) -> Any:
            scales = np.split(gamma / np.sqrt(variance + self.eps), self.groups)
            groups = zip(np.split(weight, self.groups), scales, strict=True)
            return np.concatenate([group * scale.reshape(spread) for group, scale in groups])

        def folded_bias(
            beta: Array, gamma: Array, mean: Array, variance: Array, bias: Any = 0
        ) -> Any:
            return (bias - mean) * (gamma / np.sqrt(variance + self.eps)) + beta

        return [
            self._compute(weight, folded_weight, weight, gamma, variance),
            self._compute(beta, folded_bias, beta, gamma, mean, variance, *bias),
        ]


@dataclass(frozen=True)
class BatchNormAsAffine(_Arithmetic):
    """The scale and the shift that a BatchNorm comes to, from what `FoldBatchNorm` takes of it."""

    eps: float

    def _apply(self, tensors: list[Tensor], name: str) -> list[Tensor]:
        if len(tensors) not in (2, 4):
            raise UsageError("it takes an optional weight and bias, a mean and a variance")
        ones = filled(tensors[0].dtype, tensors[0].shape, 1)
        return FoldBatchNorm(self.eps)._apply([ones, *tensors], name)
