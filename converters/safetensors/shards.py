"""Shards and their index, as Hugging Face lays them out. The manifest is in the index."""

import codecs
import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from ckptfmt._model import limits
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import CheckpointError, InvalidFileError, UsageError, quote_names
from ckptfmt._model.tensor import Tensor
from ckptfmt._native import container, strict_json
from ckptfmt._native.packing import Packing
from ckptfmt._native.shards import DEFAULT_SHARD_BYTES, grouped
from ckptfmt._native.unpacking import unpack
from ckptfmt._storage.checksums import digest
from ckptfmt._storage.output import Output
from ckptfmt._storage.source import Source, errors_at
from ckptfmt.converters.safetensors import single_file

INDEX_SUFFIX = ".index.json"
_DEFAULT_INDEX = "model.safetensors.index.json"


class _Index(msgspec.Struct, kw_only=True):
    metadata: dict[str, Any] | None = None
    weight_map: dict[str, str]


def detect(source: Source) -> bool:
    if source.is_folder:
        return bool(_indexes_in(source))
    text = source.head.removeprefix(codecs.BOM_UTF8)
    return re.match(rb'\s*\{\s*"(metadata|weight_map)"\s*:\s*\{', text) is not None


def _indexes_in(source: Source) -> list[str]:
    # A published folder often has pytorch_model.bin.index.json as well.
    names = [name for name in source.listing() if name.endswith(INDEX_SUFFIX)]
    return [name for name in names if not name.endswith(".bin.index.json")]


def parse_index(source: Source) -> _Index:
    if source.blob.size > 2 * limits.HEADER_BYTES:
        raise InvalidFileError("the file is too large to be an index of shards")
    text = bytes(source.blob.read()).removeprefix(codecs.BOM_UTF8)
    return strict_json.decode(text, _Index, "the index of shards")


def read(source: Source) -> Checkpoint:
    if source.is_folder:
        names = _indexes_in(source)
        if len(names) > 1:
            raise UsageError(f"the folder has several indexes; name one of {quote_names(names)}")
        source.enter(names[0])
    index = parse_index(source)
    metadata: dict[str, str] = {}

    def read_shard(name: str) -> dict[str, Tensor]:
        blob = source.sibling(name)
        with errors_at(os.path.join(os.path.dirname(source.name), name)):
            own, tensors = container.parse(blob, container.read_header(blob))
        metadata.update(own)
        return tensors

    tensors = gather(index, read_shard)
    manifest = single_file.find_manifest(index.metadata or {})
    if manifest is not None and source.use_manifest:
        return unpack(source, single_file.CARRIER.name, manifest, tensors)
    return Checkpoint(weights=tensors, origin=single_file.origin(metadata))


def gather(index: _Index, read_shard: Callable[[str], dict[str, Tensor]]) -> dict[str, Tensor]:
    """The tensors in the index's order, if it and the shards agree."""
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


def is_wanted(output: Output) -> bool:
    template = output.options.template
    keeps_shards = template is not None and detect(template)
    return (
        output.options.max_shard_size is not None
        or output.name.lower().endswith(INDEX_SUFFIX)
        or (keeps_shards and not output.name.lower().endswith(".safetensors"))
    )


def write(checkpoint: Checkpoint, output: Output) -> None:
    if output.name.lower().endswith(".safetensors"):
        raise UsageError(f"shards go to a folder, or beside an index named *{INDEX_SUFFIX}")
    if not output.name.lower().endswith(INDEX_SUFFIX):
        output.enter(_DEFAULT_INDEX)
    stem = os.path.basename(output.path or "")[: -len(INDEX_SUFFIX)].removesuffix(".safetensors")
    packing, metadata = (
        Packing(checkpoint, single_file.CARRIER),
        single_file.metadata_of(checkpoint),
    )
    shards = list(
        grouped(packing.tensors.items(), output.options.max_shard_size or DEFAULT_SHARD_BYTES)
    )
    digests: dict[str, str] = {}
    weight_map: dict[str, str] = {}
    for number, tensors in enumerate(shards, 1):
        file = output.side_file()
        own = container.write(file, tensors, lambda _: metadata)
        forms = [(tensor.dtype, tensor.shape) for tensor in tensors.values()]
        content = digest(msgspec.json.encode([own, forms, metadata]))
        name = f"{stem}-{number:05}-of-{len(shards):05}-{content}.safetensors"
        output.keep(file, name)
        digests |= own
        weight_map |= dict.fromkeys(tensors, name)
    about = {
        "total_size": sum(tensor.nbytes for tensor in packing.tensors.values()),
        container.MANIFEST_KEY: packing.manifest(digests).decode(),
    }
    text = msgspec.json.encode(_Index(metadata=about, weight_map=weight_map))
    output.main_file().write_at(0, msgspec.json.format(text) + b"\n")
    output.supersede(_our_old_shards(output, stem))


def _our_old_shards(output: Output, stem: str) -> set[str]:
    ours = re.compile(re.escape(stem) + r"-\d+-of-\d+-[0-9a-f]{16}\.safetensors")
    with suppress(CheckpointError), Source(output.path or "") as old:
        return set(filter(ours.fullmatch, parse_index(old).weight_map.values()))
    return set()
