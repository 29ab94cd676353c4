"""DeepSpeed's checkpoints, of ZeRO stages 0 to 3 or universal, read without DeepSpeed or torch.

A save is a folder, named by its *tag*, of *model files* and *optimizer files*. The optimizer sees
no parameters, only flat *buffers* of them, of which each rank saves a *partition*.

- `tags`: which folder is the save. `_files`: which files it must have, and what is refused.
- `reader`: the entry point. `_weights` and `_optimizer` make the two halves of the checkpoint.
- `_partitions`, `_universal`, `_unpartitioned`: each parameter's master and slots, by layout.
- `masters`: the check that masters round to their weights, which proves the layout right.
"""

from ckptfmt._storage.format import Format, deferred
from ckptfmt._storage.source import Source
from ckptfmt.converters.deepspeed import tags
from ckptfmt.converters.torch import pickle_mentions


def _detect(source: Source) -> bool:
    """Know a file that is only a part of a save too, so that it is refused as such."""
    if source.is_folder:
        return bool(tags.tags_in(source)) and not tags.belongs_to_trainer(source)
    is_part = deferred(f"{__name__}._files", "is_part")
    return pickle_mentions(source, b"ds_version") and bool(is_part(source))


FORMAT = Format(
    name="deepspeed",
    suffixes=(),
    summary="DeepSpeed folders: ZeRO stages 0 to 3, and universal checkpoints",
    detect=_detect,
    read=deferred(f"{__name__}.reader", "read"),
)
