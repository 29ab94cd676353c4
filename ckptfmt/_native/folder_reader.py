"""Reading the folder form. Opening it takes the manifest and a listing, and no shard."""

import os
import threading
from array import array
from bisect import bisect_left
from collections import defaultdict
from functools import lru_cache, partial
from math import prod
from typing import NamedTuple

from ckptfmt._model import limits
from ckptfmt._model.blob import Blob
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.dtypes import DType
from ckptfmt._model.errors import InvalidFileError, UsageError, some
from ckptfmt._model.pieces import Cell, Grid, Tiled
from ckptfmt._model.strides import Shape
from ckptfmt._model.tensor import Tensor, describe
from ckptfmt._native import schema, shards, unpacking
from ckptfmt._native.folder_writer import MANIFEST
from ckptfmt._native.packing import stand_in
from ckptfmt._storage.checksums import DIGEST_LENGTH, Verified, chunk_count
from ckptfmt._storage.files import OpenFile, is_url
from ckptfmt._storage.source import Source, blaming

# There may be more shards than a process may have open files.
_OPEN_FILES = 64


class _Index(NamedTuple):
    """Where a shard's pieces are. Arrays, since a folder can have millions."""

    tensors: "array[int]"
    offsets: "array[int]"
    first_digests: "array[int]"
    digests: str


def detect(source: Source) -> bool:
    """By the shards too, so that an unfinished folder is refused for what it is."""
    if source.is_folder:
        return is_folder(source.listing())
    return source.head.startswith(b'{"ckptfmt":')


def is_folder(names: list[str]) -> bool:
    return MANIFEST in names or any(map(shards.NAME.fullmatch, names))


def read(source: Source) -> Checkpoint:
    if source.is_folder:
        if MANIFEST not in source.listing():
            raise InvalidFileError(
                f"the folder has no {MANIFEST}, so it is no checkpoint: its save did not finish",
                rule="folder-manifest",
            )
        name = source.name
        source.enter(MANIFEST)
        source.name = name
    if source.blob.size > limits.MANIFEST_BYTES:
        raise InvalidFileError(
            f"{MANIFEST} is over the limit of {limits.MANIFEST_BYTES:,} bytes",
            rule="folder-manifest",
        )
    manifest = unpacking.parse(bytes(source.blob.read()), schema.FOLDER)
    return unpacking.build(source, manifest, _Folder(source, manifest).tensors)


class _Folder:
    def __init__(self, source: Source, manifest: schema.Manifest) -> None:
        self._manifest, self._verify = manifest, source.verify
        self._name = source.name.removesuffix(MANIFEST)
        _check_files(source, manifest.shards)
        self._openers = [source.opener(shard.name) for shard in manifest.shards]
        is_local = not is_url(source.path or "")
        self._file = lru_cache(_OPEN_FILES if is_local else None)(self._open)
        self._piece = lru_cache(_OPEN_FILES)(self._find_piece)
        self._is_closed = False
        source.on_close(self._close)
        self._indexes: dict[int, _Index] = {}
        self._locks = [threading.Lock() for _ in manifest.shards]
        self._grids = [_grid(entry, len(manifest.shards)) for entry in manifest.grids]
        # Each tensor's dtype as it is cut, and the tensors of each grid.
        self._dtypes: list[DType] = []
        self._users: dict[int, list[int]] = defaultdict(list)
        self.tensors = [self._tensor(*item) for item in enumerate(manifest.tensors)]
        self._cells: list[list[tuple[int, Cell]]] = [[] for _ in manifest.shards]
        for grid in self._users:
            for shard, cell in zip(
                manifest.grids[grid].shards, self._grids[grid].cells(), strict=True
            ):
                self._cells[shard].append((grid, cell))
        if idle := [
            s.name for s, cells in zip(manifest.shards, self._cells, strict=True) if not cells
        ]:
            raise InvalidFileError(f"no tensor has a piece in {some(idle)}", rule="shard-match")
        _check_sizes(self.tensors, manifest.shards)
        # Like a single file, a folder of few shards outlasts being replaced.
        for number in range(min(_OPEN_FILES, len(manifest.shards)) if is_local else 0):
            self._file(number)

    def _tensor(self, number: int, entry: schema.TensorEntry) -> Tensor:
        dtype, shape = unpacking.form_of(entry)
        cut_as, cut_shape = (dtype, shape) if dtype.bits >= 8 else stand_in(dtype, shape)
        grid = entry.grid
        is_fit = (
            grid is not None and grid < len(self._grids) and self._grids[grid].shape == cut_shape
        )
        if grid is None or not is_fit or entry.xxh3 or entry.copies:
            raise InvalidFileError(
                f"tensor {entry.key!r} must have a grid of its shape, and no digests or copies",
                rule="tensor-grid",
            )
        self._dtypes.append(cut_as)
        self._users[grid].append(number)
        piece = partial(self._piece, number, grid)
        blob = Tiled(self._grids[grid], cut_as.bits // 8, piece, is_random_access=True)
        return Tensor._lazy(dtype, shape, blob)

    def _find_piece(self, tensor: int, grid: int, cell: Cell) -> Blob:
        shard = self._manifest.grids[grid].shards[self._grids[grid].number(cell)]
        index, size = (
            self._index(shard),
            self._dtypes[tensor].nbytes(self._grids[grid].box(cell).shape),
        )
        at = bisect_left(index.tensors, tensor)
        blob = _InShard(self, shard, index.offsets[at], size)
        if not self._verify:
            return blob
        first = index.first_digests[at]
        digests = index.digests[first : first + DIGEST_LENGTH * chunk_count(size)]
        name = unpacking.name_of(self._manifest.tensors[tensor])
        return Verified(blob, digests, name, partial(_damaged, self._path(shard)))

    def _index(self, shard: int) -> _Index:
        with self._locks[shard], blaming(self._path(shard)):
            if shard not in self._indexes:
                self._indexes[shard] = self._read_index(shard)
        return self._indexes[shard]

    def _read_index(self, shard: int) -> _Index:
        found = shards.read(self._file(shard), self._manifest.shards[shard].name)
        wanted: list[tuple[int, Shape]] = []
        for grid, cell in self._cells[shard]:
            shape = self._grids[grid].box(cell).shape
            wanted += [(tensor, shape) for tensor in self._users[grid]]
        tensors, offsets, firsts, digests, length = array("q"), array("q"), array("q"), [], 0
        for tensor, shape in sorted(wanted):
            key, dtype = self._manifest.tensors[tensor].key, self._dtypes[tensor]
            if (piece := found.pop(key, None)) is None:
                raise _mismatch(f"lacks its piece of {key!r}")
            form = piece.tensor.dtype, piece.tensor.shape
            if form != (dtype, shape) and form != stand_in(dtype, shape):
                raise _mismatch(
                    f"has {key!r} as {describe(piece.tensor)}, not {dtype}{list(shape)}"
                )
            tensors.append(tensor)
            offsets.append(piece.offset)
            firsts.append(length)
            digests.append(piece.digests)
            length += len(piece.digests)
        if found:
            raise _mismatch(f"also holds {some(found)}")
        return _Index(tensors, offsets, firsts, "".join(digests))

    def _path(self, shard: int) -> str:
        return os.path.join(self._name, self._manifest.shards[shard].name)

    def _open(self, shard: int) -> OpenFile:
        """A file that drops out of the cache closes once nothing reads it."""
        if self._is_closed:
            raise UsageError("the checkpoint is closed; read its tensors first", path=self._name)
        return self._openers[shard]()

    def _close(self) -> None:
        self._is_closed = True
        self._file.cache_clear()


class _InShard(Blob):
    """A piece's bytes, which keep no file open."""

    __slots__ = ("_folder", "_offset", "_shard")
    is_random_access = True

    def __init__(self, folder: _Folder, shard: int, offset: int, size: int) -> None:
        self._folder, self._shard, self._offset, self.size = folder, shard, offset, size

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self._folder._file(self._shard).read_into(buffer, self._offset + offset)


def _check_files(source: Source, listed: list[schema.ShardEntry]) -> None:
    unpacking.unique(((shard.name, None) for shard in listed), "shard")
    for shard in listed:
        facts = source.facts(shard.name) if shards.NAME.fullmatch(shard.name) else None
        if facts is None or facts.size != shard.size:
            state = (
                "is missing" if facts is None else f"has {facts.size:,} bytes, not {shard.size:,}"
            )
            raise InvalidFileError(
                f"the shard {shard.name!r} {state}; fetch or restore the whole folder again",
                rule="shard-file",
            )


def _check_sizes(tensors: list[Tensor], listed: list[schema.ShardEntry]) -> None:
    """Before anything is allocated for a tensor."""
    needed, there = sum(tensor.nbytes for tensor in tensors), sum(shard.size for shard in listed)
    if needed > there:
        raise InvalidFileError(
            f"the tensors take {needed:,} bytes, and the shards have {there:,}", rule="shard-match"
        )


def _grid(entry: schema.GridEntry, shard_count: int) -> Grid:
    counts = [len(own) for own in entry.lengths[: limits.RANK + 1]]
    is_sound = (
        len(counts) <= limits.RANK
        and prod(counts) == len(entry.shards) == len(set(entry.shards))
        and all(shard < shard_count for shard in entry.shards)
        and all(length > 0 for own in entry.lengths for length in own)
    )
    if not is_sound:
        raise InvalidFileError(
            "a grid must have positive lengths, and a shard of its own for each piece",
            rule="tensor-grid",
        )
    return Grid(entry.lengths)


def _damaged(path: str, name: str, offset: int) -> InvalidFileError:
    return InvalidFileError(
        f"tensor {name!r} is damaged: the chunk at byte {offset} of its piece doesn't match its "
        "checksum; fetch or restore this shard again",
        path=path,
        rule="data-checksum",
        tensor=name,
    )


def _mismatch(difference: str) -> InvalidFileError:
    return InvalidFileError(
        f"the shard doesn't match the manifest: it {difference}", rule="shard-match"
    )
