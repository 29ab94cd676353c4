"""Copying a checkpoint out of the way of training."""

from typing import Any

import numpy as np

from ckptfmt._model.blob import Blob, InMemory, allocate
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.flat import entries
from ckptfmt._model.pieces import Part
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.transform import transform
from ckptfmt._ops.reading import read_all

_CACHE_LINE = 64


class Snapshots:
    """Takes each copy into the same memory: fresh pages would cost more than the copy."""

    def __init__(self) -> None:
        self._memory = allocate(0)

    def take(self, checkpoint: Checkpoint) -> Checkpoint:
        """The copy is valid until the next is taken."""
        tensors = {entry.tensor._identity: _held(entry.tensor) for entry in entries(checkpoint)}
        starts, end = [], 0
        for tensor in tensors.values():
            starts.append(end)
            end += tensor.nbytes + -tensor.nbytes % _CACHE_LINE
        if end > len(self._memory):
            self._memory = allocate(0)  # Let the old go first.
            # State such as a loss history grows a little with every save.
            self._memory = allocate(end + end // 16)
        jobs = [
            (tensor, self._memory[start : start + tensor.nbytes])
            for tensor, start in zip(tensors.values(), starts, strict=True)
        ]
        read_all(jobs)
        data = {identity: InMemory(own) for identity, (_, own) in zip(tensors, jobs, strict=True)}
        copies: dict[object, Tensor] = {}

        def copied(value: Any) -> Any:
            if type(value) is Tensor:
                if value._identity not in copies:
                    copies[value._identity] = _with_data(value, data[value._identity])
                return copies[value._identity]._tagged(value._tags)
            return value.copy() if type(value) is np.ndarray else value

        return transform(checkpoint, copied)


def _held(tensor: Tensor) -> Tensor:
    """As much of it as this process has."""
    blob = tensor._blob
    return Tensor._lazy(tensor.dtype, blob.box.shape, blob.local) if type(blob) is Part else tensor


def _with_data(tensor: Tensor, data: Blob) -> Tensor:
    blob = tensor._blob
    own = Part(blob.size, blob.box, data, is_unique=blob.is_unique) if type(blob) is Part else data
    return Tensor._lazy(tensor.dtype, tensor.shape, own)
