"""Reading many tensors at once, on all the cores."""

from collections.abc import Iterable

from ckptfmt._model.blob import CHUNK, Blob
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
        step = CHUNK if tensor._blob.is_random_access else max(1, len(buffer))
        pieces += [(tensor._blob, buffer[at : at + step], at) for at in range(0, len(buffer), step)]
    for_each(lambda piece: piece[0].read_into(*piece[1:]), pieces)
