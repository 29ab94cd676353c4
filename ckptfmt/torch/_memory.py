"""The bytes of live tensors, wherever they lie."""

from collections.abc import Iterator

import numpy as np
import torch

from ckptfmt._model.blob import CHUNK, Blob, Generated, copy
from ckptfmt._model.errors import UnsupportedError
from ckptfmt._model.strides import blocks


def is_plain(live: torch.Tensor) -> bool:
    """Whether its memory is the CPU's, and holds its values in C order."""
    return live.is_cpu and live.is_contiguous() and not live.is_conj() and not live.is_neg()


def memory_of(plain: torch.Tensor) -> memoryview:
    """Not by `numpy()`, after which a tensor can never be resized, as observers' buffers are."""
    return np.asarray(_Exposed(plain)).data if plain.numel() else memoryview(bytearray())


def blob_of(live: torch.Tensor) -> Blob:
    """It is copied from its device only as it is read."""
    if is_plain(live):
        return _Resident(live)

    def generate() -> Iterator[memoryview]:
        for index in blocks(tuple(live.shape), live.element_size(), 4 * CHUNK):
            yield memory_of(live.detach()[index].resolve_conj().resolve_neg().contiguous().cpu())

    return Generated(live.nbytes, generate)


class _Exposed:
    def __init__(self, plain: torch.Tensor) -> None:
        end = plain.storage_offset() * plain.element_size() + plain.nbytes
        if plain.untyped_storage().nbytes() < end:
            raise UnsupportedError("a tensor's memory has been freed")
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (plain.nbytes,),
            "data": (plain.data_ptr(), False),
        }
        self._owner = plain


class _Resident(Blob):
    __slots__ = ("_live",)
    is_random_access = True

    def __init__(self, plain: torch.Tensor) -> None:
        self._live, self.size = plain.detach(), plain.nbytes

    def read_into(self, buffer: memoryview, offset: int) -> None:
        copy(self.read(offset, len(buffer)), buffer)

    def read(self, offset: int = 0, size: int | None = None) -> memoryview:
        return memory_of(self._live)[offset : None if size is None else offset + size].toreadonly()
