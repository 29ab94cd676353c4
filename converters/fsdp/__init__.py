"""One torch.save file for each rank of FSDP2, or of anything else that has DTensors.

`_families` finds the files that belong together, `_dtensors` puts a tensor together from the
ranks' pieces, and `_reader` does so throughout the saved object.
"""

import re

from ckptfmt._storage.format import Format, deferred
from ckptfmt._storage.source import Source
from ckptfmt.converters import torch

# A folder is known by the file of rank 0 or, so that its absence is reported, that of rank 1.
_LOW_RANK = re.compile(r"(?<!\d)0*[01](?!\d)")


def _detect(source: Source) -> bool:
    if not source.is_folder:
        return _is_rank_file(source)
    from ckptfmt.converters.safetensors import model_folder

    if model_folder.models_among(source.listing()):
        return False
    for name in source.listing():
        info = source.facts(name)
        is_file = info is not None and info.size and not info.is_folder
        if is_file and name.endswith(torch.FORMAT.suffixes) and _LOW_RANK.search(name):
            with source.member(name) as file:
                if _is_rank_file(file):
                    return True
    return False


def _is_rank_file(file: Source) -> bool:
    has_pieces = deferred(f"{__name__}._families", "has_pieces")
    return torch.pickle_mentions(file, b"DTensorSpec") and bool(has_pieces(file))


FORMAT = Format(
    name="fsdp",
    suffixes=(),
    summary="a torch.save file of DTensors for each rank, as from FSDP2",
    detect=_detect,
    read=deferred(f"{__name__}._reader", "read"),
)
