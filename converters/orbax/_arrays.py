"""The arrays of one tree, through tensorstore.

tensorstore can open any path, and the network. It is given the local folder and drivers of our
choosing. A name from the metadata only selects among the arrays that were found there.
"""

import os
from collections.abc import Iterator
from math import prod
from typing import Any

from ckptfmt._model.blob import CHUNK, Generated, bytes_of
from ckptfmt._model.dtypes import BY_NAME, pack_bits
from ckptfmt._model.errors import InvalidFileError, UnsupportedError
from ckptfmt._model.tensor import Tensor, checked_shape
from ckptfmt._storage.source import Source, errors_at, parsing
from ckptfmt.converters.orbax._folders import OCDBT, ZARR_METADATA

# So many files stand for the folder's size, since there may be more than can be open at once.
_FILES_WEIGHED = 16


class Arrays:
    """Opens the arrays of a folder by name.

    Attributes:
        unread: the arrays that nobody has asked for.
    """

    def __init__(self, folder: Source, *, stores_every_chunk: bool) -> None:
        try:
            import tensorstore
        except ImportError:
            raise UnsupportedError(
                "reading Orbax needs tensorstore: pip install tensorstore"
            ) from None
        assert folder.path is not None
        self._folder, self._stores_every_chunk = folder, stores_every_chunk
        self._library: Any = tensorstore
        local = {"driver": "file", "path": os.path.join(os.path.realpath(folder.path), "")}
        with parsing("the store of arrays"):
            keys = _files(folder, local["path"])
            is_ocdbt = OCDBT in keys
            spec = {"driver": "ocdbt", "base": local} if is_ocdbt else local
            self._store = self._library.KvStore.open(spec).result()
            if is_ocdbt:
                keys = [key.decode() for key in self._store.list().result()]
        parts = (key.rpartition("/") for key in keys)
        self._drivers = {n: ZARR_METADATA[file] for n, _, file in parts if file in ZARR_METADATA}
        self.unread = set(self._drivers)

    def open(self, name: str) -> Tensor:
        if name not in self._drivers:
            raise InvalidFileError(f"the tree has the array {name!r}, but the folder doesn't")
        self.unread.discard(name)
        with parsing(f"array {name!r}"):
            array = self._open(name)
            shape = checked_shape(array.shape, name)
            chunk = checked_shape(array.chunk_layout.read_chunk.shape or (), name)
            dtype = BY_NAME.get(array.dtype.name)
        if dtype is None:
            raise UnsupportedError(f"array {name!r} has the unknown dtype {array.dtype.name!r}")
        size = dtype.nbytes(shape)
        self._folder.expect_expansion(max(size, dtype.nbytes(chunk)), f"array {name!r}")

        def generate() -> Iterator[memoryview]:
            for index in _slabs(shape, chunk, dtype.bits):
                with errors_at(self._folder.name), parsing(f"array {name!r}"):
                    values = array[index].read(order="C").result()
                yield bytes_of(pack_bits(values, dtype.bits) if dtype.bits < 8 else values)

        return Tensor._lazy(dtype, shape, Generated(size, generate))

    def _open(self, name: str) -> Any:
        def opened(*, fills: bool) -> Any:
            spec = {"driver": self._drivers[name], "fill_missing_data_reads": fills}
            store = self._store / f"{name}/"
            return self._library.open(spec, kvstore=store, open=True, read=True).result()

        # A chunk that is absent would read as zeros. That is right only where the writer
        # left out chunks that hold nothing but the fill value.
        array = opened(fills=False)
        return array if self._stores_every_chunk or array.fill_value is None else opened(fills=True)


def _files(folder: Source, root: str) -> list[str]:
    """Every file below the folder. A link that leads out of it is refused, and so is a pipe."""
    sizes = {}
    for parent, folders, files in os.walk(root):
        for path in (os.path.join(parent, name) for name in (*folders, *files)):
            relative = os.path.relpath(path, root)
            if os.path.islink(path) or not (os.path.isfile(path) or os.path.isdir(path)):
                folder.member(relative).close()
            if os.path.isfile(path):
                sizes[relative] = os.path.getsize(path)
    for relative in sorted(sizes, key=sizes.__getitem__)[-_FILES_WEIGHED:]:
        folder.sibling(relative)
    return list(sizes)


def _slabs(shape: tuple[int, ...], chunk: tuple[int, ...], bits: int) -> Iterator[Any]:
    """Runs of rows that end where chunks do, since a chunk is decompressed whole."""
    if not shape:
        yield ()
        return
    rows = max(1, chunk[0]) * (8 if bits < 8 else 1)
    rows *= max(1, CHUNK * 8 // max(1, rows * prod(shape[1:]) * bits))
    for start in range(0, shape[0], rows):
        yield slice(start, min(start + rows, shape[0]))
