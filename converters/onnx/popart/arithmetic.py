"""Between a slot's true value and the one that PopART stores, a piece at a time."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckptfmt._model.blob import Blob, Generated, bytes_of
from ckptfmt._model.dtypes import Array, DType
from ckptfmt._model.errors import RefusedError
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.tensor import Tensor, describe
from ckptfmt.converters.onnx.popart.algorithms import ALGORITHMS
from ckptfmt.converters.onnx.popart.names import ADVANCED, initializer_name, loss_scales

# The hyperparameters that go into the advanced accumulator.
ADVANCING = ("momentum", "dampening", "weight_decay")

# Elements in a piece. It divides a chunk of any dtype, so that two tensors keep pace.
_PIECE = 2**17


class _Derived(Generated):
    def __init__(self, size: int, generate: Callable[[], Iterator[memoryview]], base: Blob) -> None:
        super().__init__(size, generate)
        self.base = base


def is_read_from(value: Tensor, stored: Tensor) -> bool:
    return stored._blob is (value._blob.base if isinstance(value._blob, _Derived) else value._blob)


def saved_loss_scale(optimizer: Optimizer) -> float | None:
    """The factor on Adam's moments, which a file has where that may change."""
    values = {float(v) for tensor in loss_scales(optimizer).values() for v in tensor.numpy().flat}
    return values.pop() if len(values) == 1 else None


@dataclass(frozen=True)
class Encoding:
    """The initializer `name` holds `factor` * slot + `decay` * weight."""

    name: str
    factor: float = 1
    decay: float = 0
    weight: Tensor | None = None

    def decode(self, stored: Tensor) -> Tensor:
        if (self.factor, self.decay) == (1, 0):
            return stored
        # Without momentum nothing is left of the last step, and nothing of it is needed.
        inverse = 1 / self.factor if self.factor else 0
        # The scaling is there because float16 can't hold the true values.
        dtype = DType.FLOAT32 if stored.dtype == DType.FLOAT16 else stored.dtype
        return self._sum(stored, inverse, -self.decay * inverse, dtype)

    def encode(self, slot: Tensor, dtype: DType) -> Tensor:
        if (self.factor, self.decay, slot.dtype) == (1, 0, dtype):
            return slot
        return self._sum(slot, self.factor, self.decay, dtype)

    def _sum(self, tensor: Tensor, factor: float, decay: float, dtype: DType) -> Tensor:
        weight = self.weight if decay else None
        if decay and (weight is None or weight.shape != tensor.shape):
            found = "missing" if weight is None else describe(weight)
            raise RefusedError(
                f"{self.name!r}, {describe(tensor)}, includes its weight's decay, but that weight "
                f"is {found}"
            )

        def generate() -> Iterator[memoryview]:
            terms = [(factor, tensor), *([(decay, weight)] if weight is not None else [])]
            for pieces in zip(*(_scaled_pieces(*term) for term in terms), strict=True):
                yield bytes_of(self._narrowed(np.add.reduce(pieces), dtype))

        blob = _Derived(dtype.nbytes(tensor.shape), generate, tensor._blob)
        return Tensor._lazy(dtype, tensor.shape, blob)

    def _narrowed(self, values: Array, dtype: DType) -> Array:
        with np.errstate(over="ignore"):
            narrow = values.astype(dtype.numpy())
        if (np.isfinite(values) & ~np.isfinite(narrow)).any():
            raise RefusedError(f"the values of {self.name!r} would overflow {dtype}")
        return narrow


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
        algorithm = ALGORITHMS[self._optimizer.algorithm or ""]
        scale = self._saved_scale or self._optimizer.variant.get(algorithm.scaling or "", 1)
        scale **= algorithm.slots[stored_slot].degree
        if stored_slot != ADVANCED:
            return Encoding(name, scale)
        momentum, dampening, decay = (float(self._settings[parameter][key]) for key in ADVANCING)
        weight = self._weights.get(parameter)
        return Encoding(name, scale * momentum, scale * (1 - dampening) * decay, weight)


def _scaled_pieces(factor: float, tensor: Tensor) -> Iterator[Array]:
    for chunk in tensor.chunks():
        values = np.frombuffer(chunk, tensor.dtype.numpy())
        for start in range(0, len(values), _PIECE):
            yield factor * values[start : start + _PIECE].astype(np.float64)
