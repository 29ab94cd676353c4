"""Shards and their index, as Hugging Face lays them out. The manifest is in the index."""

import codecs
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import msgspec

from ckptfmt._model import limits
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import InvalidFileError, MissingFileError, UsageError, quote_names
from ckptfmt._model.tensor import Tensor
from ckptfmt._native import container, strict_json
from ckptfmt._native.packing import Packing, check_manifest_size
from ckptfmt._native.shards import DEFAULT_SHARD_BYTES, grouped
from ckptfmt._storage.checksums import digest
from ckptfmt._storage.format import ReadResult
from ckptfmt._storage.output import Output
from ckptfmt._storage.source import Source, errors_at
from ckptfmt._storage.stores import store_for
from ckptfmt.converters.safetensors import model_folder, single_file
from ckptfmt.converters.safetensors.metadata import for_header
from ckptfmt.converters.safetensors.model_folder import INDEX_SUFFIX, MAIN_STEM
from ckptfmt.converters.safetensors.single_file import SUFFIX

_DEFAULT_INDEX = MAIN_STEM + SUFFIX + INDEX_SUFFIX
_TOTAL_SIZE = "total_size"
_ANY_NAME = re.compile(".*", re.DOTALL)


class Index(msgspec.Struct, kw_only=True):
    """An index of shards. `weight_map` has the name of each tensor's shard."""

    metadata: dict[str, Any] | None = None
    weight_map: dict[str, str]


def detect(source: Source) -> bool:
    """Tell whether a source is an index, or a folder with one."""
    if source.is_folder:
        return bool(_safetensors_indexes(source.listing()))
    text = source.head.removeprefix(codecs.BOM_UTF8)
    return re.match(rb'\s*\{\s*"(metadata|weight_map)"\s*:\s*\{', text) is not None


def _safetensors_indexes(names: Iterable[str]) -> list[str]:
    # A published folder often has pytorch_model.bin.index.json as well.
    return [
        name
        for name in names
        if name.endswith(INDEX_SUFFIX) and not name.endswith(".bin" + INDEX_SUFFIX)
    ]


def file_to_load(folder: Source) -> str:
    """Return the name of the file that a folder with an index stands for.

    As in from_pretrained, a model's single file goes before its index. It is the later of the
    two, since saving shards into a folder removes it.
    """
    names = folder.listing()
    models = model_folder.models_among(names)
    candidates = set()
    for index in _safetensors_indexes(names):
        stem = model_folder.stem_of(index)
        candidates.add(index if stem is None else models[stem])
    if MAIN_STEM + SUFFIX in names:
        candidates.add(MAIN_STEM + SUFFIX)
    if len(candidates) != 1:
        raise UsageError(
            f"the folder has several models; name one of {quote_names(sorted(candidates))}"
        )
    return candidates.pop()


def parse_index(source: Source) -> Index:
    if source.size > limits.MANIFEST_BYTES:
        raise InvalidFileError("the file is too large to be an index of shards")
    text = bytes(source.blob.read()).removeprefix(codecs.BOM_UTF8)
    return strict_json.decode(text, Index, "the index of shards")


def read(source: Source) -> ReadResult:
    """Read the shards that an index lists."""
    index = parse_index(source)
    metadata: dict[str, str] = {}

    def read_shard(name: str) -> dict[str, Tensor]:
        blob = source.sibling(name)
        with errors_at(os.path.join(os.path.dirname(source.name), name)):
            shard_metadata, tensors = container.parse(blob, container.read_header(blob))
        metadata.update(shard_metadata)
        return tensors

    tensors = gather(index, read_shard)
    beside = index.metadata or {}
    metadata |= {
        key: text for key, text in beside.items() if type(text) is str and key != _TOTAL_SIZE
    }
    manifest = single_file.find_manifest(beside)
    return replace(single_file.interpret(source, tensors, metadata, manifest), rewrite=_rewrite)


def gather(index: Index, read_shard: Callable[[str], dict[str, Tensor]]) -> dict[str, Tensor]:
    """Return the shards' tensors in the index's order, and check that the two agree."""
    shards: dict[str, dict[str, Tensor]] = {}
    for name in dict.fromkeys(index.weight_map.values()):
        shards[name] = read_shard(name)
        if unlisted := [key for key in shards[name] if index.weight_map.get(key) != name]:
            raise InvalidFileError(
                f"the index doesn't say that {name!r} holds {quote_names(unlisted)}"
            )
    if absent := [key for key, name in index.weight_map.items() if key not in shards[name]]:
        raise InvalidFileError(f"the index lists {quote_names(absent)}, which the shards lack")
    return {key: shards[name][key] for key, name in index.weight_map.items()}


def listed_by(folder: str, indexes: Iterable[str]) -> set[str]:
    """Return the shards that some indexes list. All names are relative to the folder."""
    shards = set()
    for name in indexes:
        try:
            with Source(os.path.join(folder, name)) as source:
                listed = set(parse_index(source).weight_map.values())
        except (InvalidFileError, MissingFileError):  # No tool can load anything by it.
            continue
        shards |= {os.path.normpath(os.path.join(os.path.dirname(name), shard)) for shard in listed}
    return shards


def are_wanted(output: Output) -> bool:
    """Tell whether the user asks for shards, or names a folder of them to be replaced."""
    if output.max_shard_size is not None or output.name.lower().endswith(INDEX_SUFFIX):
        return True
    if output.path is None or is_named_as_one_file(output):
        return False
    store = store_for(output.path)
    info = store.stat(output.path)
    return info is not None and info.is_folder and _DEFAULT_INDEX in store.list(output.path)


def is_named_as_one_file(output: Output) -> bool:
    return output.name.lower().endswith(SUFFIX)


def _rewrite(checkpoint: Checkpoint, output: Output) -> None:
    """Write the reset of a sharded target, which stays in shards unless its name says otherwise."""
    if is_named_as_one_file(output):
        single_file.write(checkpoint, output)
    else:
        write(checkpoint, output)


def write(checkpoint: Checkpoint, output: Output) -> None:
    """Write shards and then their index, into a folder or beside the index that is named."""
    if is_named_as_one_file(output):
        raise UsageError(f"shards go to a folder, or beside an index named *{INDEX_SUFFIX}")
    replaces_folder = not output.name.lower().endswith(INDEX_SUFFIX)
    if replaces_folder:
        output.enter(_DEFAULT_INDEX)
    index_name = _DEFAULT_INDEX if replaces_folder else os.path.basename(output.name)
    stem = index_name[: -len(INDEX_SUFFIX)].removesuffix(SUFFIX)
    _supersede_old_files(output, index_name, stem, replaces_folder=replaces_folder)

    packing = Packing(checkpoint, single_file.CARRIER)
    metadata = for_header(checkpoint)
    shards = list(grouped(packing.tensors.items(), output.max_shard_size or DEFAULT_SHARD_BYTES))
    digests: dict[str, str] = {}
    weight_map: dict[str, str] = {}
    for number, tensors in enumerate(shards, 1):
        file = output.side_file()
        shard_digests = container.write(file, tensors, lambda _: metadata)
        # A name that changes with the content spares the old shards until the index is in place.
        forms = [(tensor.dtype, tensor.shape) for tensor in tensors.values()]
        content = digest(msgspec.json.encode([shard_digests, forms, metadata]))
        name = f"{stem}-{number:05}-of-{len(shards):05}-{content}{SUFFIX}"
        output.keep(file, name)
        digests |= shard_digests
        weight_map |= dict.fromkeys(tensors, name)
    index_metadata = {
        _TOTAL_SIZE: sum(tensor.nbytes for tensor in packing.tensors.values()),
        container.MANIFEST_KEY: packing.manifest(digests).decode(),
    }
    index = Index(metadata=index_metadata, weight_map=weight_map)
    text = msgspec.json.format(msgspec.json.encode(index)) + b"\n"
    check_manifest_size(text, index_name)
    output.main_file().write_at(0, text)


def _supersede_old_files(
    output: Output, index_name: str, stem: str, *, replaces_folder: bool
) -> None:
    """Have the old shards deleted, and those of a killed save, unless another index lists them.

    Where the destination is the folder, the old model's other files go too, since some would
    load instead of the new shards.
    """
    names = output.old_side_files(_ANY_NAME) - {index_name}
    written_by_us = re.compile(re.escape(stem) + r"-\d+-of-\d+-[0-9a-f]{16}\.safetensors")
    old_shards = set(filter(written_by_us.fullmatch, names))
    other_copies = set()
    if replaces_folder:
        old_shards |= {name for name in names if model_folder.stem_of_shard(name) == stem}
        other_copies = {name for name in names if model_folder.stem_of(name) == stem}
    if old_shards:
        other_indexes = [name for name in names - other_copies if name.endswith(INDEX_SUFFIX)]
        old_shards -= listed_by(os.path.dirname(output.beside(index_name)), other_indexes)
    output.supersede(old_shards)
    output.supersede(other_copies, required=True)
