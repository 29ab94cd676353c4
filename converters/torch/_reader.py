"""Opening torch's two containers: the zip archive, and the legacy stream of pickles."""

import io
import struct
from typing import Any
from zipfile import ZipInfo

from ckptfmt._model import limits
from ckptfmt._model.blob import Blob
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import InvalidFileError, UnsupportedError
from ckptfmt._model.flat import entries
from ckptfmt._native.unpacking import unpack
from ckptfmt._storage import zip_reader
from ckptfmt._storage.files import as_file
from ckptfmt._storage.source import Source, parsing
from ckptfmt.converters.torch import _pickle_machine, _script
from ckptfmt.converters.torch import _vocabulary as words
from ckptfmt.converters.torch._layout import split, split_opened
from ckptfmt.converters.torch._pickle_tree import Resolver
from ckptfmt.converters.torch._tensors import TensorBuilder, storage_class

_COUNT = struct.Struct("<q")


def read(source: Source) -> Checkpoint:
    directory = zip_reader.directory(source)
    if not directory:
        return split(_read_legacy(source), source.note)
    roots = [name.partition("/")[0] for name in directory if name.partition("/")[2] == words.PICKLE]
    if len(roots) != 1:
        raise InvalidFileError(f"the archive has {len(roots)} members named {words.PICKLE}")
    root = roots[0] + "/"
    members = {n.removeprefix(root): info for n, info in directory.items() if n.startswith(root)}
    if words.MANIFEST in members and source.use_manifest:
        manifest = bytes(zip_reader.unchecked_member(source, members[words.MANIFEST]).read())
        found = {
            name: zip_reader.unchecked_member(source, info)
            for name, info in members.items()
            if name.startswith("data/") or name in (words.PICKLE, words.BYTE_ORDER)
        }
        return unpack(source, words.FORMAT_NAME, manifest, found)
    # A manifest whose name is damaged would pass for a member that nothing refers to.
    for name, info in directory.items():
        if not name.startswith(root + "data/"):
            zip_reader.data_offset(source, info)
    return _read_zip(source, members)


def _read_zip(source: Source, members: dict[str, ZipInfo]) -> Checkpoint:
    # With its CRCs turned off, torch writes zero for every member.
    has_crc = any(info.CRC for info in members.values())
    source.checksums = "crc32" if has_crc else None
    opened: dict[str, zip_reader.Member] = {}

    def member(name: str) -> zip_reader.Member:
        if name not in members:
            raise InvalidFileError(f"the archive lacks the member {name!r}")
        if name not in opened:
            opened[name] = zip_reader.Member(source, members[name], has_crc=has_crc)
        return opened[name]

    big_endian = words.BYTE_ORDER in members and bytes(member(words.BYTE_ORDER).read()) == b"big"

    def unpickle(name: str) -> tuple[Any, TensorBuilder]:
        """Each pickle has its storages in the folder of its name."""
        pickled = member(f"{name}.pkl")
        if pickled.size > limits.PICKLE_BYTES:
            raise _too_long()
        raw, _ = _pickle_machine.run(io.BytesIO(pickled.read()))
        builder = TensorBuilder(source, lambda key: member(f"{name}/{key}"), big_endian=big_endian)
        return Resolver(pickled.size, builder.persistent, builder.build).resolve(raw), builder

    tree, builder = unpickle("data")
    if f"{_script.CONSTANTS}.pkl" in members:
        constants, _ = unpickle(_script.CONSTANTS)
        module = _script.as_state_dict(tree, constants, members, member)
        source.left_out.append("the TorchScript program")
        source.left_out += [f"the file {n!r}" for n in members if n.startswith("extra/")]
        checkpoint = split_opened(module, source.note)
    else:
        checkpoint = split(tree, source.note)
    for entry in reversed(entries(checkpoint)):
        if key := builder.storage_keys.get(entry.tensor._blob):
            member(f"data/{key}").tensor = entry.name
    return checkpoint


class _PickleStream:
    """A file whose reads allocate no more than it holds, or than a pickle may take."""

    def __init__(self, blob: Blob) -> None:
        self._file, self._size = as_file(blob), blob.size
        self.position = 0

    def read(self, count: int) -> bytes:
        count = min(count, self._size - self.position)
        if self.position + count > limits.PICKLE_BYTES:
            raise _too_long()
        self.position += count
        return self._file.read(count)

    def readline(self) -> bytes:
        line = self._file.readline(2**24)
        self.position += len(line)
        return line


def _read_legacy(source: Source) -> Any:
    """Five pickles: a magic number, a version, system facts, the object and its storage keys."""
    stream = _PickleStream(source.blob)
    *_, (raw, references), (keys, _) = (_pickle_machine.run(stream) for _ in range(5))
    storages: dict[str, Blob] = {}
    position = stream.position
    with parsing("the list of storages"):
        ids = [reference.id for reference in references]
        classes = {id[2]: id[1] for id in ids if id[0] == "storage" and type(id[2]) is str}
        for key in map(_text, keys):
            (count,) = _COUNT.unpack(source.blob.window(position, _COUNT.size).read())
            size = storage_class(classes[key])[1].nbytes((count,))
            storages[key] = source.blob.window(position + _COUNT.size, size)
            position += _COUNT.size + size
    if position < source.blob.size:
        source.left_out.append(f"{source.blob.size - position:,} bytes after the checkpoint")
    builder = TensorBuilder(source, storages.__getitem__)
    return Resolver(stream.position, builder.persistent, builder.build).resolve(raw)


def _text(key: Any) -> str:
    if type(key) is not str:
        raise TypeError("a key is not text")
    return key


def _too_long() -> UnsupportedError:
    return UnsupportedError(f"the pickle is longer than {limits.PICKLE_BYTES:,} bytes")
