"""HDF5: a dataset for each tensor."""

from ckptfmt._storage.format import Format, deferred
from ckptfmt._storage.source import Source

_SIGNATURE = b"\x89HDF\r\n\x1a\n"

# The signature may follow a user block of one of these sizes.
_SIGNATURE_OFFSETS = (0, 512, 1024, 2048)


def _detect(source: Source) -> bool:
    return any(source.head.startswith(_SIGNATURE, offset) for offset in _SIGNATURE_OFFSETS)


FORMAT = Format(
    name="hdf5",
    suffixes=(".h5", ".hdf5"),
    summary="HDF5, with a dataset for each tensor",
    detect=_detect,
    read=deferred(f"{__name__}._reader", "read"),
    write=deferred(f"{__name__}._writer", "write"),
)
