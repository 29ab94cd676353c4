"""The object in one of a data file's torch archives."""

import io
from typing import Any

from ckptfmt._model.errors import InvalidFileError
from ckptfmt._storage import zip_reader
from ckptfmt._storage.source import Source, blaming
from ckptfmt.converters.dcp._metadata import Archive
from ckptfmt.converters.torch import _pickle_machine
from ckptfmt.converters.torch import _vocabulary as words
from ckptfmt.converters.torch._pickle_tree import Resolver
from ckptfmt.converters.torch._tensors import TensorBuilder


def object_in(archive: Archive, key: str, *, verify: bool) -> Any:
    source = Source(io.BytesIO(), verify=verify)
    source.name, source.blob = archive.file, archive.blob

    def member(name: str) -> zip_reader.Member:
        if name not in members:
            raise InvalidFileError(f"the data of {key!r} is not a whole torch.save archive")
        found = zip_reader.Member(source, members[name], has_crc=has_crc)
        found.tensor = key
        return found

    with blaming(archive.file):
        members = {n.partition("/")[2]: info for n, info in zip_reader.directory(source).items()}
        # A damaged name would hide the byte order.
        for info in members.values():
            zip_reader.data_offset(source, info)
        has_crc = any(info.CRC for info in members.values())
        pickled = member(words.PICKLE)
        raw, _ = _pickle_machine.run(io.BytesIO(pickled.read()))
        is_big = words.BYTE_ORDER in members and bytes(member(words.BYTE_ORDER).read()) == b"big"
        builder = TensorBuilder(source, lambda name: member(f"data/{name}"), big_endian=is_big)
        return Resolver(pickled.size, builder.persistent, builder.build).resolve(raw)
