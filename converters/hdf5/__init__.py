"""HDF5: a dataset for each tensor. The Keras converter shares `contents` and `structure`."""

from ckptfmt._storage.format import Format, deferred
from ckptfmt._storage.source import Source

_SIGNATURE = b"\x89HDF\r\n\x1a\n"

# The signature may follow a user block, whose size is a power of two.
_SIGNATURE_OFFSETS = (0, *(2**power for power in range(9, 21)))


def _detect(source: Source) -> bool:
    size = len(_SIGNATURE)
    offsets = [offset for offset in _SIGNATURE_OFFSETS if offset + size <= source.size]
    return any(source.read(offset, size) == _SIGNATURE for offset in offsets)


FORMAT = Format(
    name="hdf5",
    suffixes=(".h5", ".hdf5"),
    summary="HDF5, with a dataset for each tensor",
    detect=_detect,
    read=deferred(f"{__name__}._files", "read"),
    write=deferred(f"{__name__}._files", "write"),
    metadata="manifest",
)
