"""The arrays of one tree, read through tensorstore.

tensorstore can open any path, and the network. It is given the local folder and drivers of our
choosing. A name from the metadata only selects among the arrays that were found there.

It also opens files by name, each time that it reads. Once a folder has been saved over it would
give the new values, and once it has been pruned perhaps zeros, so we watch the files ourselves.
"""

import errno
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from math import prod
from typing import Any, NamedTuple

from ckptfmt._model.blob import CHUNK, Generated, bytes_of
from ckptfmt._model.chunked import CHUNK_COST, Index, count_chunks, read_in_batches, whole
from ckptfmt._model.dtypes import BY_NAME, DType, pack_bits
from ckptfmt._model.errors import InvalidFileError, UnsupportedError
from ckptfmt._model.report import counted
from ckptfmt._model.strides import Shape
from ckptfmt._model.tensor import Tensor, checked_shape
from ckptfmt._storage.source import Source, accessing, errors_at, parsing
from ckptfmt.converters.orbax._folders import OCDBT_MANIFEST, ZARR_METADATA

# So many files stand for the folder's size, since there may be more than can be open at once.
_FILES_WEIGHED = 16


class _Stamp(NamedTuple):
    """What changes when a file is written to or replaced."""

    size: int
    modified: int
    inode: int


class Arrays:
    """The arrays of a folder, which are opened by name.

    Attributes:
        unread: the names that nobody has asked for.
    """

    def __init__(self, folder: Source, *, stores_every_chunk: bool) -> None:
        try:
            import tensorstore
        except ImportError:
            raise UnsupportedError(
                "reading Orbax needs tensorstore: pip install tensorstore"
            ) from None
        assert folder.path is not None
        self._tensorstore: Any = tensorstore
        self._folder = folder
        self._stores_every_chunk = stores_every_chunk
        self._root = os.path.join(os.path.realpath(folder.path), "")
        with parsing("the store of arrays"):
            self._stamps = _files_below(folder, self._root)
            self._is_ocdbt = OCDBT_MANIFEST in self._stamps
            self._store, keys = self._open_store()
        # An array's name → that of the file that describes it.
        self._metadata_files = {}
        for key in keys:
            name, _, file = key.rpartition("/")
            if file in ZARR_METADATA:
                self._metadata_files[name] = file
        self._files_by_subfolder: dict[str, list[str]] = defaultdict(list)
        for file in self._stamps:
            self._files_by_subfolder[file.partition("/")[0]].append(file)
        self.unread = set(self._metadata_files)

    def _open_store(self) -> tuple[Any, list[str]]:
        """Return tensorstore's key-value store of the folder, and all its keys."""
        files = {"driver": "file", "path": self._root}
        if not self._is_ocdbt:
            return self._tensorstore.KvStore.open(files).result(), list(self._stamps)
        store = self._tensorstore.KvStore.open({"driver": "ocdbt", "base": files}).result()
        return store, [key.decode() for key in store.list().result()]

    def open(self, name: str) -> Tensor:
        """Return an array as a lazy tensor."""
        if name not in self._metadata_files:
            raise InvalidFileError(f"the tree has the array {name!r}, but the folder doesn't")
        self.unread.discard(name)
        with parsing(f"array {name!r}"):
            array = self._open_array(name)
            shape = checked_shape(array.shape, name)
            chunk_shape = checked_shape(array.chunk_layout.read_chunk.shape or (), name)
            dtype = BY_NAME.get(array.dtype.name)
        if dtype is None:
            raise UnsupportedError(f"array {name!r} has the unknown dtype {array.dtype.name!r}")
        size = dtype.nbytes(shape)
        count = count_chunks(shape, chunk_shape) if size else 0
        cost = max(size, dtype.nbytes(chunk_shape), count * CHUNK_COST)
        self._folder.expect_expansion(cost, f"array {name!r} in {counted(count, 'chunk')}")
        data = Generated(size, lambda: self._read(name, array, dtype, shape, chunk_shape))
        return Tensor._lazy(dtype, shape, data)

    def _open_array(self, name: str) -> Any:
        def opened(*, fills: bool) -> Any:
            driver = ZARR_METADATA[self._metadata_files[name]]
            spec = {"driver": driver, "fill_missing_data_reads": fills}
            store = (self._store / f"{name}/").spec(retain_context=True)
            return self._tensorstore.open(spec, kvstore=store, open=True, read=True).result()

        # A chunk that is absent would read as zeros. That is right only where the writer
        # left out chunks that hold nothing but the fill value.
        array = opened(fills=False)
        if self._stores_every_chunk or array.fill_value is None:
            return array
        return opened(fills=True)

    def _read(
        self, name: str, array: Any, dtype: DType, shape: Shape, chunk_shape: Shape
    ) -> Iterator[memoryview]:
        """Yield an array's bytes, a slab at a time."""
        if self._is_ocdbt:  # Its other files never change, and are found through this one.
            index_file, all_files = OCDBT_MANIFEST, [OCDBT_MANIFEST]
        else:
            index_file = f"{name}/{self._metadata_files[name]}"
            all_files = self._files_by_subfolder[name.partition("/")[0]]

        def read(index: Index) -> Any:
            return array[index].read(order="C").result()

        slabs = _slabs(shape, chunk_shape, dtype.bits)
        for number, slab in enumerate(slabs, 1):
            # There may be thousands of chunks, so they are looked at only once.
            watched = all_files if number == len(slabs) else [index_file]
            with self._unchanged(watched), errors_at(self._folder.name), parsing(f"array {name!r}"):
                values = read_in_batches(read, slab, chunk_shape, array.dtype.numpy_dtype)
            yield bytes_of(pack_bits(values, dtype.bits) if dtype.bits < 8 else values)

    @contextmanager
    def _unchanged(self, files: Iterable[str]) -> Iterator[None]:
        """Fail after a block if these files have changed, which also explains any error in it."""
        try:
            yield
        finally:
            with accessing(self._folder.name):
                if any(_stamp(self._root + file) != self._stamps.get(file) for file in files):
                    raise OSError(
                        errno.ESTALE, "the folder was changed while it was open; load it again"
                    )


def _stamp(path: str) -> _Stamp | None:
    """Return a file's stamp; None if it is gone."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return None
    return _Stamp(status.st_size, status.st_mtime_ns, status.st_ino)


def _files_below(folder: Source, root: str) -> dict[str, _Stamp]:
    """Stamp every file below a folder. A link that leads out of it is refused, and so is a pipe."""
    stamps = {}
    for parent, folders, files in os.walk(root):
        for name in (*folders, *files):
            path = os.path.join(parent, name)
            relative = os.path.relpath(path, root)
            is_file = os.path.isfile(path)
            if os.path.islink(path) or not (is_file or os.path.isdir(path)):
                folder.member(relative).close()  # This refuses what must not be read.
            if is_file and (stamp := _stamp(path)):
                stamps[relative] = stamp
    # The limit on expansion goes by the size of the files that the source has opened.
    for relative in sorted(stamps, key=lambda file: stamps[file].size)[-_FILES_WEIGHED:]:
        folder.sibling(relative)
    return stamps


def _slabs(shape: Shape, chunk_shape: Shape, bits: int) -> list[Index]:
    """Return indices for runs of rows that end where chunks do, as those are decompressed whole."""
    if not shape:
        return [()]
    rows = max(1, chunk_shape[0])
    if bits < 8:  # A packed slab must end where a byte does.
        rows *= 8
    slab_bits = max(1, rows * prod(shape[1:]) * bits)
    rows *= max(1, CHUNK * 8 // slab_bits)
    starts = range(0, shape[0], rows)
    return [(slice(start, min(start + rows, shape[0])), *whole(shape[1:])) for start in starts]
