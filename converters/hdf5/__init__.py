"""HDF5: a dataset for each tensor."""

from ckptfmt._storage.format import Format, deferred
from ckptfmt._storage.source import Source

_SIGNATURE = b"\x89HDF\r\n\x1a\n"

# The signature may follow a user block, whose size is a power of two.
_SIGNATURE_OFFSETS = (0, *(2**power for power in range(9, 21)))


def _detect(source: Source) -> bool:
    blob, size = source.blob, len(_SIGNATURE)
    return any(
        blob.read(at, size) == _SIGNATURE for at in _SIGNATURE_OFFSETS if at + size <= blob.size
    )


FORMAT = Format(
    name="hdf5",
    suffixes=(".h5", ".hdf5"),
    summary="HDF5, with a dataset for each tensor",
    detect=_detect,
    read=deferred(f"{__name__}._reader", "read"),
    write=deferred(f"{__name__}._writer", "write"),
)
