"""Writing HDF5: h5py lays the file out, and the data is then streamed into its places."""

import os
from typing import Any
from urllib.parse import quote

import h5py
import numpy as np

from ckptfmt._model.checkpoint import Checkpoint, layout_of
from ckptfmt._model.errors import UnsupportedError
from ckptfmt._model.tensor import Tensor
from ckptfmt._native.packing import Carrier, Packing
from ckptfmt._storage.output import Output
from ckptfmt._storage.pump import pump

# A dataset, since an attribute is limited to 64 KB.
MANIFEST = "__ckptfmt__"
DTYPE_TAG = "dtype"

# Where a plain file's attributes and non-numeric datasets are kept in the state.
ATTRIBUTES = "attributes"
DATASETS = "datasets"

_DEEPEST = 32
_LONGEST = 4096


def _key(name: str) -> str:
    name = name[:_LONGEST]
    parts = name.split("/")
    is_path = all(part not in ("", ".", "..") for part in parts) and parts[0] != MANIFEST
    if is_path and len(parts) <= _DEEPEST and "\0" not in name:
        return name
    return quote(name, safe="").replace(".", "%2E") or "%"


def _groups(keys: list[str]) -> set[str]:
    """No dataset can have a group's name."""
    parents = {key[:at] for key in keys for at, char in enumerate(key) if char == "/"}
    return {MANIFEST, *parents}


CARRIER = Carrier(
    name="hdf5", holds=lambda tensor: tensor.dtype.in_numpy, key=_key, reserved=_groups
)


def write(checkpoint: Checkpoint, output: Output) -> None:
    packing, file = Packing(checkpoint, CARRIER), output.main_file()
    manifest = Tensor(np.frombuffer(packing.manifest(), np.uint8))
    try:
        with _create(file.path) as root:
            offsets = {key: _allocate(root, key, t) for key, t in packing.tensors.items()}
            for key, dtype in packing.stand_ins.items():
                root[key].attrs[DTYPE_TAG] = dtype.value
            manifest_offset = _allocate(root, MANIFEST, manifest)
            if layout := layout_of(checkpoint, CARRIER.name):
                _restore_structure(root, layout, checkpoint)
    except RuntimeError as error:  # How h5py reports a full disk while it closes a file.
        raise OSError(str(error)) from error
    sums = pump(file, [(offsets[key], tensor._blob) for key, tensor in packing.tensors.items()])
    digests = {key: own.digests for key, own in zip(offsets, sums, strict=True)}
    file.write_at(manifest_offset, packing.manifest(digests))


def _create(path: str) -> Any:
    """A file in the format of HDF5 1.8, the first with checksums on its structure."""
    access, creation = (h5py.h5p.create(c) for c in (h5py.h5p.FILE_ACCESS, h5py.h5p.FILE_CREATE))
    access.set_libver_bounds(h5py.h5f.LIBVER_V18, h5py.h5f.LIBVER_V18)
    access.set_file_locking(False, False)
    creation.set_obj_track_times(False)
    return h5py.File(h5py.h5f.create(os.fsencode(path), h5py.h5f.ACC_TRUNC, creation, access))


def _require_groups(root: Any, path: str) -> None:
    """Older releases of h5py would stamp each group with the time."""
    if path and path not in root:
        _require_groups(root, path.rpartition("/")[0])
        properties = h5py.h5p.create(h5py.h5p.GROUP_CREATE)
        properties.set_obj_track_times(False)
        h5py.h5g.create(root.id, path.encode(), gcpl=properties)


def _allocate(root: Any, key: str, tensor: Tensor) -> int:
    _require_groups(root, key.rpartition("/")[0])
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    dataset = root.create_dataset(
        key,
        tensor.shape,
        tensor.dtype.numpy(),
        dcpl=properties,
        fill_time="never",
        track_times=False,
    )
    if not tensor.shape:  # h5py drops the properties of a scalar, which gets its place on a write.
        dataset[()] = 0
    return int(dataset.id.get_offset()) if tensor.nbytes else 0


def _restore_structure(root: Any, layout: dict[str, Any], checkpoint: Checkpoint) -> None:
    """Put a plain file's empty groups, text and attributes back where other tools find them."""
    try:
        for path in layout["groups"]:
            _require_groups(root, path)
        for path, value in checkpoint.state.get(DATASETS, {}).items():
            _require_groups(root, path.rpartition("/")[0])
            root.create_dataset(path, data=_storable(value), track_times=False)
        for path, attributes in checkpoint.state.get(ATTRIBUTES, {}).items():
            for name, value in attributes.items() if path in root else ():
                root[path].attrs[name] = _storable(value)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise UnsupportedError(f"its HDF5 attributes and groups no longer fit: {error}") from None


def _storable(value: Any) -> Any:
    if isinstance(value, list):
        return np.array(value, h5py.string_dtype())
    return h5py.Empty("f") if value is None else value
