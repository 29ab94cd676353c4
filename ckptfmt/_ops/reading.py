"""Reading many tensors at once, on all the cores."""

from collections.abc import Iterable

from ckptfmt._model.blob import Blob
from ckptfmt._model.tensor import Tensor
from ckptfmt._storage.threads import for_each


def read_through(tensors: Iterable[Tensor]) -> None:
    """Raise now whatever reading these tensors would raise later."""

    def read(blob: Blob) -> None:
        for _ in blob.chunks():
            pass

    for_each(read, dict.fromkeys(tensor._blob for tensor in tensors))


def read_all(jobs: Iterable[tuple[Tensor, memoryview]]) -> None:
    """Fill each buffer with its tensor's bytes."""
    pieces: list[tuple[Blob, memoryview, int]] = []
    for tensor, buffer in jobs:
        start = 0
        while start < len(buffer):
            end = tensor._blob.boundary_after(start)
            pieces.append((tensor._blob, buffer[start:end], start))
            start = end
    for_each(lambda piece: piece[0].read_into(*piece[1:]), pieces)
