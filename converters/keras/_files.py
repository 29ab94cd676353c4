"""Reading and writing Keras's files. Only those of Keras 3 are written."""

import os
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from ckptfmt._frameworks.keras import from_tree, legacy
from ckptfmt._frameworks.keras.layout import NAME, SUFFIXES, Archive, FileTree
from ckptfmt._frameworks.keras.to_tree import to_tree, unplaced_counters
from ckptfmt._model.blob import Blob, Joined
from ckptfmt._model.checkpoint import Checkpoint, layout_of
from ckptfmt._model.dtypes import DType
from ckptfmt._model.errors import CheckpointError, InvalidFileError, UnsupportedError
from ckptfmt._storage import zip_reader
from ckptfmt._storage.files import open_path
from ckptfmt._storage.format import ReadResult
from ckptfmt._storage.output import Output
from ckptfmt._storage.pump import pump
from ckptfmt._storage.source import Source, parsing
from ckptfmt._storage.zip_writer import ZipWriter
from ckptfmt.converters.hdf5.contents import Contents, contents_of
from ckptfmt.converters.hdf5.structure import (
    DTYPE_TAG,
    MANIFEST,
    allocate,
    creating,
    restore_structure,
)
from ckptfmt.converters.keras import _shards
from ckptfmt.converters.keras._archive import CONFIG, METADATA, WEIGHTS_FILE, open_archive


def is_keras_hdf5(source: Source) -> bool:
    """Tell whether an HDF5 file is Keras's. One with our manifest is not, whatever its paths."""
    try:
        tree = _tree_of(source.once(contents_of))
    except CheckpointError:  # The HDF5 reader says what is wrong.
        return False
    # A shard may lack the first variable of its only layer.
    is_keras_3 = from_tree.is_keras_3(tree) or _shards.is_named_as_shard(source)
    return MANIFEST not in tree.tensors and (legacy.is_legacy(tree) or is_keras_3)


def read(source: Source) -> ReadResult:
    # A config is free-form, so one that isn't Keras's can fail in any way.
    with parsing("the Keras file"):
        is_zip = not source.is_folder and bool(zip_reader.directory(source))
        if index := _shards.index_of(source):
            return _read_shards(source, index)
        if is_zip or source.is_folder:
            weights_file, archive = open_archive(source)
            contents = contents_of(source, weights_file)
            result = from_tree.to_checkpoint(_tree_of(contents), source.assumed, archive)
        else:
            contents = source.once(contents_of)
            result = _read_bare_file(_tree_of(contents), source)
    return replace(
        result,
        notes=(*contents.notes, *result.notes),
        checksums="crc32" if is_zip else None,
        rewrite=partial(_rewrite, layout_of(result.checkpoint, NAME)),
    )


def _read_shards(source: Source, index: _shards.Index) -> ReadResult:
    shards = [contents_of(source, source.sibling(name)) for name in index.shards]
    tree = _shards.joined(index, list(map(_tree_of, shards)))
    result = from_tree.to_checkpoint(tree, source.assumed)
    notes = [note for contents in shards for note in contents.notes]
    if not _shards.is_index(source):
        notes.append(f"it is one of {len(shards)} shards, which are all read")
    return replace(
        result,
        notes=(*notes, *result.notes),
        rewrite=partial(_rewrite, layout_of(result.checkpoint, NAME)),
    )


def _read_bare_file(tree: FileTree, source: Source) -> ReadResult:
    if legacy.is_legacy(tree):
        return legacy.to_checkpoint(tree)
    _shards.check_not_a_shard(source, tree)
    if from_tree.is_keras_3(tree):
        return from_tree.to_checkpoint(tree, source.assumed)
    raise InvalidFileError("this HDF5 file is not laid out as Keras's are; try the format hdf5")


def _tree_of(contents: Contents) -> FileTree:
    return FileTree(
        tensors=contents.tensors,
        groups=contents.empty_groups,
        attributes=contents.attributes,
        texts=contents.texts,
    )


def write(checkpoint: Checkpoint, output: Output) -> None:
    """Write a checkpoint in the layout that it was read from."""
    tree, archive, lost = to_tree(checkpoint, layout_of(checkpoint, NAME), _container_of(output))
    output.lose([*lost, *unplaced_counters(checkpoint)])
    _write_file(tree, archive, output)


def _rewrite(layout: Mapping[str, Any], checkpoint: Checkpoint, output: Output) -> None:
    """Write the result of a reset in the target's layout, which decides what counters there are."""
    tree, archive, lost = to_tree(checkpoint, layout, _container_of(output))
    output.lose(lost)
    _write_file(tree, archive, output)


def _container_of(output: Output) -> str | None:
    """Return the container that an output's suffix asks for, if any."""
    for container, suffix in SUFFIXES.items():
        if output.name.lower().endswith(suffix):
            return container
    return None


def _write_file(tree: FileTree, archive: Archive | None, output: Output) -> None:
    weights_file = _as_hdf5(tree)
    if archive is None:
        pump(output.main_file(), [(0, weights_file)])
        return
    writer = ZipWriter(output.main_file())
    writer.add_bytes(METADATA, archive.metadata.encode())
    writer.add_bytes(CONFIG, archive.config.encode())
    members = {name: asset._blob for name, asset in archive.assets.items()}
    members[WEIGHTS_FILE] = weights_file
    writer.add([(name, b"", blob) for name, blob in members.items()])
    writer.finish()


def _as_hdf5(tree: FileTree) -> Blob:
    """Return the bytes of a tree's HDF5 file, without reading its tensors yet.

    h5py lays out a sparse file with a hole for each tensor, and the tensors are spliced in.
    """
    for path, tensor in tree.tensors.items():
        if not tensor.dtype.in_numpy and tensor.dtype != DType.BFLOAT16:
            raise UnsupportedError(f"Keras can't load {tensor.dtype}, which {path!r} would be")
    with tempfile.TemporaryDirectory() as folder:
        sparse_path = os.path.join(folder, WEIGHTS_FILE)
        offsets = _lay_out(tree, sparse_path)
        # The open file outlives its folder, for an upload reads it once more.
        sparse = open_path(sparse_path)

    parts: list[Blob] = []
    end = 0
    for path in sorted(offsets, key=offsets.__getitem__):
        tensor = tree.tensors[path]
        if tensor.nbytes:
            parts += [sparse.window(end, offsets[path] - end), tensor._blob]
            end = offsets[path] + tensor.nbytes
    parts.append(sparse.window(end, sparse.size - end))
    return Joined([part for part in parts if part.size])


def _lay_out(tree: FileTree, file_path: str) -> dict[str, int]:
    """Write all of an HDF5 file but the tensors' data, and return where each one's belongs."""
    with creating(file_path) as root:
        try:
            offsets = {path: allocate(root, path, tensor) for path, tensor in tree.tensors.items()}
        except (AttributeError, TypeError, ValueError) as error:
            raise UnsupportedError(f"its Keras layout no longer fits: {error}") from None
        for path, tensor in tree.tensors.items():
            if not tensor.dtype.in_numpy:
                root[path].attrs[DTYPE_TAG] = tensor.dtype.value
        restore_structure(root, tree.groups, tree.texts, tree.attributes)
    return offsets
