"""The files of a bundle, and the way from any of them, or from their folder, to its index."""

import codecs
import os
import re

from ckptfmt._model.errors import InvalidFileError, UnsupportedError, quote_names
from ckptfmt._storage.source import Source, parsing
from ckptfmt.converters.safetensors import model_folder

INDEX_SUFFIX = ".index"
TABLE_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")

_DATA = re.compile(r"(?P<prefix>.*)\.data-\d{5}-of-\d{5}")
_SAVED_MODELS = ("saved_model.pb", "saved_model.pbtxt")
_VARIABLES = "variables/variables"
# The text file that names the newest save.
_POINTER = "checkpoint"
_NEWEST = re.compile(rb'model_checkpoint_path: *"(.*)"')


def detect(source: Source) -> bool:
    if source.is_folder:
        names = source.listing()
        has_bundle = any(name in _SAVED_MODELS or _DATA.fullmatch(name) for name in names)
        # A folder on the Hub may have one model for several frameworks.
        return has_bundle and not model_folder.models_among(names)
    name = os.path.basename(source.name)
    if name in _SAVED_MODELS or _DATA.fullmatch(name) or _NEWEST.match(source.head):
        return True
    # A table's first entry has the empty key.
    if not source.head.startswith(b"\0\0"):
        return False
    ending = source.blob.read(max(0, source.size - len(TABLE_MAGIC)))
    return ending == TABLE_MAGIC or name.endswith(INDEX_SUFFIX)


def data_name(prefix: str, shard: int, count: int) -> str:
    return f"{prefix}.data-{shard:05}-of-{count:05}"


def is_saved_model(source: Source) -> bool:
    names = source.listing() or [os.path.basename(source.name)]
    return any(name in _SAVED_MODELS for name in names)


def index_name(source: Source) -> str | None:
    """Return the index that a folder or another file stands for; None if it is one itself."""
    if is_saved_model(source):
        return _VARIABLES + INDEX_SUFFIX
    if source.is_folder:
        return _prefix_in(source) + INDEX_SUFFIX
    if match := _DATA.fullmatch(os.path.basename(source.name)):
        return match["prefix"] + INDEX_SUFFIX
    if _NEWEST.match(source.head):
        prefix = _newest_prefix(source)  # In the V1 format, that is the one file's name.
        return prefix if source.facts(prefix) else prefix + INDEX_SUFFIX
    return None


def _prefix_in(folder: Source) -> str:
    """Return the prefix of a folder's only bundle, or else of the one that it calls the newest."""
    matches = filter(None, map(_DATA.fullmatch, folder.listing()))
    prefixes = sorted({match["prefix"] for match in matches})
    if not prefixes:
        raise InvalidFileError("this folder holds no TensorFlow checkpoint")
    if len(prefixes) == 1:
        return prefixes[0]
    if _POINTER in folder.listing():
        return _newest_prefix(folder.member(_POINTER))
    indexes = quote_names(prefix + INDEX_SUFFIX for prefix in prefixes)
    raise UnsupportedError(f"this folder holds several checkpoints; name one of {indexes}")


def _newest_prefix(pointer: Source) -> str:
    """Return the last step of the path in a pointer. The rest may be another machine's."""
    match = _NEWEST.match(pointer.head)
    if match is None:
        raise InvalidFileError(f"the file {_POINTER!r} names no save; name an {INDEX_SUFFIX} file")
    with parsing(f"the file {_POINTER!r}"):
        path = codecs.decode(match[1], "unicode_escape").encode("latin1").decode()
    return re.split(r"[/\\]", path)[-1]
