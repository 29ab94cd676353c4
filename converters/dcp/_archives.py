"""The object in one of a data file's torch archives."""

import io
from typing import Any

from ckptfmt._frameworks.torch import vocabulary as words
from ckptfmt._model.errors import InvalidFileError
from ckptfmt._storage import zip_reader
from ckptfmt._storage.source import Source, errors_at
from ckptfmt.converters.dcp._metadata import Archive
from ckptfmt.converters.torch import archive as _archive


def object_in(archive: Archive, key: str, *, verify: bool) -> Any:
    source = Source(io.BytesIO(), verify=verify)
    source.name, source.blob = archive.file, archive.blob

    with errors_at(archive.file):
        members = {n.partition("/")[2]: info for n, info in zip_reader.directory(source).items()}
        if words.PICKLE not in members:
            raise InvalidFileError(f"the data of {key!r} is not a whole torch.save archive")
        torch_archive = _archive.Archive(source, members)
        # Opening a member checks its name, and a damaged one would hide the byte order.
        for name in members:
            torch_archive.member(name).tensor = key
        return torch_archive.unpickle("data")[0]
