"""A model's weights, in one file or in shards.

A folder's layout, which is stored with its checkpoint, lists its models. Each is a dict of:

- "stem": its safetensors name without the suffix, such as "model" or "critic/adapter_model".
- "prefix": what the names of its weights start with in the checkpoint.
- "index": the "name" and the "metadata" of its index, or None.
- "files": name → the "keys" in that file, and the file's "origin".
- "metadata": what the header of a new file is to have; it may be absent.
"""

import math
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from ckptfmt._model.checkpoint import Checkpoint, Origin, layout_of
from ckptfmt._model.errors import UnsupportedError, UsageError
from ckptfmt._model.options import option
from ckptfmt._model.tensor import Tensor
from ckptfmt._native.shards import grouped
from ckptfmt._storage.source import errors_at
from ckptfmt.converters.huggingface import _documents, _names
from ckptfmt.converters.huggingface._members import MemberReader
from ckptfmt.converters.safetensors import metadata, model_folder, shards, single_file

Layout = dict[str, Any]

# What a layout is called in the error for one that is malformed.
RECORDED_LAYOUT = "the folder's layout that the checkpoint records"
METADATA = "metadata"


@dataclass(frozen=True)
class Model:
    """One of a folder's models. Its weights go by their names in its files.

    Attributes:
        state: the name of a file → the entries of its state dict that are no tensors.
    """

    layout: Layout
    weights: dict[str, Tensor] = field(default_factory=dict)
    kinds: dict[str, str] = field(default_factory=dict)
    state: dict[str, Any] = field(default_factory=dict)


def new_layout(stem: str, prefix: str = "") -> Layout:
    return {"stem": stem, "prefix": prefix, "index": None, "files": {}}


def is_pickled(layout: Layout) -> bool:
    """Tell whether a model's weights came in torch files, and not in safetensors."""
    return any(name.endswith(".bin") for name in layout["files"])


def metadata_of(layout: Layout) -> dict[str, str]:
    """Return the metadata of all of a model's files."""
    origins = [Origin(metadata.FORMAT_NAME, layout.get(METADATA))]
    origins += [Origin(*file["origin"]) for file in layout["files"].values() if file["origin"]]
    return {key: text for origin in origins for key, text in metadata.in_origin(origin).items()}


def models_of(checkpoint: Checkpoint) -> tuple[list[Model], list[str]]:
    """Share the weights out among the folder's models, and name also those that none takes."""
    layouts = layout_of(checkpoint, _names.FORMAT_NAME).get("models")
    if not layouts:
        is_adapter = _names.ADAPTER_CONFIG in checkpoint.state
        layout = new_layout("adapter_model" if is_adapter else "model")
        layouts = [layout | {METADATA: metadata.in_origin(checkpoint.origin)}]
    state = checkpoint.state
    models = [
        Model(layout, state={name: state[name] for name in layout["files"] if name in state})
        for layout in layouts
    ]
    homeless = []
    for name, tensor in checkpoint.weights.items():
        model = model_for(name, models)
        if model is None:
            homeless.append(name)
            continue
        key = name.removeprefix(model.layout["prefix"])
        model.weights[key] = tensor
        if name in checkpoint.kinds:
            model.kinds[key] = checkpoint.kinds[name]
    return models, homeless


def recorded_files(model: Model) -> dict[str, Checkpoint]:
    """Return the files that a model came in, with those of their weights that it still has."""
    return {name: _contents(model, name, file) for name, file in model.layout["files"].items()}


def _contents(model: Model, name: str, file: dict[str, Any]) -> Checkpoint:
    return Checkpoint(
        weights={key: model.weights[key] for key in file["keys"] if key in model.weights},
        kinds=model.kinds,
        state=model.state.get(name, {}),
        origin=Origin(*file["origin"]) if file["origin"] else None,
    )


def read_file(members: MemberReader, stem: str, name: str) -> Model:
    """Read a model that is one file."""
    file = _read_weights(members, name)
    return _model_of(new_layout(stem), {name: file}, dict(file.weights))


def read_shards(members: MemberReader, stem: str, index_name: str) -> Model:
    """Read a model by its index."""
    files: dict[str, Checkpoint] = {}

    def read_shard(shard: str) -> dict[str, Tensor]:
        name = os.path.join(os.path.dirname(index_name), shard)
        files[name] = _read_weights(members, name)
        return dict(files[name].weights)

    index_file = members.folder.member(index_name)
    with errors_at(index_file.name):
        index = shards.parse_index(index_file)
        index_metadata = index.metadata or {}
        if members.folder.use_manifest and single_file.find_manifest(index_metadata):
            raise _whole_checkpoint_error(index_name)
        weights = shards.gather(index, read_shard)
    # The index is sorted, so it is the shard that knows which name of a tie comes first.
    in_shard_order = {key: weights[key] for file in files.values() for key in file.weights}
    aliases = Checkpoint(weights=in_shard_order).aliases
    weights = {key: weights[key] for key in sorted(weights, key=lambda key: key in aliases)}
    layout = new_layout(stem) | {"index": {"name": index_name, "metadata": index_metadata}}
    return _model_of(layout, files, weights)


def _read_weights(members: MemberReader, name: str) -> Checkpoint:
    file = members.read(name).checkpoint
    if file.optimizers or file.step is not None or file.epoch is not None:
        raise _whole_checkpoint_error(name)
    return file


def _whole_checkpoint_error(name: str) -> UnsupportedError:
    return UnsupportedError(f"{name!r} is a whole checkpoint; name that file, and not its folder")


def _model_of(layout: Layout, files: dict[str, Checkpoint], weights: dict[str, Tensor]) -> Model:
    file_layouts = {}
    for name, file in files.items():
        origin = None if file.origin is None else (file.origin.format, file.origin.layout)
        file_layouts[name] = {"keys": list(file.weights), "origin": origin}
    return Model(
        layout | {"files": file_layouts},
        weights,
        kinds={key: kind for file in files.values() for key, kind in file.kinds.items()},
        state={name: dict(file.state) for name, file in files.items() if file.state},
    )


def with_prefixes(models: list[Model]) -> list[Model]:
    """Give each model the prefix that tells its weights from those of the others.

    The first has none, unless its names could then be taken for another's.
    """
    stems = [model.layout["stem"] for model in models]
    prefixes = [_prefix_for(stem, stems) for stem in stems]
    other_prefixes = tuple(prefixes[1:])
    is_main = "/" not in stems[0] or len(models) == 1
    if is_main and not any(name.startswith(other_prefixes) for name in models[0].weights):
        prefixes[0] = ""
    models = [
        replace(model, layout=model.layout | {"prefix": prefix})
        for model, prefix in zip(models, prefixes, strict=True)
    ]
    for model, prefix in zip(models, prefixes, strict=True):
        if any(model_for(prefix + name, models) is not model for name in model.weights):
            raise UnsupportedError(f"two of its models would have weights named {prefix}*")
    return models


def _prefix_for(stem: str, stems: list[str]) -> str:
    """Return "critic." for the only model in critic/, and else one that has the file's name."""
    folder, _, name = stem.rpartition("/")
    if sum(other.startswith(f"{folder}/") for other in stems) == 1:
        return f"{folder}."
    return f"{folder}.{name}." if folder else f"{name}."


def model_for(weight_name: str, models: Iterable[Model]) -> Model | None:
    """Return the model with the longest prefix that a weight's name starts with."""
    fitting = [model for model in models if weight_name.startswith(model.layout["prefix"])]
    return max(fitting, key=lambda model: len(model.layout["prefix"]), default=None)


def lay_out(
    model: Model, max_shard_size: int | None, config: Tensor | None
) -> dict[str, Checkpoint | Tensor]:
    """Return the name and the contents of each of a model's files.

    They are those that it came in, unless its weights' names have changed or a size is asked for.
    """
    files, index = model.layout["files"], model.layout["index"]
    recorded_keys = {key for file in files.values() for key in file["keys"]}
    if not files or max_shard_size is not None or recorded_keys != model.weights.keys():
        files, index = _new_files(model, max_shard_size, config)
    contents: dict[str, Checkpoint | Tensor] = {
        name: _contents(model, name, file) for name, file in files.items()
    }
    if index is not None:
        contents[index["name"]] = _index_document(index, files, model.weights)
    return contents


def _index_document(
    index: dict[str, Any], files: dict[str, Any], weights: dict[str, Tensor]
) -> Tensor:
    folder = _names.folder_prefix(index["name"])
    weight_map = {
        key: name.removeprefix(folder) for name, file in files.items() for key in file["keys"]
    }
    # Tied weights count once.
    sizes = {weights[key]._identity: weights[key].nbytes for key in weight_map}
    totals = {**index["metadata"], "total_size": sum(sizes.values())}
    return _documents.encode({"metadata": totals, "weight_map": weight_map})


def _new_files(
    model: Model, max_shard_size: int | None, config: Tensor | None
) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """Return a layout's "files" and "index", under the names that save_pretrained would choose."""
    old_files, weights = model.layout["files"], model.weights
    if is_pickled(model.layout):
        stem, suffix = _pickled_stem(model.layout["stem"]), ".bin"
    else:
        stem, suffix = model.layout["stem"], single_file.SUFFIX
        weights = _without_tied_head(weights, config)
    if max_shard_size is None and model.layout["index"] is not None:
        # About as many shards as it came in.
        total_size = sum(tensor.nbytes for tensor in weights.values())
        max_shard_size = math.ceil(total_size / max(1, len(old_files)))
    if max_shard_size is None and not model_folder.is_adapter(stem):
        max_shard_size = sys.maxsize  # A shard also ends when its header is full.
    parts = [weights] if max_shard_size is None else _split(weights, max_shard_size)
    origin = next((file["origin"] for file in old_files.values()), None)
    if not is_pickled(model.layout) and (header := metadata_of(model.layout)):
        origin = (metadata.FORMAT_NAME, header)
    if len(parts) <= 1:
        return {stem + suffix: {"keys": list(weights), "origin": origin}}, None
    if model_folder.is_adapter(stem) or stem == model_folder.LORA_STEM:
        raise UsageError(
            f"PEFT cannot load an adapter from shards; leave out {option('max_shard_size')}"
        )
    files = {
        shard_name(stem, number, len(parts), suffix): {"keys": list(part), "origin": origin}
        for number, part in enumerate(parts, 1)
    }
    return files, {"name": stem + suffix + model_folder.INDEX_SUFFIX, "metadata": {}}


def shard_name(stem: str, number: int, count: int, suffix: str) -> str:
    return f"{stem}-{number:05}-of-{count:05}{suffix}"


def _pickled_stem(stem: str) -> str:
    """Return "pytorch_model" for "model". Adapters and diffusers' models keep their names."""
    base = _names.base_name(stem)
    if base.startswith(model_folder.MAIN_STEM):
        return f"{_names.folder_prefix(stem)}pytorch_{base}"
    return stem


def _split(weights: dict[str, Tensor], max_shard_size: int) -> list[dict[str, Tensor]]:
    """Share weights out among shards. A tie's names stay together, as only then is it recorded."""
    aliases = Checkpoint(weights=weights).aliases
    distinct = ((name, tensor) for name, tensor in weights.items() if name not in aliases)
    parts = list(grouped(distinct, max_shard_size))
    for alias, first_name in aliases.items():
        part = next(part for part in parts if first_name in part)
        part[alias] = weights[alias]
    return parts


def _without_tied_head(weights: dict[str, Tensor], config: Tensor | None) -> dict[str, Tensor]:
    """Leave out lm_head.weight if from_pretrained ties it again. Other ties are written twice."""
    heads = [name for name in weights if f".{name}".endswith(".lm_head.weight")]
    if config is None or len(heads) != 1 or heads[0] not in Checkpoint(weights=weights).aliases:
        return weights
    if _documents.parse(config, model_folder.CONFIG).get("tie_word_embeddings") is not True:
        return weights
    return {name: tensor for name, tensor in weights.items() if name != heads[0]}
