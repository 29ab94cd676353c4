"""Reading HDF5. Nothing outside the file is ever opened."""

import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import h5py
import numpy as np

from ckptfmt._model import limits
from ckptfmt._model.blob import CHUNK, Blob, Generated, InMemory, bytes_of
from ckptfmt._model.checkpoint import Checkpoint, Origin, layout_of
from ckptfmt._model.compare import same
from ckptfmt._model.dtypes import BY_NAME, DType, from_numpy
from ckptfmt._model.errors import InvalidFileError, UnsupportedError, some
from ckptfmt._model.optimizer import is_name
from ckptfmt._model.strides import blocks
from ckptfmt._model.tensor import Tensor, checked_shape
from ckptfmt._native.unpacking import IF_EDITED, unpack
from ckptfmt._storage.files import as_file
from ckptfmt._storage.source import Source, blaming, parsing
from ckptfmt.converters.hdf5._writer import ATTRIBUTES, CARRIER, DATASETS, DTYPE_TAG, MANIFEST

_WHAT = "the HDF5 file"


def read(source: Source) -> Checkpoint:
    with parsing(_WHAT):
        file = h5py.File(as_file(source.blob), "r")
        # At exit, HDF5 must let go of our file object before Python does.
        source.on_close(weakref.finalize(file, _close, weakref.ref(file)))
        contents = _Contents(source, file)
        contents.visit(file, "", 0)
    manifest = contents.tensors.pop(MANIFEST, None)
    state = {ATTRIBUTES: contents.attributes, DATASETS: contents.others}
    if manifest is not None and source.use_manifest:
        checkpoint = unpack(source, CARRIER.name, manifest.tobytes(), contents.tensors)
        _check_unedited(state, checkpoint)
        return checkpoint
    return Checkpoint(
        weights=contents.tensors,
        state={key: value for key, value in state.items() if value},
        origin=Origin(CARRIER.name, {"groups": contents.groups}),
    )


def _check_unedited(found: dict[str, dict[str, Any]], checkpoint: Checkpoint) -> None:
    """The manifest has its own copy of attributes and text, which would hide an edit to them."""
    written = checkpoint.state if layout_of(checkpoint, CARRIER.name) else {}
    for kind, by_path in found.items():
        own = written.get(kind)
        own = own if isinstance(own, dict) else {}
        if edited := [path for path, value in by_path.items() if not same(value, own.get(path))]:
            raise InvalidFileError(
                f"the file doesn't match its manifest: it has other {kind} at {some(edited)}. "
                f"{IF_EDITED}",
                rule="manifest-match",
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
        tagged = _tagged_type(node) if isinstance(node, h5py.Dataset) else None
        if names := [name for name in node.attrs if name != DTYPE_TAG or not tagged]:
            self.attributes[path or "/"] = {
                name: _plain(node.attrs[name], f"attribute {name!r} of {path!r}") for name in names
            }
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


def _tagged_type(dataset: Any) -> DType | None:
    """Keras and we store a type that HDF5 lacks as raw bits, with its name in an attribute."""
    tag = dataset.attrs.get(DTYPE_TAG)
    dtype = BY_NAME.get(tag.decode(errors="replace") if isinstance(tag, bytes) else str(tag))
    if dtype is None or dtype.in_numpy or dataset.dtype.kind not in "uV":
        return None
    return dtype if dataset.dtype.itemsize == dtype.nbytes((1,)) else None


def _plain(value: Any, what: str) -> Any:
    if isinstance(value, h5py.Empty):
        return None
    holds_objects = isinstance(value, np.ndarray | np.generic) and value.dtype.hasobject
    if isinstance(value, h5py.Reference) or (
        holds_objects and not all(isinstance(item, str | bytes) for item in value.flat)
    ):
        raise UnsupportedError(f"{what} holds references or ragged data, which can't be kept")
    return value.tolist() if holds_objects else value
