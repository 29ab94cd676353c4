"""Reading an HDF5 file, with our manifest or without, and writing one with it."""

from dataclasses import replace
from typing import Any
from urllib.parse import quote

import numpy as np

from ckptfmt._model.checkpoint import Checkpoint, Origin, layout_of
from ckptfmt._model.compare import same
from ckptfmt._model.errors import InvalidFileError, quote_names
from ckptfmt._model.tensor import Tensor
from ckptfmt._native.packing import Carrier, Packing
from ckptfmt._native.unpacking import IF_EDITED, unpack
from ckptfmt._storage.format import ReadResult
from ckptfmt._storage.output import Output
from ckptfmt._storage.pump import pump
from ckptfmt._storage.source import Source
from ckptfmt.converters.hdf5.contents import contents_of
from ckptfmt.converters.hdf5.structure import (
    DTYPE_TAG,
    MANIFEST,
    allocate,
    creating,
    restore_structure,
)

# The keys of the state that have a plain file's attributes, and its datasets that are no tensors.
_ATTRIBUTES, _DATASETS = "attributes", "datasets"

_MOST_GROUPS_DEEP = 32
_LONGEST_PATH = 4096


def _dataset_path(name: str) -> str:
    """Return where a tensor goes: at its name if that is a sound path, else at the name escaped."""
    name = name[:_LONGEST_PATH]
    steps = name.split("/")
    is_path = all(step not in ("", ".", "..") for step in steps) and "\0" not in name
    if is_path and steps[0] != MANIFEST and len(steps) <= _MOST_GROUPS_DEEP:
        return name
    return quote(name, safe="").replace(".", "%2E") or "%"


def _reserved_paths(paths: list[str]) -> set[str]:
    """Return the paths that no tensor can have: the manifest's, and those of the groups."""
    groups = {path[:end] for path in paths for end, char in enumerate(path) if char == "/"}
    return {MANIFEST, *groups}


_CARRIER = Carrier(
    name="hdf5",
    holds=lambda tensor: tensor.dtype.in_numpy,
    key=_dataset_path,
    reserved=_reserved_paths,
)


def read(source: Source) -> ReadResult:
    contents = source.once(contents_of)
    tensors = dict(contents.tensors)
    manifest = tensors.pop(MANIFEST, None)
    state = {_ATTRIBUTES: contents.attributes, _DATASETS: contents.texts}
    if manifest is not None and source.use_manifest:
        checkpoint = unpack(source, _CARRIER.name, manifest.tobytes(), tensors)
        _check_unedited(state, checkpoint)
        return replace(ReadResult.from_manifest(checkpoint), notes=tuple(contents.notes))
    checkpoint = Checkpoint(
        weights=tensors,
        state={key: value for key, value in state.items() if value},
        origin=Origin(_CARRIER.name, {"groups": contents.empty_groups}),
    )
    return ReadResult(checkpoint, notes=tuple(contents.notes))


def _check_unedited(actual_state: dict[str, dict[str, Any]], checkpoint: Checkpoint) -> None:
    """Refuse a file whose attributes or text differ from the manifest's copy, which would win."""
    expected_state = checkpoint.state if layout_of(checkpoint, _CARRIER.name) else {}
    for kind, actual in actual_state.items():
        expected = expected_state.get(kind)
        if not isinstance(expected, dict):
            expected = {}
        if edited := [path for path in actual if not same(actual[path], expected.get(path))]:
            raise InvalidFileError(
                f"the file doesn't match its manifest: it has other {kind} at "
                f"{quote_names(edited)}. {IF_EDITED}",
                rule="manifest-match",
            )


def write(checkpoint: Checkpoint, output: Output) -> None:
    """Have h5py lay the file out, and then stream the data into its places."""
    packing = Packing(checkpoint, _CARRIER)
    file = output.main_file()
    # The manifest's checksums are not known yet, but its size is.
    blank_manifest = Tensor(np.frombuffer(packing.manifest(), np.uint8))
    with creating(file.path) as root:
        offsets = {key: allocate(root, key, tensor) for key, tensor in packing.tensors.items()}
        for key, dtype in packing.stand_ins.items():
            root[key].attrs[DTYPE_TAG] = dtype.value
        manifest_offset = allocate(root, MANIFEST, blank_manifest)
        if layout := layout_of(checkpoint, _CARRIER.name):
            texts = checkpoint.state.get(_DATASETS, {})
            attributes = checkpoint.state.get(_ATTRIBUTES, {})
            restore_structure(root, layout.get("groups"), texts, attributes)
    written = pump(file, [(offsets[key], tensor._blob) for key, tensor in packing.tensors.items()])
    digests = {key: sums.digests for key, sums in zip(offsets, written, strict=True)}
    file.write_at(manifest_offset, packing.manifest(digests))
