"""The members of a .keras archive, which is a zip file or a folder. Nothing here needs h5py."""

import tempfile
import zipfile

from ckptfmt._frameworks.keras.layout import Archive
from ckptfmt._model.blob import Blob
from ckptfmt._model.dtypes import DType
from ckptfmt._model.errors import UnsupportedError
from ckptfmt._model.tensor import Tensor
from ckptfmt._storage import zip_reader
from ckptfmt._storage.files import OpenFile, open_stream
from ckptfmt._storage.source import Source

CONFIG, METADATA, WEIGHTS_FILE = "config.json", "metadata.json", "model.weights.h5"
_NEEDED = (METADATA, CONFIG, WEIGHTS_FILE)


def member_names(source: Source) -> set[str]:
    """Return the names in a zip file or in a folder; none for any other file."""
    return {*zip_reader.directory(source), *source.listing()}


def is_archive(names: set[str]) -> bool:
    """Tell whether these are the members of an archive, be its weights in HDF5 or not."""
    has_weights = any(name.startswith("model.weights.") for name in names)
    return has_weights and {CONFIG, METADATA} <= names


def open_archive(source: Source) -> tuple[Blob, Archive]:
    """Return the bytes of an archive's HDF5 file, and its other members."""
    members = _folder_members(source) if source.is_folder else _zip_members(source)
    for name in _NEEDED:
        if name not in members:
            raise UnsupportedError(
                f"this Keras archive has no {name}; weights in npz form are not read, so "
                "save the model again with Keras's defaults"
            )
    archive = Archive(
        config=bytes(members[CONFIG].read()).decode(),
        metadata=bytes(members[METADATA].read()).decode(),
        assets={
            name: Tensor._lazy(DType.UINT8, (blob.size,), blob)
            for name, blob in members.items()
            if name not in _NEEDED
        },
    )
    return members[WEIGHTS_FILE], archive


def _folder_members(source: Source) -> dict[str, Blob]:
    source.expect_to_read_all()
    present = source.listing()
    return {name: source.sibling(name) for name in _NEEDED if name in present}


def _zip_members(source: Source) -> dict[str, Blob]:
    directory = zip_reader.directory(source)
    members: dict[str, Blob] = {
        name: zip_reader.Member(source, info) for name, info in directory.items()
    }
    if WEIGHTS_FILE in members and directory[WEIGHTS_FILE].compress_type != zipfile.ZIP_STORED:
        members[WEIGHTS_FILE] = _inflated(source, members[WEIGHTS_FILE])
    return members


def _inflated(source: Source, member: Blob) -> Blob:
    """Copy a compressed member to a temporary file, since HDF5 seeks and an inflater can't."""
    with tempfile.TemporaryFile() as file:
        file.writelines(member.chunks())
        blob, _ = open_stream(file, source.name)
    if isinstance(blob, OpenFile):
        source.on_close(blob.close)
    return blob
