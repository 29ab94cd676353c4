"""Copying blobs into a file in one pass, with their checksums made along the way."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from zlib_ng import zlib_ng

from ckptfmt._model.blob import CHUNK, Blob, Bytes
from ckptfmt._storage.checksums import digest
from ckptfmt._storage.temporary import TemporaryFile
from ckptfmt._storage.threads import for_each

# Smaller pieces are gathered into one write: a system call each would cost more than the copy.
_SMALL = 2**16


@dataclass(slots=True)
class Sums:
    """The checksums of one blob."""

    digests: str
    crc32: int


@dataclass(slots=True)
class _Piece:
    offset: int
    data: Bytes | None
    size: int
    is_postponed: bool
    digest: str = ""
    crc32: int = 0


def pump(
    file: TemporaryFile, placed: Sequence[tuple[int, Blob]], *, crc32: bool = False
) -> list[Sums]:
    """Write each blob at its offset. One thread reads on while the others hash and write."""
    pieces: list[list[_Piece]] = [[] for _ in placed]

    def is_postponed(blob: Blob) -> bool:
        return file.postpones and blob.size >= _SMALL

    def batches() -> Iterator[list[_Piece]]:
        batch: list[_Piece] = []
        for (offset, blob), own in zip(placed, pieces, strict=True):
            for chunk in blob.chunks():
                piece = _Piece(offset, chunk, len(chunk), is_postponed(blob))
                own.append(piece)
                if batch and not _continues(batch, piece):
                    yield batch
                    batch = []
                if piece.size < _SMALL and not piece.is_postponed:
                    batch.append(piece)
                else:
                    yield [piece]
                offset += piece.size
        if batch:
            yield batch

    def write(batch: list[_Piece]) -> None:
        parts = []
        for piece in batch:
            data, piece.data = piece.data, None
            assert data is not None
            piece.digest = digest(data)
            piece.crc32 = zlib_ng.crc32(data) if crc32 else 0
            parts.append(data)
        joined = parts[0] if len(parts) == 1 else b"".join(parts)
        if not batch[0].is_postponed:
            file.write_at(batch[0].offset, joined)
        if file.progress is not None:
            file.progress(len(joined))

    for_each(write, batches())
    all_sums = [Sums("".join([piece.digest for piece in own]), _crc32(own)) for own in pieces]
    for (offset, blob), sums in zip(placed, all_sums, strict=True):
        if is_postponed(blob):
            file.postpone(offset, blob, sums.digests)
    return all_sums


def _continues(batch: list[_Piece], piece: _Piece) -> bool:
    adjacent = batch[-1].offset + batch[-1].size == piece.offset
    return (
        adjacent
        and piece.size < _SMALL
        and not piece.is_postponed
        and piece.offset - batch[0].offset < CHUNK // 4
    )


def _crc32(pieces: list[_Piece]) -> int:
    crc = 0
    for piece in pieces:
        crc = zlib_ng.crc32_combine(crc, piece.crc32, piece.size) if crc else piece.crc32
    return crc


def end_to_end(start: int, blobs: Sequence[Blob]) -> list[tuple[int, Blob]]:
    placed = []
    for blob in blobs:
        placed.append((start, blob))
        start += blob.size
    return placed
