"""XXH3 digests of chunks, and blobs that are checked against them."""

from collections.abc import Callable, Sequence

import xxhash

from ckptfmt._model.blob import CHUNK, Blob, Bytes, allocate
from ckptfmt._model.errors import CheckpointError
from ckptfmt._storage.threads import for_each

DIGEST_LENGTH = 16
BLANK_DIGEST = "0" * DIGEST_LENGTH


def digest(data: Bytes) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def chunk_count(nbytes: int) -> int:
    return -(-nbytes // CHUNK)


def seal(data: bytes, at: int) -> bytes:
    """Write the digest of `data` over the blank digest at the offset `at`."""
    return data[:at] + digest(data).encode() + data[at + DIGEST_LENGTH :]


def is_sealed(data: Bytes, at: int) -> bool:
    view, hasher = memoryview(data), xxhash.xxh3_64()
    for part in (view[:at], BLANK_DIGEST.encode(), view[at + DIGEST_LENGTH :]):
        hasher.update(part)
    return view[at : at + DIGEST_LENGTH] == hasher.hexdigest().encode()


class Verified(Blob):
    """Bytes that are handed out only once their chunk matches its digest.

    Where a file holds several copies, all are checked: other tools may read any of them.
    """

    __slots__ = ("_copies", "_damaged", "_digests", "_name")

    def __init__(
        self,
        copies: Sequence[Blob],
        digests: str,
        name: str,
        damaged: Callable[[str, int], CheckpointError],
    ) -> None:
        self._copies, self._digests, self._name, self._damaged = copies, digests, name, damaged
        self.size = copies[0].size

    @property
    def is_random_access(self) -> bool:
        return all(copy.is_random_access for copy in self._copies)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        end = offset + len(buffer)

        def read_chunk(index: int) -> None:
            first, last = index * CHUNK, min((index + 1) * CHUNK, self.size)
            start, stop = max(first, offset), min(last, end)
            wanted = buffer[start - offset : stop - offset]
            chunk = wanted if (start, stop) == (first, last) else allocate(last - first)
            expected = self._digests[index * DIGEST_LENGTH : (index + 1) * DIGEST_LENGTH]
            for copy in self._copies:
                copy.read_into(chunk, first)
                if digest(chunk) != expected:
                    raise self._damaged(self._name, first)
            if chunk is not wanted:
                wanted[:] = chunk[start - first : stop - first]

        indices = range(offset // CHUNK, chunk_count(end) if buffer else 0)
        if len(indices) > 2 and self.is_random_access:
            for_each(read_chunk, indices)
        else:
            for index in indices:
                read_chunk(index)
