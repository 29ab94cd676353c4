"""Reading the folder form. Opening it takes the manifest and a listing, and no shard."""

import os
import resource
import threading
from array import array
from bisect import bisect_left
from functools import lru_cache, partial
from itertools import accumulate
from typing import NamedTuple

from ckptfmt._model import limits
from ckptfmt._model.blob import Blob, Extent
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.collector import gc_paused
from ckptfmt._model.errors import InvalidFileError, UsageError, quote_names
from ckptfmt._model.pieces import Cell, Tiled
from ckptfmt._model.tensor import Tensor, describe
from ckptfmt._native import schema, shards, unpacking
from ckptfmt._native.folder_layout import Layout
from ckptfmt._native.folder_writer import MANIFEST
from ckptfmt._native.packing import stand_in
from ckptfmt._storage.checksums import DIGEST_LENGTH, Verified, chunk_count
from ckptfmt._storage.files import OpenFile, is_url
from ckptfmt._storage.signals import signals_deferred
from ckptfmt._storage.source import Source, errors_at

# How many shards are kept open, by the process's limit. There may be more than that allows.
_FEWEST_OPEN, _MOST_OPEN = 64, 512
_CACHED_PIECES = 64


class _Index(NamedTuple):
    """Where a shard's pieces are. Arrays, since a folder can have millions."""

    tensors: "array[int]"
    offsets: "array[int]"
    first_digests: "array[int]"
    digests: str


class _Refusal(NamedTuple):
    """Why a shard is invalid. The error itself would keep the file open, by its traceback."""

    message: str
    rule: str | None


def detect(source: Source) -> bool:
    """Recognise a folder or its manifest. Shards alone count, to be refused as unfinished."""
    if source.is_folder:
        return is_folder(source.listing())
    return source.head.startswith(b'{"ckptfmt":')


def is_folder(names: list[str]) -> bool:
    """Return whether a folder with these entries is a native one, finished or not."""
    return MANIFEST in names or any(map(shards.NAME.fullmatch, names))


def read(source: Source) -> Checkpoint:
    """Open a folder, or the manifest in one."""
    folder = source.name if source.is_folder else os.path.dirname(source.name)
    if source.is_folder:
        _enter(source)
    manifest = read_manifest(source)
    _check_files(source, manifest.shards)
    with gc_paused(len(manifest.tensors)):
        return unpacking.build(manifest, _Folder(source, folder, manifest).tensors())


def read_manifest(source: Source) -> schema.Manifest:
    """Parse a folder's manifest, without a look at its shards."""
    if source.blob.size > limits.MANIFEST_BYTES:
        raise InvalidFileError(
            f"{MANIFEST} is over the limit of {limits.MANIFEST_BYTES:,} bytes",
            rule="folder-manifest",
        )
    return unpacking.parse(bytes(source.blob.read()), schema.FOLDER)


def _enter(source: Source) -> None:
    """Turn a folder's source to its manifest, under the folder's name."""
    info = source.facts(MANIFEST)
    if info is None:
        raise InvalidFileError(
            f"the folder has no {MANIFEST}, so it is no checkpoint: its save did not finish",
            rule="folder-manifest",
        )
    # A pipe or a device has no size, and reading one might never end.
    if info.is_folder or not info.size:
        raise InvalidFileError(
            f"{MANIFEST} is empty or not a file; fetch or restore the folder again",
            rule="folder-manifest",
        )
    name = source.name
    source.enter(MANIFEST)
    source.name = name


class _Folder:
    """The shards, each opened and matched with the manifest when a piece of it is first wanted."""

    def __init__(self, source: Source, name: str, manifest: schema.Manifest) -> None:
        self._name, self._manifest, self._verify = name, manifest, source.verify
        self._layout = Layout(manifest)
        self._paths = [os.path.join(name, shard.name) for shard in manifest.shards]
        self._openers = [source.opener(shard.name) for shard in manifest.shards]
        is_local = not is_url(source.path or "")
        most_open = _open_file_allowance()
        self._file = lru_cache(most_open if is_local else None)(self._open)
        self._piece = lru_cache(_CACHED_PIECES)(self._find_piece)
        self._is_closed = False
        source.on_close(self._close)
        self._indexes: dict[int, _Index | _Refusal] = {}
        self._locks = [threading.Lock() for _ in manifest.shards]
        if is_local:
            # Like a single file, a folder whose shards are all open outlasts being replaced.
            for number in range(min(most_open, len(manifest.shards))):
                self._file(number)

    def tensors(self) -> list[Tensor]:
        """Return the manifest's tensors, in its order."""
        layout, tensors = self._layout, []
        for number, form in enumerate(layout.forms):
            grid, itemsize = layout.grids[number], layout.cut_as[number].bits // 8
            blob = Tiled(grid, itemsize, partial(self._piece, number), is_random_access=True)
            tensors.append(Tensor._lazy(*form, blob))
        return tensors

    def _find_piece(self, tensor: int, cell: Cell) -> Blob:
        layout = self._layout
        shard = layout.shard_of(tensor, cell)
        size = layout.cut_as[tensor].nbytes(layout.grids[tensor].box(cell).shape)
        index = self._index(shard)
        position = bisect_left(index.tensors, tensor)
        blob = _InShard(self, shard, index.offsets[position], size)
        if not self._verify:
            return blob
        first = index.first_digests[position]
        digests = index.digests[first : first + DIGEST_LENGTH * chunk_count(size)]
        name = unpacking.name_of(self._manifest.tensors[tensor])
        return Verified(blob, digests, name, partial(_damaged, self._paths[shard]))

    def _index(self, shard: int) -> _Index:
        if isinstance(index := self._indexes.get(shard), _Index):
            return index
        with self._locks[shard], errors_at(self._paths[shard]):
            if shard not in self._indexes:
                try:
                    self._indexes[shard] = self._read_index(shard)
                except InvalidFileError as error:
                    # Validation goes on to the next tensor, which must not parse it all again.
                    self._indexes[shard] = _Refusal(error.message, error.rule)
            index = self._indexes[shard]
            if isinstance(index, _Refusal):
                raise InvalidFileError(index.message, rule=index.rule)
        return index

    def _read_index(self, shard: int) -> _Index:
        """Read a shard's header, and check that it has just the pieces that the manifest says."""
        stored = shards.read(self._file(shard), self._manifest.shards[shard].name)
        pieces = {}
        for tensor, shape in self._layout.pieces_in(shard):
            key, dtype = self._manifest.tensors[tensor].key, self._layout.cut_as[tensor]
            if (piece := stored.pop(key, None)) is None:
                raise _mismatch(f"lacks its piece of {key!r}")
            form = piece.tensor.dtype, piece.tensor.shape
            if form != (dtype, shape) and form != stand_in(dtype, shape):
                raise _mismatch(
                    f"has {key!r} as {describe(piece.tensor)}, not {dtype}{list(shape)}"
                )
            pieces[tensor] = piece
        if stored:
            raise _mismatch(f"also holds {quote_names(stored)}")
        tensors = array("q", sorted(pieces))
        digests = [pieces[tensor].digests for tensor in tensors]
        return _Index(
            tensors,
            array("q", (pieces[tensor].offset for tensor in tensors)),
            array("q", accumulate(map(len, digests), initial=0)),
            "".join(digests),
        )

    def _open(self, shard: int) -> OpenFile:
        """Open a shard. Once it drops out of the cache, it closes when nothing reads it."""
        if self._is_closed:
            raise UsageError("the checkpoint is closed; read its tensors first", path=self._name)
        return self._openers[shard]()

    def _close(self) -> None:
        self._is_closed = True
        with signals_deferred():  # The files close in finalizers, which would swallow a Ctrl-C.
            self._file.cache_clear()


class _InShard(Blob):
    """A piece's bytes, which keep no file open."""

    __slots__ = ("_folder", "_offset", "_shard")
    is_random_access = True

    def __init__(self, folder: _Folder, shard: int, offset: int, size: int) -> None:
        self._folder, self._shard, self._offset, self.size = folder, shard, offset, size

    def extent(self, offset: int, size: int) -> Extent | None:
        return self._folder._file(self._shard).extent(self._offset + offset, size)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self._folder._file(self._shard).read_into(buffer, self._offset + offset)


def _open_file_allowance() -> int:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return max(_FEWEST_OPEN, min(limit // 16, _MOST_OPEN))


def _check_files(source: Source, listed: list[schema.ShardEntry]) -> None:
    """Raise unless every shard is there, with the size that the manifest says."""
    unpacking.unique(((shard.name, None) for shard in listed), "shard")
    for shard in listed:
        info = source.facts(shard.name)
        if not shards.NAME.fullmatch(shard.name):
            state = "doesn't have a shard's name"
        elif info is None or info.is_folder:
            state = "is missing"
        elif info.size != shard.size:
            state = f"has {info.size:,} bytes, not {shard.size:,}"
        elif not info.size:
            state = "is empty or not a file"
        else:
            continue
        raise InvalidFileError(
            f"the shard {shard.name!r} {state}; fetch or restore the whole folder again",
            rule="shard-file",
        )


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
