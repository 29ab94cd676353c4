"""Copying a checkpoint out of the way of training."""

from typing import Any

import numpy as np

from ckptfmt._model.blob import InMemory, allocate
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.flat import entries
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
        tensors = {entry.tensor._identity: entry.tensor for entry in entries(checkpoint)}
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
        copies = {t._identity: Tensor._lazy(t.dtype, t.shape, InMemory(data)) for t, data in jobs}

        def copied(value: Any) -> Any:
            if type(value) is Tensor:
                return copies[value._identity]._tagged(value._tags)
            return value.copy() if type(value) is np.ndarray else value

        return transform(checkpoint, copied)
