"""Writing the folder form: the shards first, and the manifest last."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from math import prod

from ckptfmt._model.blob import Blob
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import StorageError, UnsupportedError, quote_names
from ckptfmt._model.pieces import Grid
from ckptfmt._model.tensor import Tensor
from ckptfmt._native import schema, shards
from ckptfmt._native.packing import NATIVE_FOLDER, Packing, held_as
from ckptfmt._storage.output import Output
from ckptfmt._storage.stores import store_for
from ckptfmt._storage.temporary import remove_abandoned

MANIFEST = "ckptfmt.json"


class Written(Blob):
    """The bytes of a tensor that other processes have put into the folder already.

    Attributes:
        shards: the name of the shard that has each piece, in the grid's order.
    """

    def __init__(self, size: int, key: str, grid: Grid, shards: Sequence[str]) -> None:
        self.size, self.key, self.grid, self.shards = size, key, grid, shards
        self.content: Blob | None = None

    def read_into(self, buffer: memoryview, offset: int) -> None:
        if self.content is None:
            raise UnsupportedError(f"{self.key!r} can't be read while it is being saved")
        self.content.read_into(buffer, offset)


def enter(output: Output) -> str:
    """Make the output a folder, and return where its shards go."""
    output.enter(MANIFEST)
    folder = os.path.dirname(output.beside(MANIFEST))
    if not output.options.dry_run:
        with suppress(OSError):  # A URL has no such leftovers.
            remove_abandoned(folder, shards.DRAFTS)
    return folder


def write(
    checkpoint: Checkpoint, output: Output, written: Sequence[schema.ShardEntry] = ()
) -> None:
    """Into an output that has been entered. `written` are the shards of other processes."""
    packing, listed = Packing(checkpoint, NATIVE_FOLDER), list(written)
    limit = output.options.max_shard_size or shards.DEFAULT_SHARD_BYTES
    own = {k: _cut(t, limit) for k, t in packing.tensors.items() if type(t._blob) is not Written}
    homes: dict[str, list[str]] = {key: [] for key in own}
    pieces = ((key, piece) for key, (cut, grid) in own.items() for piece in _pieces(cut, grid))
    for number, shard in enumerate(shards.grouped(pieces, limit)):
        listed.append(shards.write(output, f"{number:05}", shard))
        for key in shard:
            homes[key].append(listed[-1].name)
    numbers = {shard.name: number for number, shard in enumerate(listed)}
    grids: dict[tuple[Grid, tuple[int, ...]], int] = {}
    for entry in packing.entries:
        blob = packing.tensors[entry.key]._blob
        if type(blob) is not Written:
            blob = Written(blob.size, entry.key, own[entry.key][1], homes[entry.key])
        name = entry.key if entry.name is None else entry.name
        grid = blob.grid, tuple(numbers[own] for own in blob.shards)
        entry.key, entry.name = blob.key, None if name == blob.key else name
        entry.xxh3, entry.grid = "", grids.setdefault(grid, len(grids))
    packing.add_folder(listed, [schema.GridEntry(grid.lengths, own) for grid, own in grids])
    output.main_file().write_at(0, packing.manifest())
    if not output.options.dry_run:
        output.supersede(_check_shards(output, listed))


def remove(folder: str) -> None:
    """Delete a folder's own files. It stops being a checkpoint first."""
    store_for(folder).remove(os.path.join(folder, MANIFEST))
    remove_unfinished(folder)


def remove_unfinished(folder: str) -> None:
    """Delete the shards of a folder that has no manifest, and the folder if that was all."""
    store = store_for(folder)
    names = store.listing(folder)
    if MANIFEST in names:
        return
    for name in filter(shards.NAME.fullmatch, names):
        store.remove(os.path.join(folder, name))
    with suppress(OSError):
        remove_abandoned(folder, shards.DRAFTS)
    store.remove_folder(folder)


def as_cut(tensor: Tensor) -> Tensor:
    """Elements narrower than a byte are cut as bytes."""
    return held_as(tensor, lambda own: own.dtype.bits >= 8)


def _cut(tensor: Tensor, limit: int) -> tuple[Tensor, Grid]:
    tensor = as_cut(tensor)
    return tensor, Grid.in_runs(tensor.shape, limit * 8 // tensor.dtype.bits)


def _pieces(tensor: Tensor, grid: Grid) -> Iterator[Tensor]:
    start = 0
    for cell in grid.cells():
        shape = grid.box(cell).shape
        size = prod(shape) * tensor.dtype.bits // 8
        yield Tensor._lazy(tensor.dtype, shape, tensor._blob.window(start, size))
        start += size


def _check_shards(output: Output, listed: Sequence[schema.ShardEntry]) -> set[str]:
    """Refuse to commit without every shard. Returns those that an earlier save left."""
    folder = os.path.dirname(output.beside(MANIFEST))
    found = {name: facts.size for name, facts in store_for(folder).listing(folder).items()}
    if absent := [shard.name for shard in listed if found.get(shard.name) != shard.size]:
        raise StorageError(
            f"{quote_names(absent)} can't be found where they were written; every process must see the "
            "same folder, and no other save may be going into it"
        )
    return set(filter(shards.NAME.fullmatch, found)) - {shard.name for shard in listed}
