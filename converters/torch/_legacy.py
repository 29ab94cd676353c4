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
_LONGEST_LINE = 2**24


class _PickleStream:
    """A file whose reads allocate no more than it holds, or than a pickle may take."""

    def __init__(self, blob: Blob) -> None:
        self._file = as_file(blob)
        self._size = blob.size
        self.position = 0

    def read(self, count: int) -> bytes:
        count = min(count, self._size - self.position)
        pickle_machine.check_length(self.position + count)
        self.position += count
        return self._file.read(count)

    def readline(self) -> bytes:
        line = self._file.readline(_LONGEST_LINE)
        self.position += len(line)
        return line


def read(source: Source) -> tuple[Any, int]:
    """Return the saved object, and the number of bytes that follow its last storage."""
    stream = _PickleStream(source.blob)
    for _ in range(3):  # A magic number, a version, and facts about the system.
        pickle_machine.run(stream)
    raw, references = pickle_machine.run(stream)
    storage_keys, _ = pickle_machine.run(stream)
    with parsing("the list of storages"):
        storages, end = _find_storages(source.blob, stream.position, storage_keys, references)
    builder = TensorBuilder(source, storages.__getitem__)
    saved = Resolver(stream.position, builder.persistent, builder.build).resolve(raw)
    return saved, source.blob.size - end


def _find_storages(
    file: Blob, start: int, keys: Any, references: list[pickle_machine.Persistent]
) -> tuple[dict[str, Blob], int]:
    """Return each storage's bytes by its key, and where the last one ends.

    A storage begins with its number of elements. Only the references to it tell their size.
    """
    ids = [reference.id for reference in references]
    class_names = {id[2]: id[1] for id in ids if id[0] == "storage" and type(id[2]) is str}
    storages = {}
    position = start
    for key in keys:
        if type(key) is not str:
            raise TypeError("a key is not text")
        (count,) = _COUNT.unpack(file.window(position, _COUNT.size).read())
        _, dtype = storage_class(class_names[key])
        size = dtype.nbytes((count,))
        storages[key] = file.window(position + _COUNT.size, size)
        position += _COUNT.size + size
    return storages, position
