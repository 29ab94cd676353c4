"""Opening a torch file: by its manifest if it has one, and otherwise by its pickle."""

from ckptfmt._frameworks.torch import vocabulary as words
from ckptfmt._frameworks.torch.layout import split, split_opened
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import InvalidFileError
from ckptfmt._model.flat import entries
from ckptfmt._native.unpacking import unpack
from ckptfmt._storage import zip_reader
from ckptfmt._storage.source import Source
from ckptfmt.converters.torch import _legacy, _script
from ckptfmt.converters.torch.archive import Archive


def read(source: Source) -> Checkpoint:
    directory = zip_reader.directory(source)
    if not directory:
        return split(_legacy.read(source), source.note)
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
    return _read_plain(source, Archive(source, members))


def _read_plain(source: Source, archive: Archive) -> Checkpoint:
    source.checksums = "crc32" if archive.has_crc else None
    tree, storage_keys = archive.unpickle("data")
    if _script.is_script(archive):
        module = _script.as_state_dict(tree, archive)
        source.left_out.append("the TorchScript program")
        source.left_out += [f"the file {n!r}" for n in archive.listed if n.startswith("extra/")]
        checkpoint = split_opened(module, source.note)
    else:
        checkpoint = split(tree, source.note)
    for entry in reversed(entries(checkpoint)):
        if key := storage_keys.get(entry.tensor._blob):
            archive.member(f"data/{key}").tensor = entry.name
    return checkpoint
