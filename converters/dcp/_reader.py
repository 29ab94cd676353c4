"""The reader of a distributed checkpoint's folder."""

from dataclasses import replace
from typing import Any

from ckptfmt._frameworks.torch.flat_keys import to_checkpoint
from ckptfmt._model import limits
from ckptfmt._model.errors import UnsupportedError
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.tree import rebuild
from ckptfmt._storage.format import ReadResult
from ckptfmt._storage.source import Source
from ckptfmt.converters.dcp._data import join_chunks, read_object
from ckptfmt.converters.dcp._metadata import Extent, Item, Sharded, read_metadata

# Where Megatron and Lightning put what is not sharded.
SIDE_FILES = ("common.pt", "meta.pt")


def read(source: Source) -> ReadResult:
    source.expect_to_read_all()
    metadata = read_metadata(source)
    reader = _ItemReader(source)
    values = [(item.path, reader.read(item)) for item in metadata.items]
    side_files = {}
    for name in SIDE_FILES:
        if name in source.listing():
            extent = Extent(f"{source.name}/{name}", source.sibling(name))
            side_files[name] = reader.read(Item(name, (name,), extent))
    result = to_checkpoint(values, side_files)
    return replace(
        result,
        notes=(*metadata.notes, *result.notes),
        left_out=metadata.left_out,
        checksums="crc32",
    )


class _ItemReader:
    """A reader of items, whose many small pickles together get the allowance of one large one."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._allowance = limits.PICKLE_VALUES_FREE

    def read(self, item: Item) -> Any:
        verify = self._source.verify
        if isinstance(item.stored, Sharded):
            return self._charge(join_chunks(item.key, item.stored, verify=verify))
        self._allowance += limits.PICKLE_VALUES_PER_BYTE * item.stored.blob.size
        return rebuild(read_object(item.stored, item.key, verify=verify), item.path, self._charge)

    def _charge(self, value: Any) -> Any:
        """Count a value against the folder's limits, and return it."""
        if type(value) is Tensor:
            self._source.expect_expansion(value.nbytes, "its tensors")
            return value
        self._allowance -= 1
        if self._allowance < 0:
            raise UnsupportedError("its pickles repeat their parts too often")
        return value
