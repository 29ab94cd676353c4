"""Copies of a checkpoint that training can't change."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from ckptfmt._model.blob import Blob, InMemory, allocate
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.flat import trees
from ckptfmt._model.pieces import Part, held_part
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.transform import transform
from ckptfmt._model.tree import walk
from ckptfmt._storage.parallel_reads import read_all

_CACHE_LINE = 64


class Snapshots:
    """The memory that each copy is taken into: fresh pages would cost more than the copy."""

    def __init__(self) -> None:
        self._memory = allocate(0)

    def take(self, checkpoint: Checkpoint) -> Checkpoint:
        """Return a copy, which is valid until the next is taken."""
        return self.copy_values(checkpoint)()

    def copy_values(self, checkpoint: Checkpoint) -> Callable[[], Checkpoint]:
        """Copy the values now, and return a function that builds the checkpoint from them later."""
        values = list(_values(checkpoint))
        # Each array is kept beside its copy, so that its id is not reused.
        arrays = {id(value): (value, value.copy()) for value in values if type(value) is np.ndarray}
        blobs = {
            value._identity: held_part(value._blob) for value in values if type(value) is Tensor
        }
        buffers = self._buffers([blob.size for blob in blobs.values()])
        read_all(zip(blobs.values(), buffers, strict=True))
        return partial(_with_copies, checkpoint, dict(zip(blobs, buffers, strict=True)), arrays)

    def _buffers(self, sizes: list[int]) -> list[memoryview]:
        starts, end = [], 0
        for size in sizes:
            starts.append(end)
            end += size + -size % _CACHE_LINE
        if end > len(self._memory):
            self._memory = allocate(0)  # Let the old go first.
            # State such as a loss history grows a little with every save.
            self._memory = allocate(end + end // 16)
        return [self._memory[at : at + size] for at, size in zip(starts, sizes, strict=True)]


def _values(checkpoint: Checkpoint) -> Iterator[Any]:
    """Yield everything that may be a tensor or an array."""
    yield from checkpoint.weights.values()
    for optimizer in checkpoint.optimizers.values():
        for slots in optimizer.slots.values():
            yield from slots.values()
    for root, tree in trees(checkpoint):
        for _, value in walk(tree, root, atoms=False):
            yield value


def _with_copies(
    checkpoint: Checkpoint, buffers: dict[object, memoryview], arrays: dict[int, Any]
) -> Checkpoint:
    """Return the checkpoint with each tensor and array replaced by its copy, and its ties kept."""
    copies: dict[object, Tensor] = {}

    def copied(value: Any) -> Any:
        if type(value) is not Tensor:
            return arrays[id(value)][1] if id(value) in arrays else value
        if value._identity not in copies:
            old = value._blob
            blob: Blob = InMemory(buffers[value._identity])
            if type(old) is Part:
                blob = Part(old.size, old.box, blob, is_unique=old.is_unique)
            copies[value._identity] = Tensor._lazy(value.dtype, value.shape, blob)
        return copies[value._identity]._tagged(value._tags)

    return transform(checkpoint, copied)
