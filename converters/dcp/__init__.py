"""The folders that torch.distributed.checkpoint writes, read and written without torch.

`_metadata` reads the index of a folder's items, `_data` reads their values, and `_reader` hands
those to `_frameworks.torch.flat_keys`, which knows what they mean. `_writer` goes the other
way, from `_frameworks.torch.flattening`.
"""

from ckptfmt._storage.format import Format, deferred
from ckptfmt._storage.source import Source


def _detect(source: Source) -> bool:
    """Know a folder by its data files too, so that an unfinished one is refused as such."""
    names = source.listing()
    if any(name.endswith(".distcp") for name in names):
        return True
    if ".metadata" not in names:
        return False
    with source.member(".metadata") as metadata:
        return b"state_dict_metadata" in metadata.head


FORMAT = Format(
    name="dcp",
    suffixes=(),
    summary="torch.distributed.checkpoint folders",
    detect=_detect,
    read=deferred(f"{__name__}._reader", "read"),
    write=deferred(f"{__name__}._writer", "write"),
)
