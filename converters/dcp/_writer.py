"""The writer of a distributed checkpoint's folder, which any number of ranks can load."""

from collections import Counter
from typing import Any, NamedTuple

from ckptfmt._frameworks.torch import vocabulary
from ckptfmt._frameworks.torch.flattening import flatten
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import RefusedError, quote_names
from ckptfmt._model.pieces import Box, Grid
from ckptfmt._model.records import Global, Record
from ckptfmt._model.strides import Shape
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.tree import Path, walk
from ckptfmt._storage.loss import Loss, of_optimizer
from ckptfmt._storage.output import Output
from ckptfmt._storage.stores import store_for
from ckptfmt._storage.zip_writer import ZipWriter
from ckptfmt.converters.dcp._metadata import METADATA
from ckptfmt.converters.dcp._reader import SIDE_FILES
from ckptfmt.converters.torch.plain_archive import Censor, PlainArchive, can_hold, trusted_pickle

_DATA_FILE = "__0_0.distcp"
# A rank reads a whole chunk to take any part of it.
_CHUNK_BYTES = 2**26
_PACKAGE = "torch.distributed.checkpoint"


class _Entry(NamedTuple):
    """One archive of the data file: an object, or the chunk of a tensor at these offsets."""

    key: str
    offsets: Shape | None
    archive: PlainArchive


def write(checkpoint: Checkpoint, output: Output) -> None:
    items, side_files, lost = flatten(checkpoint)
    items, unfit = _without_unfit_tensors(items, checkpoint)
    output.lose([*lost, *unfit])
    paths = _paths_by_key([path for path, _ in items])

    censor = Censor(output)
    descriptions, entries = {}, []
    for key, (_, value) in zip(paths, items, strict=True):
        if type(value) is Tensor:
            chunks = _chunks_of(value._tagged(()))
            descriptions[key] = _describe(value, list(chunks))
            entries += [
                _Entry(key, box.corner, PlainArchive(c, censor)) for box, c in chunks.items()
            ]
        else:
            descriptions[key] = _object("metadata", "BytesStorageMetadata", None)
            entries.append(_Entry(key, None, PlainArchive(value, censor)))
    side_archives = {
        name: PlainArchive(saved, censor)
        for name, saved in side_files.items()
        if name in SIDE_FILES
    }
    censor.report()

    _begin_folder(output)
    with output.member(_DATA_FILE) as member:
        locations = _write_entries(entries, member)
    for name, archive in side_archives.items():
        with output.member(name) as member:
            archive.write(ZipWriter(member.main_file()))
    fields = {
        "state_dict_metadata": descriptions,
        "planner_data": paths,
        "storage_data": locations,
        "version": "1.0.0",
    }
    with output.member(METADATA) as member:
        member.write([trusted_pickle(_object("metadata", "Metadata", fields))])


def _without_unfit_tensors(
    items: list[tuple[Path, Any]], checkpoint: Checkpoint
) -> tuple[list[tuple[Path, Any]], list[Loss]]:
    """Return the items that torch can hold, and a loss for each of the others."""
    weights = {weight._identity for weight in checkpoint.weights.values()}
    kept, lost = [], []
    for path, value in items:
        unfit = [v for _, v in walk(value, path) if type(v) is Tensor and not can_hold(v)]
        if not unfit:
            kept.append((path, value))
            continue
        text = f"{_key_of(path)!r}, since torch has no {unfit[0].dtype} of its shape"
        is_weight = unfit[0]._identity in weights
        lost.append(Loss(text, weights=1) if is_weight else of_optimizer(text, value))
    return kept, lost


def _key_of(path: Path) -> str:
    return ".".join(map(str, path))


def _paths_by_key(paths: list[Path]) -> dict[str, Path]:
    keys = list(map(_key_of, paths))
    if repeated := [key for key, count in Counter(keys).items() if count > 1]:
        raise RefusedError(
            f"several values would have the keys {quote_names(repeated)}; rename one"
        )
    return dict(zip(keys, paths, strict=True))


def _chunks_of(tensor: Tensor) -> dict[Box, Tensor]:
    if tensor.nbytes <= _CHUNK_BYTES or tensor.dtype.bits < 8:
        return {Box.whole(_torch_shape(tensor)): tensor}
    grid = Grid.in_runs(tensor.shape, _CHUNK_BYTES * 8 // tensor.dtype.bits)
    return {box: tensor._box(box) for box in map(grid.box, grid.cells())}


def _torch_shape(tensor: Tensor) -> Shape:
    """Return a tensor's shape as torch has it, which counts 4-bit floats in pairs."""
    return (*tensor.shape[:-1], tensor.shape[-1] // 2) if tensor.dtype.bits < 8 else tensor.shape


def _describe(tensor: Tensor, boxes: list[Box]) -> Record:
    # The dtype, the layout, requires_grad, the memory format and pin_memory.
    properties = (
        Global("torch", vocabulary.DTYPE_NAMES[tensor.dtype]),
        Record(Global("torch.serialization", "_get_layout"), ("torch.strided",)),
        False,
        Record(Global(f"{_PACKAGE}.metadata", "_MEM_FORMAT_ENCODING"), (0,)),
        False,
    )
    chunks = [{"offsets": _size(box.corner), "sizes": _size(box.shape)} for box in boxes]
    fields = {
        "properties": _object("metadata", "TensorProperties", properties),
        "size": _size(_torch_shape(tensor)),
        "chunks": [_object("metadata", "ChunkStorageMetadata", chunk) for chunk in chunks],
    }
    return _object("metadata", "TensorStorageMetadata", fields)


def _begin_folder(output: Output) -> None:
    """Start a folder that replaces a distributed checkpoint, and spares the files beside one."""
    old_names = {} if output.path is None else store_for(output.path).list(output.path)
    was_checkpoint = METADATA in old_names

    def is_replaced(name: str) -> bool:
        is_data = name.endswith(".distcp") and "/" not in name
        return is_data or (was_checkpoint and name in SIDE_FILES)

    output.as_folder(owns=is_replaced, keeps=lambda _: was_checkpoint)


def _write_entries(entries: list[_Entry], member: Output) -> dict[Record, Record]:
    """Write the archives end to end, and return where each is."""
    file, start = member.main_file(), 0
    locations = {}
    for key, offsets, archive in entries:
        length = archive.write(ZipWriter(file, start))
        index = {"fqn": key, "offset": None if offsets is None else _size(offsets), "index": None}
        location = {"relative_path": _DATA_FILE, "offset": start, "length": length}
        locations[_object("metadata", "MetadataIndex", index)] = _object(
            "filesystem", "_StorageInfo", location
        )
        start += length
    return locations


def _object(module: str, name: str, state: Any) -> Record:
    return Record(Global(f"{_PACKAGE}.{module}", name), new=True, state=state)


def _size(shape: Shape) -> Record:
    return Record(Global("torch", "Size"), (shape,))
