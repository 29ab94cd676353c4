"""An HDF5 file's structure, laid out with room for data that is written later."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import h5py
import numpy as np

from ckptfmt._model.errors import UnsupportedError
from ckptfmt._model.tensor import Tensor

# The dataset with our manifest, which is too large for an attribute.
MANIFEST = "__ckptfmt__"
# Keras and we store a type that HDF5 lacks as raw bits, with its name in this attribute.
DTYPE_TAG = "dtype"


@contextmanager
def creating(path: str) -> Iterator[Any]:
    """Create a file in the format of HDF5 1.8, the first with checksums on its structure."""
    access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    access.set_libver_bounds(h5py.h5f.LIBVER_V18, h5py.h5f.LIBVER_V18)
    access.set_file_locking(False, False)
    creation = h5py.h5p.create(h5py.h5p.FILE_CREATE)
    creation.set_obj_track_times(False)
    try:
        file_id = h5py.h5f.create(os.fsencode(path), h5py.h5f.ACC_TRUNC, creation, access)
        with h5py.File(file_id) as root:
            yield root
    except RuntimeError as error:  # How h5py reports a full disk while it closes a file.
        raise OSError(str(error)) from error


def allocate(root: Any, path: str, tensor: Tensor) -> int:
    """Make a tensor's dataset, and return the offset at which its data belongs."""
    _require_group(root, _parent(path))
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    dataset = root.create_dataset(
        path,
        tensor.shape,
        tensor.dtype.numpy(),
        dcpl=properties,
        fill_time="never",
        track_times=False,
    )
    if not tensor.shape:  # h5py drops the properties of a scalar, which gets its place on a write.
        dataset[()] = np.zeros((), dataset.dtype)
    return int(dataset.id.get_offset()) if tensor.nbytes else 0


def restore_structure(root: Any, groups: Any, texts: Any, attributes: Any) -> None:
    """Put a plain file's empty groups, text and attributes back where other tools find them.

    They are as `Contents` has them, unless they were changed since: they may be anything.
    """
    try:
        for path in groups:
            _require_group(root, path)
        for path, value in texts.items():
            _require_group(root, _parent(path))
            root.create_dataset(path, data=_storable(value), track_times=False)
        for path, values in attributes.items():
            if path in root:
                for name, value in values.items():
                    root[path].attrs[name] = _storable(value)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise UnsupportedError(f"its HDF5 attributes and groups no longer fit: {error}") from None


def _parent(path: str) -> str:
    return path.rpartition("/")[0]


def _require_group(root: Any, path: str) -> None:
    """Make a group and those above it, without the time stamps that an older h5py would add."""
    if not path or path in root:
        return
    _require_group(root, _parent(path))
    properties = h5py.h5p.create(h5py.h5p.GROUP_CREATE)
    properties.set_obj_track_times(False)
    h5py.h5g.create(root.id, path.encode(), gcpl=properties)


def _storable(value: Any) -> Any:
    """Return plain data as h5py takes it: a list is an array of text."""
    if isinstance(value, list):
        return np.array(value, h5py.string_dtype())
    return h5py.Empty("f") if value is None else value
