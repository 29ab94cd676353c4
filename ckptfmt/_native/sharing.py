"""Shards that several folders have in common.

A shard's name follows from its content. So one that an earlier folder has under the name that a
new one would get need not be written: it is linked on a disk, and copied by an object store.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ckptfmt._model.blob import Blob
from ckptfmt._model.tensor import Tensor
from ckptfmt._native import schema, shards
from ckptfmt._storage.checksums import chunk_digests
from ckptfmt._storage.output import Output
from ckptfmt._storage.stores import FileInfo

# No other shard's label has three parts.
SHARED_NAME = re.compile(r"shard-[0-9]+-[0-9]+-[0-9]+-[0-9a-f]{16}\.ckptfmt")


class Earlier(NamedTuple):
    """A shard of an earlier folder.

    Attributes:
        is_sound: whether that is known without reading it.
    """

    path: str
    info: FileInfo
    is_sound: bool


@dataclass
class Sharing:
    """What a save in the making may have in common with others.

    Attributes:
        groups: a tensor's identity → a number, if the tensor is to go into a shared shard. Only
            those of one number go together.
        earlier: the shards that can be taken over, by name.
        digests: those of each chunk, for the blobs that have been hashed already.
        found_damage: whether an earlier shard turned out to be damaged, and was written anew.
    """

    groups: Mapping[object, int]
    earlier: Mapping[str, Earlier]
    digests: Mapping[Blob, str]
    found_damage: bool = field(default=False, init=False)

    def put(self, output: Output, label: str, pieces: Mapping[str, Tensor]) -> schema.ShardEntry:
        """Put a shard beside the output's main file: an earlier one, if it is equal and sound."""
        if self.earlier:
            entry = entry_for(label, pieces, self.digests)
            earlier = self.earlier.get(entry.name)
            if (
                earlier is not None
                and self._is_sound(earlier, entry)
                and output.keep_shared(earlier.path, earlier.info, entry.name)
            ):
                return entry
        return shards.write(output, label, pieces)

    def _is_sound(self, earlier: Earlier, entry: schema.ShardEntry) -> bool:
        if earlier.info.size == entry.size and (earlier.is_sound or shards.is_sound(earlier.path)):
            return True
        self.found_damage = True
        return False


class Outgoing(NamedTuple):
    """A piece that is to be written.

    Attributes:
        identity: that of its tensor.
    """

    key: str
    piece: Tensor
    identity: object


def write_shards(
    output: Output, pieces: Iterable[Outgoing], sharing: Sharing | None, rank: int | None = None
) -> tuple[list[schema.ShardEntry], dict[str, list[str]]]:
    """Put one process's pieces into shards.

    Returns the shards, and for each key the names of those that have its pieces, in order.
    """
    limit = output.options.max_shard_size or shards.DEFAULT_SHARD_BYTES
    groups = {} if sharing is None else sharing.groups
    by_group: dict[int | None, list[tuple[str, Tensor]]] = defaultdict(list)
    for key, piece, identity in pieces:
        by_group[groups.get(identity)].append((key, piece))
    entries = []
    homes: dict[str, list[str]] = defaultdict(list)
    for group, members in by_group.items():
        for number, shard in enumerate(shards.grouped(members, limit)):
            if sharing is None or group is None:
                label = f"{number:05}" if rank is None else f"{rank:05}-{number:03}"
                entry = shards.write(output, label, shard)
            else:
                label = f"{rank or 0:05}-{group:03}-{number:03}"
                entry = sharing.put(output, label, dict(sorted(shard.items())))
            entries.append(entry)
            for key in shard:
                homes[key].append(entry.name)
    return entries, homes


def entry_for(
    label: str, pieces: Mapping[str, Tensor], known: Mapping[Blob, str]
) -> schema.ShardEntry:
    """Return the name and size that a shard would have. `known` saves hashing some blobs again."""
    blobs = {key: piece._blob for key, piece in pieces.items()}
    computed = chunk_digests(blob for blob in blobs.values() if blob not in known)
    digests = {key: known[blob] if blob in known else computed[blob] for key, blob in blobs.items()}
    return shards.planned(label, pieces, digests)


def shared_in(folder: str, files: Mapping[str, FileInfo], *, are_sound: bool) -> dict[str, Earlier]:
    """Return the shared shards among a folder's files."""
    return {
        name: Earlier(os.path.join(folder, name), info, are_sound)
        for name, info in files.items()
        if SHARED_NAME.fullmatch(name) and not info.is_folder
    }
