"""The bytes of live tensors, in CPU memory or on a device."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from ckptfmt._model.blob import CHUNK, Blob, Generated, copy
from ckptfmt._model.errors import UnsupportedError
from ckptfmt._model.strides import blocks
from ckptfmt._storage.signals import signals_deferred

# MPS aborts the process if two threads use it at once.
_DEVICE_LOCK = threading.Lock()


def synchronize(device: torch.device) -> None:
    """Wait for the work on every stream of a device.

    A copy waits only for its own thread's current stream, and a run may train on another.
    Devices without streams, such as the lazy one, have nothing to wait for.
    """
    if device.type == "mps":
        torch.mps.synchronize()
    elif device.type != "cpu":
        backend = getattr(torch, device.type, None)
        if backend is not None and hasattr(backend, "synchronize"):
            backend.synchronize(device)


@contextmanager
def using_device(device: torch.device) -> Iterator[None]:
    """Let this thread alone copy to or from a device, with no other work under way there."""
    if device.type == "cpu":
        yield
        return
    # A signal handler that saves would wait for the lock that its own thread holds.
    with signals_deferred(), _DEVICE_LOCK:
        synchronize(device)
        yield
        synchronize(device)


def is_plain(live: torch.Tensor) -> bool:
    """Tell whether a tensor's memory is the CPU's, and holds its values in C order."""
    return live.is_cpu and live.is_contiguous() and not live.is_conj() and not live.is_neg()


def memory_of(plain: torch.Tensor) -> memoryview:
    """Return a writable view of a plain tensor's bytes."""
    if not plain.numel():
        return memoryview(bytearray())
    return np.asarray(_ByteArrayInterface(plain)).data


def blob_of(live: torch.Tensor) -> Blob:
    """Return a tensor's bytes in C order. Nothing is copied until they are read."""
    if is_plain(live):
        return _PlainTensorBlob(live)

    def generate() -> Iterator[memoryview]:
        for index in blocks(tuple(live.shape), live.element_size(), 4 * CHUNK):
            yield memory_of(_plain_copy(live, index))

    return Generated(live.nbytes, generate)


def _plain_copy(live: torch.Tensor, index: tuple[slice, ...]) -> torch.Tensor:
    with using_device(live.device):
        block = live.detach()[index].resolve_conj().resolve_neg().contiguous().cpu()
    # A lazy device reports C order, but may deliver the order that the values came in.
    return block.contiguous()


class _ByteArrayInterface:
    """A plain tensor's memory, for NumPy.

    After `Tensor.numpy()`, a tensor could never be resized, as observers' buffers are.
    """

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


class _PlainTensorBlob(Blob):
    """The bytes of a plain tensor, read where they are."""

    __slots__ = ("_live",)
    is_random_access = True

    def __init__(self, plain: torch.Tensor) -> None:
        self._live = plain.detach()
        self.size = plain.nbytes

    def read_into(self, buffer: memoryview, offset: int) -> None:
        copy(self.read(offset, len(buffer)), buffer)

    def read(self, offset: int = 0, size: int | None = None) -> memoryview:
        end = None if size is None else offset + size
        return memory_of(self._live)[offset:end].toreadonly()
