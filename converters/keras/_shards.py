"""The shards that `save_weights(max_shard_size=...)` writes, and their index."""

import os
import re

import msgspec

from ckptfmt._frameworks.keras.layout import FileTree
from ckptfmt._model import limits
from ckptfmt._model.errors import InvalidFileError, UnsupportedError
from ckptfmt._model.options import Spelling
from ckptfmt._storage.source import Source, parsing
from ckptfmt.converters.safetensors import model_folder

_INDEX_SUFFIX = ".weights.json"
_INDEX_START = re.compile(rb'(?s)\s*\{\s*"(metadata|weight_map)".*\.weights\.h5"')
_SHARD = re.compile(r"(?P<stem>.*)_(?P<number>\d{5})\.weights\.h5")


class _Totals(msgspec.Struct):
    total_size: float = 0


class Index(msgspec.Struct):
    """An index. `weight_map` has the shards in which each group of variables lies."""

    weight_map: dict[str, str | list[str]]
    metadata: _Totals = msgspec.field(default_factory=_Totals)

    @property
    def shards(self) -> list[str]:
        lists = ([item] if isinstance(item, str) else item for item in self.weight_map.values())
        return sorted({name for names in lists for name in names})


def is_index(source: Source) -> bool:
    """Tell whether a source is an index, or a folder whose model is the shards of one."""
    if not source.is_folder:
        return _INDEX_START.match(source.head) is not None
    names = source.listing()
    has_other_model = "model.weights.h5" in names or model_folder.models_among(names)
    return len(_indexes_in(source)) == 1 and not has_other_model


def is_named_as_shard(file: Source) -> bool:
    return _SHARD.fullmatch(os.path.basename(file.name)) is not None


def _indexes_in(folder: Source) -> list[str]:
    return [name for name in folder.listing() if name.endswith(_INDEX_SUFFIX)]


def index_of(source: Source) -> Index | None:
    """Return the index that a source is or holds, or else the one beside it that lists it."""
    if is_index(source):
        source.expect_to_read_all()
        return _parse(source.member(_indexes_in(source)[0]) if source.is_folder else source)
    shard = _SHARD.fullmatch(os.path.basename(source.name))
    if shard is None or source.path is None or not source.facts(shard["stem"] + _INDEX_SUFFIX):
        return None
    index = _parse(source.member(shard["stem"] + _INDEX_SUFFIX))
    return index if shard[0] in index.shards else None


def _parse(file: Source) -> Index:
    if file.size > limits.HEADER_BYTES:
        raise UnsupportedError(f"the index has over {limits.HEADER_BYTES:,} bytes")
    with parsing("the index of Keras's shards"):
        return msgspec.json.decode(file.blob.tobytes(), type=Index)


def check_not_a_shard(source: Source, tree: FileTree) -> None:
    """Refuse a shard that lacks its index. Only the first has the model's own group."""
    shard = _SHARD.fullmatch(os.path.basename(source.name))
    has_root = any(path.partition("/")[0] == "vars" for path in (*tree.groups, *tree.tensors))
    if shard is None or (has_root and int(shard["number"])):
        return
    if source.assumed.flag("sharded") is not False:
        remedy = Spelling("--assume sharded=false", 'assume={"sharded": False}')
        raise UnsupportedError(
            f"this is one shard of a Keras model, and {shard['stem'] + _INDEX_SUFFIX!r} is not "
            f"beside it to list the others; if it is the whole model after all, pass {remedy}"
        )


def joined(index: Index, trees: list[FileTree]) -> FileTree:
    """Return the tree that one file with all the shards' contents would have."""
    tensors = {path: tensor for tree in trees for path, tensor in tree.tensors.items()}
    texts = {path: text for tree in trees for path, text in tree.texts.items()}
    is_distinct = len(tensors) == sum(len(tree.tensors) for tree in trees)
    size = sum(tensor.nbytes for tensor in tensors.values())
    if not is_distinct or (size < index.metadata.total_size and not texts):
        raise InvalidFileError("the shards don't match their index; they may be of several saves")
    filled = {path.rpartition("/")[0] for path in (*tensors, *texts)}
    groups = dict.fromkeys(group for tree in trees for group in tree.groups if group not in filled)
    attributes = {path: values for tree in trees for path, values in tree.attributes.items()}
    return FileTree(tensors=tensors, groups=list(groups), attributes=attributes, texts=texts)
