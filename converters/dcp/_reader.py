"""A folder as the dict that was saved, which is then split like any torch file."""

from dataclasses import replace
from typing import Any

from ckptfmt._frameworks.torch.flat_keys import megatron_optimizers, nested, nested_counters
from ckptfmt._frameworks.torch.layout import split
from ckptfmt._model import limits
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import UnsupportedError, quote_names
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.tree import rebuild
from ckptfmt._storage.source import Source
from ckptfmt.converters.dcp._archives import object_in
from ckptfmt.converters.dcp._chunks import assembled
from ckptfmt.converters.dcp._metadata import Archive, Item, Sharded, read_items

# Where Megatron and Lightning put what is not sharded.
_SIDE_FILES = ("common.pt", "meta.pt")


def read(source: Source) -> Checkpoint:
    source.expect_to_read_all()
    source.checksums = "crc32"
    items = read_items(source)
    values = _Values(source)
    root = nested([(item.path, values.of(item)) for item in items], source.note)
    root, unsplit = megatron_optimizers(root)
    if unsplit:
        source.note(
            f"optimizer entries that name no weight were kept as state: {quote_names(unsplit)}"
        )
    for name in sorted({*_SIDE_FILES} & {*source.listing()}):
        file = Archive(f"{source.name}/{name}", source.sibling(name))
        saved = values.of(Item(name, (name,), file))
        for key, value in saved.items() if isinstance(saved, dict) else [(name, saved)]:
            if key in root:
                unsplit[f"{name}/{key}"] = value
            else:
                root[key] = value
    checkpoint = split(root, source.note)
    return replace(checkpoint, state={**checkpoint.state, **unsplit}, **nested_counters(root))


class _Values:
    """Reads items. Many small pickles together get no more allowance than a large one."""

    def __init__(self, source: Source) -> None:
        self._source, self._allowance = source, limits.PICKLE_VALUES_FREE

    def of(self, item: Item) -> Any:
        verify = self._source.verify
        if isinstance(item.stored, Sharded):
            return self._count(assembled(item.key, item.stored, verify=verify))
        self._allowance += limits.PICKLE_VALUES_PER_BYTE * item.stored.blob.size
        return rebuild(object_in(item.stored, item.key, verify=verify), item.path, self._count)

    def _count(self, value: Any) -> Any:
        if type(value) is Tensor:
            self._source.expect_expansion(value.nbytes, "its tensors")
            return value
        self._allowance -= 1
        if self._allowance < 0:
            raise UnsupportedError("its pickles repeat their parts too often")
        return value
