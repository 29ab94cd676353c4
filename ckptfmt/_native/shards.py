"""One shard of a folder: a sealed safetensors file of pieces, with their digests."""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import msgspec

from ckptfmt._model import limits
from ckptfmt._model.blob import Blob
from ckptfmt._model.errors import InvalidFileError, StorageError
from ckptfmt._model.tensor import Tensor
from ckptfmt._native import container, schema, sealed
from ckptfmt._native.packing import held_as
from ckptfmt._native.unpacking import check_digests
from ckptfmt._storage.checksums import BLANK_DIGEST, DIGEST_LENGTH, Verified, chunk_count
from ckptfmt._storage.output import Output
from ckptfmt._storage.parallel_reads import read_through
from ckptfmt._storage.source import Source

DEFAULT_SHARD_BYTES = 5 * 10**9
DIGESTS_KEY = "ckptfmt.shard"
NAME = re.compile(r"shard-[0-9-]{1,40}-(?P<checksum>[0-9a-f]{16})\.ckptfmt")
# A shard is drafted under the name of its folder's manifest, and linked under its own.
DRAFTS = re.compile(rf"ckptfmt\.json|{NAME.pattern}")
# The most that a header's entry takes, besides its key and digests, and for each dimension.
_ENTRY_BYTES, _DIMENSION_BYTES = 100, 18


class Piece(NamedTuple):
    """A piece as it lies in its shard."""

    tensor: Tensor
    offset: int
    digests: str


def grouped(pieces: Iterable[tuple[str, Tensor]], limit: int) -> Iterator[dict[str, Tensor]]:
    """Share out keyed pieces among shards that are at most so large, and have no key twice."""
    shard: dict[str, Tensor] = {}
    size = header_size = 0
    header_limit = limits.HEADER_BYTES // 4  # The rest is for a manifest, which repeats the keys.
    for key, piece in pieces:
        entry_size = _most_header_bytes(key, piece)
        is_full = size + piece.nbytes > limit or header_size + entry_size > header_limit
        if shard and (key in shard or is_full):
            yield shard
            shard, size, header_size = {}, 0, 0
        shard[key] = piece
        size += piece.nbytes
        header_size += entry_size
    if shard:
        yield shard


def _most_header_bytes(key: str, piece: Tensor) -> int:
    digests = DIGEST_LENGTH * chunk_count(piece.nbytes)
    return len(msgspec.json.encode(key)) + digests + _ENTRY_BYTES + _DIMENSION_BYTES * piece.ndim


def write(output: Output, label: str, pieces: Mapping[str, Tensor]) -> schema.ShardEntry:
    """Put a shard beside the output's main file."""
    held = _as_held(pieces)
    file = output.side_file()
    entry = _entry(label, held, sealed.write(file, held, partial(_metadata, held)))
    output.keep(file, entry.name)
    return entry


def planned(
    label: str, pieces: Mapping[str, Tensor], digests: container.Digests
) -> schema.ShardEntry:
    """Return what `write` would, given the digests of the pieces' chunks."""
    held = _as_held(pieces)
    return _entry(label, held, sealed.header_for(held, _metadata(held, digests)))


def _as_held(pieces: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key: held_as(piece, container.holds) for key, piece in pieces.items()}


def _metadata(held: Mapping[str, Tensor], digests: container.Digests | None) -> dict[str, str]:
    if digests is None:
        return {DIGESTS_KEY: BLANK_DIGEST * _chunks_in(held)}
    return {DIGESTS_KEY: "".join(digests[key] for key in sorted(held))}


def _entry(label: str, held: Mapping[str, Tensor], header: bytes) -> schema.ShardEntry:
    name = f"shard-{label}-{sealed.checksum_of(header)}.ckptfmt"
    return schema.ShardEntry(name, len(header) + sum(piece.nbytes for piece in held.values()))


def is_sound(path: str) -> bool:
    """Tell whether a shard can be read in full, and has the content that its name stands for."""
    try:
        with Source(path) as source:
            read_through(_checked(key, piece) for key, piece in read(source.blob, path).items())
    except (InvalidFileError, StorageError):
        return False
    return True


def _checked(key: str, piece: Piece) -> Tensor:
    def damaged(name: str, offset: int) -> InvalidFileError:
        return InvalidFileError(f"the piece of {name!r} is damaged at its byte {offset}")

    tensor = piece.tensor
    return Tensor._lazy(
        tensor.dtype, tensor.shape, Verified(tensor._blob, piece.digests, key, damaged)
    )


def read(blob: Blob, name: str) -> dict[str, Piece]:
    """Read the header of the shard that the manifest has under this name."""
    header = sealed.read_header(blob)
    if not name.endswith(f"-{sealed.checksum_of(header)}.ckptfmt"):
        raise InvalidFileError(
            "this is not the shard that the manifest means; fetch or restore the folder again",
            rule="shard-file",
        )
    metadata, tensors, offsets = container.parse_with_offsets(blob, header)
    digests = metadata.get(DIGESTS_KEY, "")
    check_digests(digests, _chunks_in(tensors), None)
    pieces, start = {}, 0
    for key in sorted(tensors):
        end = start + DIGEST_LENGTH * chunk_count(tensors[key].nbytes)
        pieces[key] = Piece(tensors[key], offsets[key], digests[start:end])
        start = end
    return pieces


def _chunks_in(tensors: Mapping[str, Tensor]) -> int:
    return sum(chunk_count(tensor.nbytes) for tensor in tensors.values())
