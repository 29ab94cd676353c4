"""The arithmetic between a slot's true value and the one that PopART stores."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckptfmt._model.blob import Blob, Generated, bytes_of
from ckptfmt._model.dtypes import Array, DType
from ckptfmt._model.errors import RefusedError
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.tensor import Tensor, describe
from ckptfmt.converters.onnx.popart.algorithms import algorithm_of
from ckptfmt.converters.onnx.popart.names import ADVANCED, initializer_name, loss_scales

# The hyperparameters that go into the advanced accumulator.
ADVANCING_SETTINGS = ("momentum", "dampening", "weight_decay")

# Elements in a piece. It divides a chunk of any dtype, so that two tensors keep pace.
_PIECE = 2**17


class _Recoded(Generated):
    """The bytes of a slot that was decoded or encoded, which remember what they were made from."""

    def __init__(
        self, size: int, generate: Callable[[], Iterator[memoryview]], original: Blob
    ) -> None:
        super().__init__(size, generate)
        self.original = original


def is_read_from(slot: Tensor, stored: Tensor) -> bool:
    """Tell whether a slot is still the stored tensor, or what that was decoded to."""
    if isinstance(slot._blob, _Recoded):
        return slot._blob.original is stored._blob
    return slot._blob is stored._blob


def saved_loss_scale(optimizer: Optimizer) -> float | None:
    """Return the factor on Adam's moments, which a file has where that may change."""
    scales = {
        float(value) for tensor in loss_scales(optimizer).values() for value in tensor.numpy().flat
    }
    return scales.pop() if len(scales) == 1 else None


@dataclass(frozen=True)
class Encoding:
    """How one slot is stored: the initializer `name` holds `factor` * slot + `decay` * weight."""

    name: str
    factor: float = 1
    decay: float = 0
    weight: Tensor | None = None

    def decode(self, stored: Tensor) -> Tensor:
        """Return the slot's true value."""
        if (self.factor, self.decay) == (1, 0):
            return stored
        # Without momentum nothing is left of the last step, and nothing of it is needed.
        inverse = 1 / self.factor if self.factor else 0
        # The scaling is there because float16 can't hold the true values.
        dtype = DType.FLOAT32 if stored.dtype == DType.FLOAT16 else stored.dtype
        return self._combine(stored, inverse, -self.decay * inverse, dtype)

    def encode(self, slot: Tensor, dtype: DType) -> Tensor:
        """Return what the initializer holds for a slot."""
        if (self.factor, self.decay, slot.dtype) == (1, 0, dtype):
            return slot
        return self._combine(slot, self.factor, self.decay, dtype)

    def _combine(self, tensor: Tensor, factor: float, decay: float, dtype: DType) -> Tensor:
        """Return `factor` * tensor + `decay` * weight, which is computed a piece at a time."""
        terms = [(factor, tensor)]
        if decay:
            if self.weight is None or self.weight.shape != tensor.shape:
                actual = "missing" if self.weight is None else describe(self.weight)
                raise RefusedError(
                    f"{self.name!r}, {describe(tensor)}, includes its weight's decay, but that "
                    f"weight is {actual}"
                )
            terms.append((decay, self.weight))

        def generate() -> Iterator[memoryview]:
            for pieces in zip(*(_scaled_pieces(*term) for term in terms), strict=True):
                yield bytes_of(self._round(np.add.reduce(pieces), dtype))

        blob = _Recoded(dtype.nbytes(tensor.shape), generate, tensor._blob)
        return Tensor._lazy(dtype, tensor.shape, blob)

    def _round(self, values: Array, dtype: DType) -> Array:
        with np.errstate(over="ignore"):
            rounded = values.astype(dtype.numpy())
        if (np.isfinite(values) & ~np.isfinite(rounded)).any():
            raise RefusedError(f"the values of {self.name!r} would overflow {dtype}")
        return rounded


class Encodings:
    """How an optimizer of known algorithm and settings stores each slot."""

    def __init__(self, optimizer: Optimizer, weights: Mapping[str, Tensor]) -> None:
        self._optimizer, self._weights = optimizer, weights
        self._saved_scale = saved_loss_scale(optimizer)
        self._settings: dict[str, Mapping[str, Any]] = {
            name: group.hyperparameters for group in optimizer.groups for name in group.parameters
        }

    def of(self, parameter: str, stored_slot: str) -> Encoding:
        name = initializer_name(self._optimizer, parameter, stored_slot)
        scale = self._scale() ** algorithm_of(self._optimizer).slots[stored_slot].degree
        if stored_slot != ADVANCED:
            return Encoding(name, factor=scale)
        settings = self._settings[parameter]
        momentum, dampening, weight_decay = (float(settings[key]) for key in ADVANCING_SETTINGS)
        return Encoding(
            name,
            factor=scale * momentum,
            decay=scale * (1 - dampening) * weight_decay,
            weight=self._weights.get(parameter),
        )

    def _scale(self) -> Any:
        """Return the factor on the gradients that went into the stored slots."""
        if self._saved_scale:
            return self._saved_scale
        setting = algorithm_of(self._optimizer).scaling
        return 1 if setting is None else self._optimizer.variant.get(setting, 1)


def _scaled_pieces(factor: float, tensor: Tensor) -> Iterator[Array]:
    for chunk in tensor.chunks():
        values = np.frombuffer(chunk, tensor.dtype.numpy())
        for start in range(0, len(values), _PIECE):
            yield factor * values[start : start + _PIECE].astype(np.float64)
