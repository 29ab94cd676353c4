"""The reader of torch files: by the manifest if there is one, and otherwise by the pickle."""

from dataclasses import replace
from zipfile import ZipInfo

from ckptfmt._frameworks.torch import vocabulary
from ckptfmt._frameworks.torch.layout import plain_tree_to_checkpoint, to_checkpoint
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import InvalidFileError
from ckptfmt._model.flat import entries
from ckptfmt._native.unpacking import unpack
from ckptfmt._storage import zip_reader
from ckptfmt._storage.format import ReadResult
from ckptfmt._storage.source import Source
from ckptfmt.converters.torch import _legacy, _script
from ckptfmt.converters.torch.archive import Archive


def read(source: Source) -> ReadResult:
    directory = zip_reader.directory(source)
    if not directory:
        return _read_legacy(source)
    root = _root_folder(directory)
    members = {
        name.removeprefix(root): info for name, info in directory.items() if name.startswith(root)
    }
    if vocabulary.MANIFEST in members and source.use_manifest:
        return ReadResult.from_manifest(_read_by_manifest(source, members))
    # A manifest whose name is damaged would pass for a member that nothing refers to. Finding a
    # member's data checks its name.
    for name, info in directory.items():
        if not name.startswith(root + vocabulary.STORAGE_FOLDER):
            zip_reader.data_offset(source, info)
    return _read_by_pickle(Archive(source, members))


def _read_legacy(source: Source) -> ReadResult:
    saved, unused_bytes = _legacy.read(source)
    result = to_checkpoint(saved)
    if unused_bytes:
        return replace(result, left_out=(f"{unused_bytes:,} bytes after the checkpoint",))
    return result


def _root_folder(directory: dict[str, ZipInfo]) -> str:
    """Return the name, with its slash, of the folder in which torch put all the members."""
    pickles = [name for name in directory if name.partition("/")[2] == vocabulary.PICKLE]
    if len(pickles) != 1:
        raise InvalidFileError(f"the archive has {len(pickles)} members named {vocabulary.PICKLE}")
    return pickles[0].removesuffix(vocabulary.PICKLE)


def _read_by_manifest(source: Source, members: dict[str, ZipInfo]) -> Checkpoint:
    """Read an archive that we wrote. Its manifest has checksums, so the CRCs are not needed."""
    manifest = bytes(zip_reader.unchecked_member(source, members[vocabulary.MANIFEST]).read())
    stored = {
        name: zip_reader.unchecked_member(source, info)
        for name, info in members.items()
        if name.startswith(vocabulary.STORAGE_FOLDER)
        or name in (vocabulary.PICKLE, vocabulary.BYTE_ORDER)
    }
    return unpack(source, vocabulary.FORMAT_NAME, manifest, stored)


def _read_by_pickle(archive: Archive) -> ReadResult:
    saved, storage_keys = archive.unpickle("data")
    if _script.is_script(archive):
        result = plain_tree_to_checkpoint(_script.as_state_dict(saved, archive))
        extra_files = [f"the file {name!r}" for name in archive.listed if name.startswith("extra/")]
        result = replace(result, left_out=("the TorchScript program", *extra_files))
    else:
        result = to_checkpoint(saved)
    # A damaged storage is reported under the name of the first tensor that lies in it.
    for entry in reversed(entries(result.checkpoint)):
        if key := storage_keys.get(entry.tensor._blob):
            archive.member(vocabulary.STORAGE_FOLDER + key).tensor = entry.name
    return replace(result, checksums="crc32" if archive.has_crc else None)
