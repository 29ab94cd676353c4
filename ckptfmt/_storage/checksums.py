"""XXH3 digests of chunks, and blobs that are checked against them."""

import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import xxhash

from ckptfmt._model.blob import CHUNK, Blob, Bytes, Extent, allocate
from ckptfmt._model.errors import CheckpointError
from ckptfmt._model.tensor import Tensor
from ckptfmt._storage.threads import for_each

DIGEST_LENGTH = 16
BLANK_DIGEST = "0" * DIGEST_LENGTH

_last_chunk = threading.local()


def digest(data: Bytes) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def tensor_digest(tensor: Tensor) -> str:
    """Return a digest of dtype, shape and values. Files store it, so it may never change."""
    return digest((_form(tensor) + "".join(map(digest, tensor.chunks()))).encode())


def signatures(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Return each tensor's dtype and shape, a space, and its `tensor_digest`."""
    digests = chunk_digests(tensor._blob for tensor in tensors.values())
    return {
        name: f"{_form(tensor)} {digest((_form(tensor) + digests[tensor._blob]).encode())}"
        for name, tensor in tensors.items()
    }


def _form(tensor: Tensor) -> str:
    return f"{tensor.dtype.value}[{', '.join(map(str, tensor.shape))}]"


def chunk_digests(blobs: Iterable[Blob]) -> dict[Blob, str]:
    """Hash blobs on all the cores, and return the digests of each one's chunks, end to end."""
    spans: list[tuple[Blob, Blob]] = []
    digests: dict[Blob, str] = dict.fromkeys(blobs, "")
    for blob in digests:
        step = CHUNK if blob.is_random_access else max(blob.size, 1)
        starts = range(0, blob.size, step)
        spans += [(blob, blob.window(start, min(step, blob.size - start))) for start in starts]
    span_digests = [""] * len(spans)

    def hash_span(number: int) -> None:
        span_digests[number] = "".join(map(digest, spans[number][1].chunks()))

    for_each(hash_span, range(len(spans)))
    for (blob, _), span_digest in zip(spans, span_digests, strict=True):
        digests[blob] += span_digest
    return digests


def digest_at(digests: str, index: int) -> str:
    """Return one chunk's digest, out of those of a blob end to end."""
    return digests[index * DIGEST_LENGTH : (index + 1) * DIGEST_LENGTH]


def chunk_count(nbytes: int) -> int:
    return -(-nbytes // CHUNK)


def seal(data: bytes, at: int) -> bytes:
    """Write the digest of `data` over the blank digest at the offset `at`."""
    return data[:at] + digest(data).encode() + data[at + DIGEST_LENGTH :]


def is_sealed(data: Bytes, at: int) -> bool:
    """Return whether `data` has the digest that `seal` wrote at the offset `at`."""
    view, hasher = memoryview(data), xxhash.xxh3_64()
    for part in (view[:at], BLANK_DIGEST.encode(), view[at + DIGEST_LENGTH :]):
        hasher.update(part)
    return view[at : at + DIGEST_LENGTH] == hasher.hexdigest().encode()


class _KeptChunk(NamedTuple):
    blob: "weakref.ref[Verified]"
    number: int
    data: memoryview


class Verified(Blob):
    """Bytes that are handed out only once their chunk matches its digest.

    Where a file holds several copies, all are checked: other tools may read any of them.
    `damaged` makes the error, from the name and the offset of the bad chunk.
    """

    __slots__ = ("__weakref__", "_copies", "_damaged", "_digests", "_name", "_stored")
    has_seams = True

    def __init__(
        self,
        stored: Blob,
        digests: str,
        name: str,
        damaged: Callable[[str, int], CheckpointError],
        copies: Sequence[Blob] = (),
    ) -> None:
        self._stored, self._copies, self.size = stored, copies, stored.size
        self._digests, self._name, self._damaged = digests, name, damaged

    @property
    def is_random_access(self) -> bool:
        return all(copy.is_random_access for copy in (self._stored, *self._copies))

    def extent(self, offset: int, size: int) -> Extent | None:
        is_one_chunk = offset % CHUNK == 0 and size == min(CHUNK, self.size - offset)
        stored = self._stored.extent(offset, size) if is_one_chunk and not self._copies else None
        if stored is None or stored.digest is not None:
            return None
        return Extent(stored.file, stored.offset, digest_at(self._digests, offset // CHUNK))

    def read_into(self, buffer: memoryview, offset: int) -> None:
        if 0 < len(buffer) == self.size <= CHUNK:
            self._read_chunk(buffer, 0)
        elif buffer:
            self._read_range(buffer, offset)

    def _read_range(self, buffer: memoryview, offset: int) -> None:
        end = offset + len(buffer)

        def read_chunk(index: int) -> None:
            first, last = index * CHUNK, min((index + 1) * CHUNK, self.size)
            start, stop = max(first, offset), min(last, end)
            wanted = buffer[start - offset : stop - offset]
            if (start, stop) == (first, last):
                self._read_chunk(wanted, index)
            else:
                wanted[:] = self._whole_chunk(index, last - first)[start - first : stop - first]

        indices = range(offset // CHUNK, chunk_count(end))
        if len(indices) > 2 and self.is_random_access:
            for_each(read_chunk, indices)
        else:
            for index in indices:
                read_chunk(index)

    def _read_chunk(self, chunk: memoryview, index: int) -> None:
        for copy in (self._stored, *self._copies):
            copy.read_into(chunk, index * CHUNK)
            if digest(chunk) != digest_at(self._digests, index):
                raise self._damaged(self._name, index * CHUNK)

    def _whole_chunk(self, index: int, size: int) -> memoryview:
        """Return a checked chunk. Each thread keeps its last, for a slice with gaps comes back."""
        kept: _KeptChunk | None = getattr(_last_chunk, "kept", None)
        if kept is None or kept.blob() is not self or kept.number != index:
            chunk = allocate(size)
            self._read_chunk(chunk, index)
            kept = _last_chunk.kept = _KeptChunk(weakref.ref(self), index, chunk)
        return kept.data
