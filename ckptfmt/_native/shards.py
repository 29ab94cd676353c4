"""One shard of a folder: a sealed safetensors file of pieces, with their digests."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from ckptfmt._model.blob import Blob
from ckptfmt._model.errors import InvalidFileError
from ckptfmt._model.tensor import Tensor
from ckptfmt._native import container, schema, sealed
from ckptfmt._native.packing import held_as
from ckptfmt._native.unpacking import check_digests
from ckptfmt._storage.checksums import BLANK_DIGEST, DIGEST_LENGTH, chunk_count
from ckptfmt._storage.output import Output

DEFAULT_SHARD_BYTES = 5 * 10**9
DIGESTS_KEY = "ckptfmt.shard"
NAME = re.compile(r"shard-[0-9-]{1,40}-(?P<checksum>[0-9a-f]{16})\.ckptfmt")
# A shard is drafted under the name of its folder's manifest.
DRAFTS = re.compile(r"ckptfmt\.json")


class Piece(NamedTuple):
    """A piece as it lies in its shard."""

    tensor: Tensor
    offset: int
    digests: str


def grouped(pieces: Iterable[tuple[str, Tensor]], limit: int) -> Iterator[dict[str, Tensor]]:
    """Share out keyed pieces among shards that are at most so large, and have no key twice."""
    shard: dict[str, Tensor] = {}
    size = 0
    for key, piece in pieces:
        if shard and (key in shard or size + piece.nbytes > limit):
            yield shard
            shard, size = {}, 0
        shard[key] = piece
        size += piece.nbytes
    if shard:
        yield shard


def write(output: Output, label: str, pieces: Mapping[str, Tensor]) -> schema.ShardEntry:
    """Put a shard beside the output's main file."""
    held = {key: held_as(piece, container.holds) for key, piece in pieces.items()}

    def metadata(digests: container.Digests | None) -> dict[str, str]:
        if digests is None:
            return {DIGESTS_KEY: BLANK_DIGEST * _chunks_in(held)}
        return {DIGESTS_KEY: "".join(digests[key] for key in sorted(held))}

    file = output.side_file()
    header = sealed.write(file, held, metadata)
    name = f"shard-{label}-{sealed.checksum_of(header)}.ckptfmt"
    output.keep(file, name)
    return schema.ShardEntry(name, len(header) + sum(piece.nbytes for piece in held.values()))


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
