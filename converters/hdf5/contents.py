"""All that an HDF5 file holds, with its tensors left in it. No other file is ever opened."""

import weakref
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import h5py
import numpy as np

from ckptfmt._model import limits
from ckptfmt._model.blob import CHUNK, Blob, Generated, InMemory, bytes_of
from ckptfmt._model.chunked import CHUNK_COST, Index, count_chunks, read_in_batches, whole
from ckptfmt._model.dtypes import BY_NAME, DType, from_numpy
from ckptfmt._model.errors import InvalidFileError, UnsupportedError
from ckptfmt._model.optimizer import is_name
from ckptfmt._model.strides import blocks
from ckptfmt._model.tensor import Tensor, checked_shape
from ckptfmt._storage.source import Source, errors_at, parsing
from ckptfmt.converters.hdf5._guards import HeapCheckingFile, collector_paused
from ckptfmt.converters.hdf5.structure import DTYPE_TAG

_MOST_SOFT_LINKS = 4


@dataclass(frozen=True)
class Contents:
    """All that a file holds, by path.

    Attributes:
        texts: the datasets that are no tensors, which are mostly text.
        attributes: of the groups and datasets that have any; "/" is the file itself.
        notes: what the user should know of how it was read.
    """

    tensors: dict[str, Tensor] = field(default_factory=dict)
    texts: dict[str, Any] = field(default_factory=dict)
    attributes: dict[str, dict[str, Any]] = field(default_factory=dict)
    empty_groups: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def contents_of(source: Source, blob: Blob | None = None) -> Contents:
    """Walk the source, or else `blob`, an HDF5 file that lies within it."""
    if blob is None:
        blob = source.blob
    with parsing("the HDF5 file"), collector_paused(source):
        stream = HeapCheckingFile(blob)
        file = h5py.File(stream, "r")
        # At exit, HDF5 must let go of our file object before Python does.
        source.on_close(weakref.finalize(file, _close, weakref.ref(file)))
        _, length_size = file.id.get_create_plist().get_sizes()
        stream.checks_heaps = length_size == 8
        contents = _Walker(source, blob, file).walk()
        stream.checks_heaps = False  # From here on it reads tensors, which may look like anything.
    return contents


def _close(reference: "weakref.ref[Any]") -> None:
    file = reference()
    if file is not None:
        with suppress(Exception):
            file.close()


class _Walker:
    """Walks one open file."""

    def __init__(self, source: Source, blob: Blob, file: Any) -> None:
        self._source = source
        self._blob = blob
        self._file = file
        self._contents = Contents()
        # By HDF5's ids, which are equal for two links to one object.
        self._seen_groups: set[Any] = set()
        self._seen_tensors: dict[Any, Tensor] = {}

    def walk(self) -> Contents:
        self._add(self._file, "", 0)
        return self._contents

    def _add(self, node: Any, path: str, depth: int) -> None:
        tagged_type = _tagged_type(node) if isinstance(node, h5py.Dataset) else None
        names = [name for name in node.attrs if name != DTYPE_TAG or tagged_type is None]
        if names:
            attributes = {name: _attribute(node, name, path) for name in names}
            self._contents.attributes[path or "/"] = attributes
        if isinstance(node, h5py.Dataset):
            self._add_dataset(node, path, tagged_type)
        elif isinstance(node, h5py.Group):
            self._add_group(node, path, depth)

    def _add_group(self, group: Any, path: str, depth: int) -> None:
        if group.id in self._seen_groups or depth > limits.NESTING:
            raise UnsupportedError(f"group {path!r} is linked twice, or nested too deep")
        self._seen_groups.add(group.id)
        if path and len(group) == 0:
            self._contents.empty_groups.append(path)
        for name in group:
            if not is_name(name):
                raise UnsupportedError(f"the name {name!r} in group {path!r} is not UTF-8")
            child_path = f"{path}/{name}" if path else name
            self._add(self._follow(group, name, child_path), child_path, depth + 1)

    def _follow(self, group: Any, name: str, path: str, hops: int = 0) -> Any:
        """Resolve a link a step at a time, since a soft link may lead through an external one."""
        link = None if "/" in name else group.get(name, getlink=True)
        if isinstance(link, h5py.HardLink):
            return group[name]
        if isinstance(link, h5py.ExternalLink):
            raise UnsupportedError(f"{path!r} links to another file, which is never followed")
        if link is None or hops > _MOST_SOFT_LINKS:
            raise InvalidFileError(f"the link {path!r} leads nowhere")
        node = self._file if link.path.startswith("/") else group
        for step in link.path.split("/", limits.NESTING):
            if step not in ("", "."):
                node = self._follow(node, step, path, hops + 1)
        return node

    def _add_dataset(self, dataset: Any, path: str, tagged_type: DType | None) -> None:
        what = f"dataset {path!r}"
        if dataset.is_virtual or dataset.external:
            raise UnsupportedError(f"{what} lies in other files, which are never opened")
        if dataset.shape is not None:  # None is HDF5's "no value at all".
            checked_shape(dataset.shape, path)
            self._expect_expansion(dataset, what)
            # Elements narrower than a byte lie packed, and only a manifest knows their shape.
            uses_tag = tagged_type is not None and tagged_type.bits >= 8
            dtype = tagged_type if uses_tag else from_numpy(dataset.dtype)
            if dtype is not None:
                self._contents.tensors[path] = self._tensor(dataset, dtype, path)
                return
            if dataset.dtype.kind in "Vfc" and not dataset.dtype.names:
                self._contents.notes.append(f"{what} is of no tensor's type, so it is state")
        _check_type(dataset.id.get_type(), what)
        self._contents.texts[path] = _plain(_read_all(dataset), what)

    def _expect_expansion(self, dataset: Any, what: str) -> None:
        cost = dataset.nbytes
        if dataset.chunks is not None:
            count = count_chunks(dataset.shape, dataset.chunks)
            cost += count * CHUNK_COST
            what += f" in {count:,} chunks"
        self._source.expect_expansion(cost, what)

    def _tensor(self, dataset: Any, dtype: DType, path: str) -> Tensor:
        """Return a dataset's tensor, the same one for every link to it, which makes a tie."""
        if dataset.id not in self._seen_tensors:
            data = self._data(dataset, dtype, path)
            self._seen_tensors[dataset.id] = Tensor._lazy(dtype, dataset.shape, data)
        return self._seen_tensors[dataset.id]

    def _data(self, dataset: Any, dtype: DType, path: str) -> Blob:
        """Return a dataset's bytes: a stretch of the file if it is one, and else through h5py."""
        size = dtype.nbytes(dataset.shape)
        if not size:
            return InMemory(b"")
        offset = dataset.id.get_offset()  # None unless it is contiguous, and was written.
        little_endian = dataset.dtype.newbyteorder("<")
        is_raw = dataset.id.get_type() == h5py.h5t.py_create(little_endian, logical=True)
        if offset is not None and is_raw and not self._file.userblock_size:
            return self._blob.window(offset, size)
        source, file = self._source, self._file

        def generate() -> Iterator[memoryview]:
            with errors_at(source.name), parsing(f"dataset {path!r}"):
                for index in blocks(dataset.shape, little_endian.itemsize, 4 * CHUNK):
                    with collector_paused(source):
                        values = np.asarray(_read(file[dataset.name], index), little_endian)
                    yield bytes_of(values)
                    del values  # Before the next block is read, to hold only one.

        return Generated(size, generate)


def _read_all(dataset: Any) -> Any:
    return dataset[()] if dataset.chunks is None else _read(dataset, whole(dataset.shape))


def _read(dataset: Any, index: Index) -> Any:
    if dataset.chunks is None:
        return dataset[index]
    return read_in_batches(dataset.__getitem__, index, dataset.chunks, dataset.dtype)


def _tagged_type(dataset: Any) -> DType | None:
    """Return the type that HDF5 lacks, if a dataset has its bits and names it in an attribute."""
    if DTYPE_TAG not in dataset.attrs:
        return None
    tag = _attribute(dataset, DTYPE_TAG, dataset.name)
    dtype = BY_NAME.get(tag.decode(errors="replace") if isinstance(tag, bytes) else str(tag))
    if dtype is None or dtype.in_numpy:
        return None
    has_its_bits = dataset.dtype.kind in "uV" and dataset.dtype.itemsize == dtype.nbytes((1,))
    return dtype if has_its_bits else None


def _attribute(node: Any, name: str, path: str) -> Any:
    what = f"attribute {name!r} of {path!r}"
    _check_type(node.attrs.get_id(name).get_type(), what)
    return _plain(node.attrs[name], what)


def _check_type(stored_type: Any, what: str) -> None:
    """Refuse a ragged type unread. A damaged text type looks like one, and would crash HDF5."""
    if stored_type.get_class() == h5py.h5t.VLEN:
        raise _cannot_keep(what)


def _plain(value: Any, what: str) -> Any:
    """Return a value of h5py's as plain data, in which an array of text is a list."""
    if isinstance(value, h5py.Empty):
        return None
    if isinstance(value, h5py.Reference):
        raise _cannot_keep(what)
    if not (isinstance(value, np.ndarray | np.generic) and value.dtype.hasobject):
        return value
    if not all(isinstance(item, str | bytes) for item in value.flat):
        raise _cannot_keep(what)
    return value.tolist()


def _cannot_keep(what: str) -> UnsupportedError:
    return UnsupportedError(f"{what} holds references or ragged data, which can't be kept")
