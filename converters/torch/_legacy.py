"""The container of torch before 1.6: a stream of pickles, and then the storages."""

import struct
from typing import Any

from ckptfmt._model.blob import Blob
from ckptfmt._storage.files import as_file
from ckptfmt._storage.source import Source, parsing
from ckptfmt.converters.torch import pickle_machine
from ckptfmt.converters.torch._tensors import TensorBuilder, storage_class
from ckptfmt.converters.torch.pickle_tree import Resolver

_COUNT = struct.Struct("<q")


class _PickleStream:
    """A file whose reads allocate no more than it holds, or than a pickle may take."""

    def __init__(self, blob: Blob) -> None:
        self._file, self._size = as_file(blob), blob.size
        self.position = 0

    def read(self, count: int) -> bytes:
        count = min(count, self._size - self.position)
        pickle_machine.check_length(self.position + count)
        self.position += count
        return self._file.read(count)

    def readline(self) -> bytes:
        line = self._file.readline(2**24)
        self.position += len(line)
        return line


def read(source: Source) -> Any:
    """Five pickles: a magic number, a version, system facts, the object and its storage keys."""
    stream = _PickleStream(source.blob)
    *_, (raw, references), (keys, _) = (pickle_machine.run(stream) for _ in range(5))
    storages: dict[str, Blob] = {}
    position = stream.position
    with parsing("the list of storages"):
        ids = [reference.id for reference in references]
        classes = {id[2]: id[1] for id in ids if id[0] == "storage" and type(id[2]) is str}
        for key in keys:
            if type(key) is not str:
                raise TypeError("a key is not text")
            (count,) = _COUNT.unpack(source.blob.window(position, _COUNT.size).read())
            size = storage_class(classes[key])[1].nbytes((count,))
            storages[key] = source.blob.window(position + _COUNT.size, size)
            position += _COUNT.size + size
    if position < source.blob.size:
        source.left_out.append(f"{source.blob.size - position:,} bytes after the checkpoint")
    builder = TensorBuilder(source, storages.__getitem__)
    return Resolver(stream.position, builder.persistent, builder.build).resolve(raw)
