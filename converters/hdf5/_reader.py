"""Reading HDF5. Nothing outside the file is ever opened."""

import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import h5py
import numpy as np

from ckptfmt._model import limits
from ckptfmt._model.blob import CHUNK, Blob, Generated, InMemory, bytes_of
from ckptfmt._model.checkpoint import Checkpoint, Origin
from ckptfmt._model.dtypes import BY_NAME, DType, from_numpy
from ckptfmt._model.errors import InvalidFileError, UnsupportedError
from ckptfmt._model.strides import blocks
from ckptfmt._model.tensor import Tensor, checked_shape
from ckptfmt._native.unpacking import unpack
from ckptfmt._storage.files import as_file
from ckptfmt._storage.source import Source, blaming, parsing
from ckptfmt.converters.hdf5._writer import ATTRIBUTES, CARRIER, DATASETS, DTYPE_TAG, MANIFEST

_WHAT = "the HDF5 file"


def read(source: Source) -> Checkpoint:
    with parsing(_WHAT):
        file = h5py.File(as_file(source.blob), "r")
        # At exit, HDF5 must let go of our file object before Python does.
        source.on_close(weakref.finalize(source.blob, _close, weakref.ref(file)))
        contents = _Contents(source, file)
        contents.visit(file, "", 0)
    manifest = contents.tensors.pop(MANIFEST, None)
    if manifest is not None and source.use_manifest:
        return unpack(source, CARRIER.name, manifest.tobytes(), contents.tensors)
    state = {ATTRIBUTES: contents.attributes, DATASETS: contents.others}
    return Checkpoint(
        weights=contents.tensors,
        state={key: value for key, value in state.items() if value},
        origin=Origin(CARRIER.name, {"groups": contents.groups}),
    )


def _close(file: "weakref.ref[Any]") -> None:
    if (still_open := file()) is not None:
        with suppress(Exception):
            still_open.close()


class _Contents:
    def __init__(self, source: Source, file: Any) -> None:
        self._source, self._file = source, file
        self._visited: dict[Any, Tensor | None] = {}
        self.tensors: dict[str, Tensor] = {}
        self.others: dict[str, Any] = {}
        self.attributes: dict[str, dict[str, Any]] = {}
        self.groups: list[str] = []

    def visit(self, node: Any, path: str, depth: int) -> None:
        tag = _text(node.attrs[DTYPE_TAG]) if DTYPE_TAG in node.attrs else None
        dtype = _element_type(node, tag) if isinstance(node, h5py.Dataset) else None
        names = [name for name in node.attrs if name != DTYPE_TAG or dtype is None or dtype != tag]
        if names:
            self.attributes[path or "/"] = {
                name: _plain(node.attrs[name], f"attribute {name!r} of {path!r}") for name in names
            }
        if isinstance(node, h5py.Dataset):
            self._dataset(node, path, dtype)
        elif isinstance(node, h5py.Group):
            if node.id in self._visited or depth > limits.NESTING:
                raise UnsupportedError(f"group {path!r} is linked twice, or nested too deep")
            self._visited[node.id] = None
            self.groups += [path] if path and not len(node) else []
            for name in node:
                child = f"{path}/{name}" if path else name
                self.visit(self._follow(node, name, child), child, depth + 1)

    def _follow(self, group: Any, name: str, path: str, hops: int = 0) -> Any:
        """Resolve a link one step at a time, since a soft link may lead through an external one."""
        link = group.get(name, getlink=True)
        if isinstance(link, h5py.HardLink):
            return group[name]
        if isinstance(link, h5py.ExternalLink):
            raise UnsupportedError(f"{path!r} links to another file, which is never followed")
        if link is None or hops > 4:
            raise InvalidFileError(f"the link {path!r} leads nowhere")
        node = self._file if link.path.startswith("/") else group
        for step in link.path.split("/")[: limits.NESTING]:
            node = node if step in ("", ".") else self._follow(node, step, path, hops + 1)
        return node

    def _dataset(self, dataset: Any, path: str, dtype: DType | None) -> None:
        if dataset.is_virtual or dataset.external:
            raise UnsupportedError(f"dataset {path!r} lies in other files, which are never opened")
        if dataset.shape is not None:
            checked_shape(dataset.shape, path)
            self._source.expect_expansion(dataset.nbytes, f"dataset {path!r}")
        if dtype is None:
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
            return self._source.blob.window(offset, size)
        name, file = self._source.name, self._file

        def generate() -> Iterator[memoryview]:
            with blaming(name), parsing(f"dataset {path!r}"):
                for index in blocks(dataset.shape, little.itemsize, 4 * CHUNK):
                    yield bytes_of(np.asarray(file[dataset.name][index], little))

        return Generated(size, generate)


def _element_type(dataset: Any, tag: str | None) -> DType | None:
    """Keras and we store a type that HDF5 lacks as raw bits, with its name in an attribute."""
    if dataset.shape is None:
        return None
    tagged = BY_NAME.get(tag or "")
    if tagged and dataset.dtype.kind in "uV" and tagged.bits == 8 * dataset.dtype.itemsize:
        return tagged
    return from_numpy(dataset.dtype)


def _text(value: Any) -> str | None:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, str) else None


def _plain(value: Any, what: str) -> Any:
    if isinstance(value, h5py.Empty):
        return None
    holds_objects = isinstance(value, np.ndarray | np.generic) and value.dtype.hasobject
    if isinstance(value, h5py.Reference) or (
        holds_objects and not all(isinstance(item, str | bytes) for item in value.flat)
    ):
        raise UnsupportedError(f"{what} holds references or ragged data, which can't be kept")
    return value.tolist() if holds_objects else value
