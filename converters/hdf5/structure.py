"""Laying an HDF5 file out, with room for data that is written later."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import h5py
import numpy as np

from ckptfmt._model.errors import UnsupportedError
from ckptfmt._model.tensor import Tensor

DTYPE_TAG = "dtype"


@contextmanager
def creating(path: str) -> Iterator[Any]:
    """A file in the format of HDF5 1.8, the first with checksums on its structure."""
    access, creation = (h5py.h5p.create(c) for c in (h5py.h5p.FILE_ACCESS, h5py.h5p.FILE_CREATE))
    access.set_libver_bounds(h5py.h5f.LIBVER_V18, h5py.h5f.LIBVER_V18)
    access.set_file_locking(False, False)
    creation.set_obj_track_times(False)
    try:
        created = h5py.h5f.create(os.fsencode(path), h5py.h5f.ACC_TRUNC, creation, access)
        with h5py.File(created) as root:
            yield root
    except RuntimeError as error:  # How h5py reports a full disk while it closes a file.
        raise OSError(str(error)) from error


def _require_groups(root: Any, path: str) -> None:
    """Older releases of h5py would stamp each group with the time."""
    if path and path not in root:
        _require_groups(root, path.rpartition("/")[0])
        properties = h5py.h5p.create(h5py.h5p.GROUP_CREATE)
        properties.set_obj_track_times(False)
        h5py.h5g.create(root.id, path.encode(), gcpl=properties)


def allocate(root: Any, key: str, tensor: Tensor) -> int:
    """Make a dataset, and return the offset at which its data belongs."""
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
        dataset[()] = np.zeros((), dataset.dtype)
    return int(dataset.id.get_offset()) if tensor.nbytes else 0


def restore_structure(root: Any, groups: Any, texts: Any, attributes: Any) -> None:
    """Put a plain file's empty groups, text and attributes back where other tools find them."""
    try:
        for path in groups:
            _require_groups(root, path)
        for path, value in texts.items():
            _require_groups(root, path.rpartition("/")[0])
            root.create_dataset(path, data=_storable(value), track_times=False)
        for path, own in attributes.items():
            for name, value in own.items() if path in root else ():
                root[path].attrs[name] = _storable(value)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise UnsupportedError(f"its HDF5 attributes and groups no longer fit: {error}") from None


def _storable(value: Any) -> Any:
    if isinstance(value, list):
        return np.array(value, h5py.string_dtype())
    return h5py.Empty("f") if value is None else value
