"""The containers that torch.save writes, read and written without torch.

This package goes between bytes and the tree that `torch.load` would return. What that tree means
is in `_frameworks.torch`.

- `_reader`: picks the container, which is an `archive`, a `_script` archive or `_legacy`.
- `pickle_machine`, `pickle_tree`, `_tensors`: from a pickle's opcodes to a graph of inert records,
  to a tree of bounded size, with lazy tensors. `_python2` mends the NumPy values of old files.
- `_writer`, `_pickler`: the archive, and the pickle in it.
- `saved_objects`, `plain_archive`: that tree alone, for the formats `dcp`, `deepspeed` and `fsdp`.
"""

from ckptfmt._model import limits
from ckptfmt._storage import zip_reader
from ckptfmt._storage.format import Format, deferred
from ckptfmt._storage.source import Source

# The legacy format opens with this number, pickled in binary or as text.
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_LEGACY_STARTS = (b"\x8a\x0a" + _LEGACY_MAGIC.to_bytes(10, "little"), b"L%dL" % _LEGACY_MAGIC)


def _detect(source: Source) -> bool:
    if any(start in source.head[:32] for start in _LEGACY_STARTS):
        return True
    return any(name.partition("/")[2] == "data.pkl" for name in zip_reader.directory(source))


def pickle_mentions(source: Source, word: bytes) -> bool:
    """Tell whether a source is an archive that torch itself wrote, with a word in its pickle."""
    members = {name.partition("/")[2]: info for name, info in zip_reader.directory(source).items()}
    pickled = members.get("data.pkl")
    if pickled is None or "ckptfmt.json" in members or pickled.file_size > limits.PICKLE_BYTES:
        return False
    return word in zip_reader.unchecked_member(source, pickled).tobytes()


FORMAT = Format(
    name="torch",
    suffixes=(".pt", ".pth", ".pth.tar", ".pt.tar", ".th", ".ckpt", ".bin"),
    summary="torch.save files, also Lightning's and fairseq's; reads TorchScript",
    detect=_detect,
    read=deferred(f"{__name__}._reader", "read"),
    write=deferred(f"{__name__}._writer", "write"),
    publish=deferred("ckptfmt._frameworks.torch.state_dicts", "publish"),
    metadata="manifest",
)
