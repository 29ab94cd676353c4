"""Orbax: a folder of items, whose arrays are zarr, in an OCDBT store or in a folder each.

What a tree means is in `ckptfmt._frameworks.flax`. Only reading takes tensorstore.
"""

from ckptfmt._storage.format import Format, deferred
from ckptfmt.converters.orbax._folders import detect

FORMAT = Format(
    name="orbax",
    suffixes=(),
    summary="an Orbax folder, with optax state; reading needs tensorstore",
    detect=detect,
    read=deferred(f"{__name__}._reader", "read"),
    write=deferred(f"{__name__}._writer", "write"),
)
