"""Writing the folder form: the shards first, and the manifest last."""

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from math import prod

from ckptfmt._model.blob import Blob
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.collector import gc_paused
from ckptfmt._model.errors import StorageError, UnsupportedError, quote_names
from ckptfmt._model.pieces import Grid
from ckptfmt._model.tensor import Tensor
from ckptfmt._native import schema, shards
from ckptfmt._native.packing import NATIVE_FOLDER, Packing, check_manifest_size, held_as
from ckptfmt._native.sharing import Outgoing, Sharing, write_shards
from ckptfmt._native.unpacking import name_of
from ckptfmt._storage.output import Output
from ckptfmt._storage.stores import store_for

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
    return os.path.dirname(output.beside(MANIFEST))


def write(
    checkpoint: Checkpoint,
    output: Output,
    written: Sequence[schema.ShardEntry] = (),
    sharing: Sharing | None = None,
) -> None:
    """Write into an output that has been entered. `written` are the shards of other processes."""
    packing = Packing(checkpoint, NATIVE_FOLDER)
    blobs = {key: tensor._blob for key, tensor in packing.tensors.items()}
    placed = {key: blob for key, blob in blobs.items() if isinstance(blob, Written)}
    unwritten = {key: tensor for key, tensor in packing.tensors.items() if key not in placed}
    new_shards, newly_placed = _write_shards(unwritten, output, sharing)
    all_shards = [*written, *new_shards]
    with gc_paused(len(blobs)):
        _describe_pieces(packing, placed | newly_placed, all_shards)
    manifest = packing.manifest()
    check_manifest_size(manifest, MANIFEST)
    output.main_file().write_at(0, manifest)
    if not output.options.dry_run:
        output.supersede(_check_shards(output, all_shards))


def _write_shards(
    tensors: Mapping[str, Tensor], output: Output, sharing: Sharing | None
) -> tuple[list[schema.ShardEntry], dict[str, Written]]:
    """Cut tensors into shards, and return those and where each tensor went."""
    limit = output.options.max_shard_size or shards.DEFAULT_SHARD_BYTES
    cut = {key: as_cut(tensor) for key, tensor in tensors.items()}
    grid_for = cache(Grid.in_runs)
    grids = {key: grid_for(each.shape, limit * 8 // each.dtype.bits) for key, each in cut.items()}
    pieces = (
        Outgoing(key, piece, tensors[key]._identity)
        for key in cut
        for piece in _pieces(cut[key], grids[key])
    )
    entries, shard_names = write_shards(output, pieces, sharing)
    with gc_paused(len(cut)):
        placed = {key: Written(cut[key].nbytes, key, grids[key], shard_names[key]) for key in cut}
    return entries, placed


def _describe_pieces(
    packing: Packing, placed: Mapping[str, Written], all_shards: list[schema.ShardEntry]
) -> None:
    """Put into the manifest which shard has which piece. Tensors cut alike share a grid."""
    shard_numbers = {shard.name: number for number, shard in enumerate(all_shards)}
    grid_numbers: dict[tuple[Grid, tuple[int, ...]], int] = {}
    for entry in packing.entries:
        place = placed[entry.key]
        name = name_of(entry)
        # Another process chose the key in its shards.
        entry.key = place.key
        entry.name = None if name == place.key else name
        entry.xxh3 = ""
        layout = place.grid, tuple(shard_numbers[shard] for shard in place.shards)
        entry.grid = grid_numbers.setdefault(layout, len(grid_numbers))
    grids = [schema.GridEntry(grid.lengths, numbers) for grid, numbers in grid_numbers]
    packing.add_folder(all_shards, grids)


def remove(folder: str) -> None:
    """Delete a folder's own files. It stops being a checkpoint first."""
    store_for(folder).remove(os.path.join(folder, MANIFEST))
    remove_unfinished(folder)


def remove_unfinished(folder: str) -> None:
    """Delete the shards of a folder that has no manifest, and the folder if that was all."""
    store = store_for(folder)
    names = store.list(folder)
    if MANIFEST in names:
        return
    for name in filter(shards.NAME.fullmatch, names):
        store.remove(os.path.join(folder, name))
    store.remove_abandoned(folder, shards.DRAFTS)
    store.remove_folder(folder)


def as_cut(tensor: Tensor) -> Tensor:
    """Return a tensor as it is cut into pieces: as bytes, if its elements are narrower."""
    return held_as(tensor, lambda candidate: candidate.dtype.bits >= 8)


def _pieces(tensor: Tensor, grid: Grid) -> Iterator[Tensor]:
    """Yield the pieces of a grid whose cells lie end to end."""
    if grid.only_cell is not None:
        yield tensor
        return
    start = 0
    for cell in grid.cells():
        shape = grid.box(cell).shape
        size = prod(shape) * tensor.dtype.bits // 8
        yield Tensor._lazy(tensor.dtype, shape, tensor._blob.window(start, size))
        start += size


def _check_shards(output: Output, listed: Sequence[schema.ShardEntry]) -> set[str]:
    """Refuse to commit without every shard. Returns those that an earlier save left."""
    folder = os.path.dirname(output.beside(MANIFEST))
    sizes = {name: info.size for name, info in store_for(folder).list(folder).items()}
    if absent := [shard.name for shard in listed if sizes.get(shard.name) != shard.size]:
        raise StorageError(
            f"{quote_names(absent)} can't be found where they were written; every process must "
            "see the same folder, and no other save may be going into it"
        )
    return set(filter(shards.NAME.fullmatch, sizes)) - {shard.name for shard in listed}
