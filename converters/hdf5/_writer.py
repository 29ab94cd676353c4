"""Writing HDF5: h5py lays the file out, and the data is then streamed into its places."""

from urllib.parse import quote

import numpy as np

from ckptfmt._model.checkpoint import Checkpoint, layout_of
from ckptfmt._model.tensor import Tensor
from ckptfmt._native.packing import Carrier, Packing
from ckptfmt._storage.output import Output
from ckptfmt._storage.pump import pump
from ckptfmt.converters.hdf5.structure import DTYPE_TAG, allocate, creating, restore_structure

# A dataset, since an attribute is limited to 64 KB.
MANIFEST = "__ckptfmt__"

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
    with creating(file.path) as root:
        offsets = {key: allocate(root, key, t) for key, t in packing.tensors.items()}
        for key, dtype in packing.stand_ins.items():
            root[key].attrs[DTYPE_TAG] = dtype.value
        manifest_offset = allocate(root, MANIFEST, manifest)
        if layout := layout_of(checkpoint, CARRIER.name):
            texts, attributes = (checkpoint.state.get(key, {}) for key in (DATASETS, ATTRIBUTES))
            restore_structure(root, layout.get("groups"), texts, attributes)
    sums = pump(file, [(offsets[key], tensor._blob) for key, tensor in packing.tensors.items()])
    digests = {key: own.digests for key, own in zip(offsets, sums, strict=True)}
    file.write_at(manifest_offset, packing.manifest(digests))
