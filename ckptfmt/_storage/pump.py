"""Copying blobs into a file in one pass, with their checksums made along the way."""

from collections.abc import Iterator, Sequence

from msgspec import Struct
from zlib_ng import zlib_ng

from ckptfmt._model.blob import CHUNK, Blob, Bytes
from ckptfmt._storage.checksums import digest
from ckptfmt._storage.temporary import TemporaryFile
from ckptfmt._storage.threads import for_each

# Smaller blobs are gathered into one write: a system call each would cost more than the copy.
_SMALL = 2**16


class Sums(Struct, gc=False):
    """The checksums of one blob."""

    digests: str = ""
    crc32: int = 0


class _Batch(Struct):
    """One write: a chunk of a large blob, or several small blobs that lie end to end."""

    offset: int
    owners: list[Sums]
    parts: list[Bytes]
    is_postponed: bool = False
    # A chunk that is left for its worker to read, in place of `parts`.
    unread: Blob | None = None
    sizes: list[int] = []
    digests: list[str] = []
    crcs: list[int] = []


def pump(
    file: TemporaryFile, placed: Sequence[tuple[int, Blob]], *, crc32: bool = False
) -> list[Sums]:
    """Write each blob at its offset. Threads take turns with what must be read in order."""
    if placed:
        start = min(offset for offset, _ in placed)
        file.expect(start, max(offset + blob.size for offset, blob in placed) - start)
    all_sums = [Sums() for _ in placed]
    done: list[_Batch] = []

    def in_order() -> Iterator[_Batch]:
        for batch in _batches(placed, all_sums, postpones=file.postpones):
            done.append(batch)
            yield batch

    def write(batch: _Batch) -> None:
        parts = batch.parts if batch.unread is None else [batch.unread.read()]
        batch.parts, batch.unread = [], None
        batch.digests = list(map(digest, parts))
        if crc32:
            batch.crcs, batch.sizes = list(map(zlib_ng.crc32, parts)), list(map(len, parts))
        data = parts[0] if len(parts) == 1 else b"".join(parts)
        if not batch.is_postponed:
            file.write_at(batch.offset, data)
        if file.progress is not None:
            file.progress(len(data))

    for_each(write, in_order())
    for batch in done:
        for sums, own in zip(batch.owners, batch.digests, strict=True):
            sums.digests += own
        for sums, crc, size in zip(batch.owners, batch.crcs, batch.sizes, strict=False):
            sums.crc32 = zlib_ng.crc32_combine(sums.crc32, crc, size) if sums.crc32 else crc
    for (offset, blob), sums in zip(placed, all_sums, strict=True) if file.postpones else ():
        if blob.size >= _SMALL:
            file.postpone(offset, blob, sums.digests)
    return all_sums


def _batches(
    placed: Sequence[tuple[int, Blob]], all_sums: list[Sums], *, postpones: bool
) -> Iterator[_Batch]:
    gathered, end = _Batch(0, [], []), 0
    for (offset, blob), sums in zip(placed, all_sums, strict=True):
        if blob.size >= _SMALL and _has_independent_chunks(blob):
            for at in range(0, blob.size, CHUNK):
                unread = blob.window(at, min(CHUNK, blob.size - at))
                yield _Batch(offset + at, [sums], [], postpones, unread)
        elif blob.size >= _SMALL:
            for chunk in blob.chunks():
                yield _Batch(offset, [sums], [chunk], postpones)
                offset += len(chunk)
        elif blob.size:
            if offset != end or end - gathered.offset > CHUNK // 4:
                if gathered.parts:
                    yield gathered
                gathered = _Batch(offset, [], [])
            gathered.owners.append(sums)
            gathered.parts.append(blob.tobytes())
            end = offset + blob.size
    if gathered.parts:
        yield gathered


def _has_independent_chunks(blob: Blob) -> bool:
    return blob.is_random_access and all(
        blob.boundary_after(at) == min(at + CHUNK, blob.size) for at in range(0, blob.size, CHUNK)
    )


def end_to_end(start: int, blobs: Sequence[Blob]) -> list[tuple[int, Blob]]:
    placed = []
    for blob in blobs:
        placed.append((start, blob))
        start += blob.size
    return placed
