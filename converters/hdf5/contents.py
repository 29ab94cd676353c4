"""Walking an HDF5 file. Nothing outside the file is ever opened."""

import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import h5py
import numpy as np

from ckptfmt._model import limits
from ckptfmt._model.blob import CHUNK, Blob, Generated, InMemory, bytes_of
from ckptfmt._model.dtypes import BY_NAME, DType, from_numpy
from ckptfmt._model.errors import InvalidFileError, UnsupportedError
from ckptfmt._model.optimizer import is_name
from ckptfmt._model.strides import blocks
from ckptfmt._model.tensor import Tensor, checked_shape
from ckptfmt._storage.source import Source, errors_at, parsing
from ckptfmt.converters.hdf5._collector import collector_paused
from ckptfmt.converters.hdf5._heaps import CheckedFile
from ckptfmt.converters.hdf5.structure import DTYPE_TAG


def contents_of(source: Source, blob: Blob | None = None) -> "Contents":
    """Walk the source, or an HDF5 file that lies within it."""
    blob = source.blob if blob is None else blob
    with parsing("the HDF5 file"), collector_paused(source):
        stream = CheckedFile(blob)
        file = h5py.File(stream, "r")
        # At exit, HDF5 must let go of our file object before Python does.
        source.on_close(weakref.finalize(file, _close, weakref.ref(file)))
        contents = Contents(source, blob, file)
        stream.checks = file.id.get_create_plist().get_sizes()[1] == 8
        contents.visit(file, "", 0)
        stream.checks = False  # From here on it reads tensors, which may look like anything.
    return contents


def _close(file: "weakref.ref[Any]") -> None:
    if (still_open := file()) is not None:
        with suppress(Exception):
            still_open.close()


class Contents:
    """All that a file holds, by path.

    Attributes:
        others: the datasets that are no tensors.
        groups: the empty groups.
    """

    def __init__(self, source: Source, blob: Blob, file: Any) -> None:
        self._source, self._blob, self._file = source, blob, file
        self._visited: dict[Any, Tensor | None] = {}
        self.tensors: dict[str, Tensor] = {}
        self.others: dict[str, Any] = {}
        self.attributes: dict[str, dict[str, Any]] = {}
        self.groups: list[str] = []

    def visit(self, node: Any, path: str, depth: int) -> None:
        tagged = _tagged_type(node) if isinstance(node, h5py.Dataset) else None
        if names := [name for name in node.attrs if name != DTYPE_TAG or not tagged]:
            self.attributes[path or "/"] = {name: _attribute(node, name, path) for name in names}
        if isinstance(node, h5py.Dataset):
            self._dataset(node, path, tagged)
        elif isinstance(node, h5py.Group):
            if node.id in self._visited or depth > limits.NESTING:
                raise UnsupportedError(f"group {path!r} is linked twice, or nested too deep")
            self._visited[node.id] = None
            self.groups += [path] if path and not len(node) else []
            for name in node:
                if not is_name(name):
                    raise UnsupportedError(f"the name {name!r} in group {path!r} is not UTF-8")
                child = f"{path}/{name}" if path else name
                self.visit(self._follow(node, name, child), child, depth + 1)

    def _follow(self, group: Any, name: str, path: str, hops: int = 0) -> Any:
        """Resolve a link one step at a time, since a soft link may lead through an external one."""
        link = None if "/" in name else group.get(name, getlink=True)
        if isinstance(link, h5py.HardLink):
            return group[name]
        if isinstance(link, h5py.ExternalLink):
            raise UnsupportedError(f"{path!r} links to another file, which is never followed")
        if link is None or hops > 4:
            raise InvalidFileError(f"the link {path!r} leads nowhere")
        node = self._file if link.path.startswith("/") else group
        for step in link.path.split("/", limits.NESTING):
            node = node if step in ("", ".") else self._follow(node, step, path, hops + 1)
        return node

    def _dataset(self, dataset: Any, path: str, tagged: DType | None) -> None:
        if dataset.is_virtual or dataset.external:
            raise UnsupportedError(f"dataset {path!r} lies in other files, which are never opened")
        dtype = None
        if dataset.shape is not None:
            checked_shape(dataset.shape, path)
            self._source.expect_expansion(dataset.nbytes, f"dataset {path!r}")
            # Elements narrower than a byte lie packed, and only a manifest knows their shape.
            dtype = tagged if tagged and tagged.bits >= 8 else from_numpy(dataset.dtype)
        if dtype is None:
            if (
                dataset.shape is not None
                and dataset.dtype.kind in "Vfc"
                and not dataset.dtype.names
            ):
                self._source.note(f"dataset {path!r} is of no tensor's type, so it is state")
            _check_type(dataset.id.get_type(), f"dataset {path!r}")
            self.others[path] = _plain(dataset[()], f"dataset {path!r}")
            return
        tensor = self._visited.get(dataset.id)
        tensor = tensor or Tensor._lazy(dtype, dataset.shape, self._data(dataset, dtype, path))
        self.tensors[path] = self._visited[dataset.id] = tensor

    def _data(self, dataset: Any, dtype: DType, path: str) -> Blob:
        size, offset = dtype.nbytes(dataset.shape), dataset.id.get_offset()
        if not size:
            return InMemory(b"")
        little = dataset.dtype.newbyteorder("<")
        is_raw = dataset.id.get_type() == h5py.h5t.py_create(little, logical=True)
        if offset is not None and is_raw and not self._file.userblock_size:
            return self._blob.window(offset, size)
        name, file = self._source.name, self._file

        def generate() -> Iterator[memoryview]:
            with errors_at(name), parsing(f"dataset {path!r}"):
                for index in blocks(dataset.shape, little.itemsize, 4 * CHUNK):
                    with collector_paused(self._source):
                        values = np.asarray(file[dataset.name][index], little)
                    yield bytes_of(values)
                    del values

        return Generated(size, generate)


def _tagged_type(dataset: Any) -> DType | None:
    """Keras and we store a type that HDF5 lacks as raw bits, with its name in an attribute."""
    tag = _attribute(dataset, DTYPE_TAG, dataset.name) if DTYPE_TAG in dataset.attrs else None
    dtype = BY_NAME.get(tag.decode(errors="replace") if isinstance(tag, bytes) else str(tag))
    if dtype is None or dtype.in_numpy or dataset.dtype.kind not in "uV":
        return None
    return dtype if dataset.dtype.itemsize == dtype.nbytes((1,)) else None


def _attribute(node: Any, name: str, path: str) -> Any:
    what = f"attribute {name!r} of {path!r}"
    _check_type(node.attrs.get_id(name).get_type(), what)
    return _plain(node.attrs[name], what)


def _check_type(stored: Any, what: str) -> None:
    """A damaged text type looks like a ragged one, and reading that crashes HDF5."""
    if stored.get_class() == h5py.h5t.VLEN:
        raise UnsupportedError(f"{what} holds references or ragged data, which can't be kept")


def _plain(value: Any, what: str) -> Any:
    if isinstance(value, h5py.Empty):
        return None
    holds_objects = isinstance(value, np.ndarray | np.generic) and value.dtype.hasobject
    if isinstance(value, h5py.Reference) or (
        holds_objects and not all(isinstance(item, str | bytes) for item in value.flat)
    ):
        raise UnsupportedError(f"{what} holds references or ragged data, which can't be kept")
    return value.tolist() if holds_objects else value
