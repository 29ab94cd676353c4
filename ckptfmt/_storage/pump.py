"""Copying blobs into a file in one pass, with their checksums made along the way.

A tensor may change at any moment, so the checksums are always made from the very bytes that are
written, and never from a second look at the tensor's memory.
"""

from collections.abc import Iterator, Sequence

from msgspec import Struct
from zlib_ng import zlib_ng

from ckptfmt._model.blob import CHUNK, Blob, Bytes, allocate, copy
from ckptfmt._storage.checksums import digest
from ckptfmt._storage.drafts import TemporaryFile, changed_while_saved
from ckptfmt._storage.threads import for_each

# Smaller blobs are gathered into one write: a system call each would cost more than the copy.
_SMALL = 2**16
# From this size on, a map of what was written costs less than a copy of it.
_WORTH_A_MAP = 2**19

# A blob, and its offset in the file.
Placed = tuple[int, Blob]


class Sums(Struct, gc=False):
    """The checksums of one blob."""

    digests: str = ""
    crc32: int = 0


class _Batch(Struct):
    """One write: a chunk of a large blob, or several small blobs that lie end to end.

    Attributes:
        totals: for each part, the sums of the blob that it belongs to.
        unread: a chunk that is left for its worker to read, in place of `parts`.
        digests, crcs, sizes: of each part, once it is written.
    """

    offset: int
    totals: list[Sums]
    parts: list[Bytes]
    is_postponed: bool = False
    unread: Blob | None = None
    digests: list[str] = []
    crcs: list[int] = []
    sizes: list[int] = []


def pump(file: TemporaryFile, placed: Sequence[Placed], *, crc32: bool = False) -> list[Sums]:
    """Write each blob at its offset, and return its checksums."""
    if placed:
        start = min(offset for offset, _ in placed)
        file.expect(start, max(offset + blob.size for offset, blob in placed) - start)
    all_sums = [Sums() for _ in placed]
    batches: list[_Batch] = []

    def remembered() -> Iterator[_Batch]:
        for batch in _batches(placed, all_sums, postpones=file.postpones):
            batches.append(batch)
            yield batch

    # The threads take turns to draw a batch, and so to read what must be read in order.
    for_each(lambda batch: _write(file, batch, crc32=crc32), remembered())
    for batch in batches:
        for sums, part_digest in zip(batch.totals, batch.digests, strict=True):
            sums.digests += part_digest
        for sums, crc, size in zip(batch.totals, batch.crcs, batch.sizes, strict=False):
            sums.crc32 = zlib_ng.crc32_combine(sums.crc32, crc, size) if sums.crc32 else crc
    _check_copies(placed, all_sums)
    if file.postpones:
        for (offset, blob), sums in zip(placed, all_sums, strict=True):
            if blob.size >= _SMALL:
                file.postpone(offset, blob, sums.digests)
    return all_sums


def _write(file: TemporaryFile, batch: _Batch, *, crc32: bool) -> None:
    """Write a batch, and leave its checksums in it in place of its data."""

    def take_sums(parts: Sequence[Bytes]) -> None:
        batch.digests = list(map(digest, parts))
        if crc32:
            batch.crcs, batch.sizes = list(map(zlib_ng.crc32, parts)), list(map(len, parts))

    parts = batch.parts if batch.unread is None else [batch.unread.read()]
    batch.parts, batch.unread = [], None
    data = parts[0] if len(parts) == 1 else b"".join(parts)
    if _is_borrowed(data) and len(data) >= _WORTH_A_MAP and file.can_map:
        with file.write_and_map(batch.offset, data) as written:
            take_sums([written])
    else:
        # A postponed chunk is checked again as it is sent, but its CRC must be of the same bytes.
        is_read_twice = crc32 or not (batch.is_postponed or file.discards)
        if _is_borrowed(data) and is_read_twice:
            data = _copy_of(data)
            parts = [data]
        take_sums(parts)
        if not batch.is_postponed:
            file.write_at(batch.offset, data)
    if file.progress is not None:
        file.progress(len(data))


def _is_borrowed(data: Bytes) -> bool:
    """Return whether this is a live tensor's own memory, which a blob lends as a read-only view."""
    return isinstance(data, memoryview) and data.readonly


def _copy_of(data: Bytes) -> memoryview:
    buffer = allocate(len(data))
    copy(memoryview(data), buffer)
    return buffer


def _check_copies(placed: Sequence[Placed], all_sums: list[Sums]) -> None:
    """Raise unless a blob that was written twice, as a tied weight is, was the same each time."""
    first_digests: dict[Blob, str] = {}
    for (_, blob), sums in zip(placed, all_sums, strict=True):
        if first_digests.setdefault(blob, sums.digests) != sums.digests:
            raise changed_while_saved()


def _batches(
    placed: Sequence[Placed], all_sums: list[Sums], *, postpones: bool
) -> Iterator[_Batch]:
    """Cut the large blobs into chunks, and gather the small ones."""
    gathered, end = _Batch(0, [], []), 0
    for (offset, blob), sums in zip(placed, all_sums, strict=True):
        if blob.size >= _SMALL and _has_independent_chunks(blob):
            for start in range(0, blob.size, CHUNK):
                unread = blob.window(start, min(CHUNK, blob.size - start))
                yield _Batch(offset + start, [sums], [], postpones, unread)
        elif blob.size >= _SMALL:
            for chunk in blob.chunks():
                yield _Batch(offset, [sums], [chunk], postpones)
                offset += len(chunk)
        elif blob.size:
            if offset != end or end - gathered.offset > CHUNK // 4:
                if gathered.parts:
                    yield gathered
                gathered = _Batch(offset, [], [])
            gathered.totals.append(sums)
            gathered.parts.append(blob.tobytes())
            end = offset + blob.size
    if gathered.parts:
        yield gathered


def _has_independent_chunks(blob: Blob) -> bool:
    """Return whether any thread can read any chunk without repeating another's work."""
    return blob.is_random_access and all(
        blob.boundary_after(start) == min(start + CHUNK, blob.size)
        for start in range(0, blob.size, CHUNK)
    )


def end_to_end(start: int, blobs: Sequence[Blob]) -> list[Placed]:
    """Place blobs one after the other, from an offset on."""
    placed = []
    for blob in blobs:
        placed.append((start, blob))
        start += blob.size
    return placed
