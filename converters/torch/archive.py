"""The pickles and storages in one of torch's zip archives."""

import io
from typing import Any
from zipfile import ZipInfo

from ckptfmt._frameworks.torch import vocabulary
from ckptfmt._model.blob import Blob
from ckptfmt._model.errors import InvalidFileError
from ckptfmt._storage import zip_reader
from ckptfmt._storage.source import Source
from ckptfmt.converters.torch import pickle_machine
from ckptfmt.converters.torch._tensors import TensorBuilder
from ckptfmt.converters.torch.pickle_tree import Resolver


class Archive:
    """An archive whose members are opened on demand.

    Attributes:
        listed: the members, by their names below the archive's root folder.
        has_crc: whether they have checksums.
    """

    def __init__(self, source: Source, listed: dict[str, ZipInfo]) -> None:
        self._source = source
        self.listed = listed
        # With its CRCs turned off, torch writes zero for every member.
        self.has_crc = any(info.CRC for info in listed.values())
        self._opened: dict[str, zip_reader.Member] = {}

    def member(self, name: str) -> zip_reader.Member:
        """Return a member's bytes, which are checked against its CRC as they are read."""
        if name not in self.listed:
            raise InvalidFileError(f"the archive lacks the member {name!r}")
        if name not in self._opened:
            info = self.listed[name]
            self._opened[name] = zip_reader.Member(self._source, info, has_crc=self.has_crc)
        return self._opened[name]

    def unpickle(self, name: str) -> tuple[Any, dict[Blob, str]]:
        """Read the pickle `<name>.pkl`, whose storages are in the folder `<name>`.

        Returns:
            Its value, and the blob of each of its tensors → the key of that tensor's storage.
        """
        big_endian = self._is_big_endian()
        pickled = self.member(f"{name}.pkl")
        pickle_machine.check_length(pickled.size)
        raw, _ = pickle_machine.run(io.BytesIO(pickled.read()))
        builder = TensorBuilder(
            self._source, lambda key: self.member(f"{name}/{key}"), big_endian=big_endian
        )
        value = Resolver(pickled.size, builder.persistent, builder.build).resolve(raw)
        return value, builder.storage_keys

    def _is_big_endian(self) -> bool:
        if vocabulary.BYTE_ORDER not in self.listed:
            return False
        return bytes(self.member(vocabulary.BYTE_ORDER).read()) == b"big"
