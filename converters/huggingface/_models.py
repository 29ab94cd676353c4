"""A model's weights, in one file or in shards.

A folder's layout lists its models, each as a dict of:

- "stem": its safetensors name without the suffix, such as "model" or "critic/adapter_model".
- "prefix": what the names of its weights start with.
- "index": the name and the metadata of its index, or None.
- "files": name → the "keys" in that file, and the file's own "origin".
"""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from ckptfmt._model.checkpoint import Checkpoint, Origin
from ckptfmt._model.errors import UnsupportedError, UsageError
from ckptfmt._model.tensor import Tensor
from ckptfmt._native.shards import grouped
from ckptfmt._storage.source import Source, errors_at
from ckptfmt.converters.huggingface import _documents, _members, _names
from ckptfmt.converters.safetensors import shards as _shards
from ckptfmt.converters.safetensors import single_file

Layout = dict[str, Any]


@dataclass
class Model:
    """`state` has, by file, the entries of a state dict that are no tensors."""

    layout: Layout
    weights: dict[str, Tensor] = field(default_factory=dict)
    kinds: dict[str, str] = field(default_factory=dict)
    state: dict[str, Any] = field(default_factory=dict)


def new_layout(stem: str, prefix: str = "") -> Layout:
    return {"stem": stem, "prefix": prefix, "index": None, "files": {}}


def read(source: Source, stem: str, name: str, *, is_index: bool) -> Model:
    model = Model(new_layout(stem))

    def read_file(file: str) -> dict[str, Tensor]:
        own, _ = _members.read(source, file)
        if own.optimizers or own.step is not None or own.epoch is not None:
            raise _holds_more(file)
        origin = own.origin and (own.origin.format, own.origin.layout)
        model.layout["files"][file] = {"keys": list(own.weights), "origin": origin}
        model.kinds |= own.kinds
        if own.state:
            source.note(f"what is no plain tensor in {file!r} is kept as state, and not as weights")
            model.state[file] = dict(own.state)
        return dict(own.weights)

    if not is_index:
        model.weights = read_file(name)
        return model
    member = source.member(name)
    with errors_at(member.name):
        index = _shards.parse_index(member)
        if source.use_manifest and single_file.find_manifest(index.metadata or {}):
            raise _holds_more(name)
        folder = os.path.dirname(name)
        found = _shards.gather(index, lambda file: read_file(os.path.join(folder, file)))
    # The index is sorted, so it is the shard that knows which name of a tie comes first.
    stored = {key: found[key] for file in model.layout["files"].values() for key in file["keys"]}
    aliases = Checkpoint(weights=stored).aliases
    model.weights = {key: found[key] for key in sorted(found, key=aliases.__contains__)}
    model.layout["index"] = {"name": name, "metadata": index.metadata or {}}
    return model


def _holds_more(name: str) -> UnsupportedError:
    return UnsupportedError(f"{name!r} is a whole checkpoint; name that file, and not its folder")


def give_prefixes(models: list[Model]) -> None:
    """The first model has none, unless its names could then be taken for another's."""
    for model in models:
        folder, _, stem = model.layout["stem"].rpartition("/")
        is_alone = sum(other.layout["stem"].startswith(f"{folder}/") for other in models) == 1
        model.layout["prefix"] = (folder if is_alone else f"{folder}.{stem}".lstrip(".")) + "."
    first, others = models[0], tuple(model.layout["prefix"] for model in models[1:])
    is_main = "/" not in first.layout["stem"] or not others
    if is_main and not any(name.startswith(others) for name in first.weights):
        first.layout["prefix"] = ""
    layouts = [model.layout for model in models]
    for model in models:
        prefix = model.layout["prefix"]
        if any(owner(prefix + name, layouts) is not model.layout for name in model.weights):
            raise UnsupportedError(f"two of its models would have weights named {prefix}*")


def owner(name: str, layouts: Iterable[Layout]) -> Layout | None:
    fitting = [layout for layout in layouts if name.startswith(layout["prefix"])]
    return max(fitting, key=lambda layout: len(layout["prefix"]), default=None)


def lay_out(
    model: Model, limit: int | None, config: Tensor | None
) -> dict[str, Checkpoint | Tensor]:
    """Name → the contents of each of a model's files. It takes from `model.state` what it uses."""
    layout, weights = model.layout, model.weights
    files, index = layout["files"], layout["index"]
    recorded = {key for file in files.values() for key in file["keys"]}
    if not files or limit is not None or recorded != weights.keys():
        files, index = _new_files(layout, weights, limit, config)
    contents: dict[str, Checkpoint | Tensor] = {
        name: Checkpoint(
            weights={key: weights[key] for key in file["keys"]},
            kinds=model.kinds,
            state=model.state.pop(name, {}),
            origin=file["origin"] and Origin(*file["origin"]),
        )
        for name, file in files.items()
    }
    if index is not None:
        folder = index["name"].removesuffix(os.path.basename(index["name"]))
        places = {k: name.removeprefix(folder) for name, own in files.items() for k in own["keys"]}
        size = sum({weights[key]._identity: weights[key].nbytes for key in places}.values())
        about = {**index["metadata"], "total_size": size}
        contents[index["name"]] = _documents.encode({"metadata": about, "weight_map": places})
    return contents


def _new_files(
    layout: Layout, weights: dict[str, Tensor], limit: int | None, config: Tensor | None
) -> tuple[dict[str, Any], dict[str, Any] | None]:
    stem, suffix, old = layout["stem"], ".safetensors", layout["files"]
    if any(name.endswith(".bin") for name in old):
        folder, slash, base = stem.rpartition("/")
        stem, suffix = folder + slash + "pytorch_" * base.startswith("model") + base, ".bin"
    else:
        weights = _without_tied_head(weights, config)
    if limit is None and layout["index"] is not None:
        limit = -(-sum(tensor.nbytes for tensor in weights.values()) // max(1, len(old)))
    shards = [weights] if limit is None else _split(weights, limit)
    origin = next((file["origin"] for file in old.values()), None)
    if len(shards) <= 1:
        return {stem + suffix: {"keys": list(weights), "origin": origin}}, None
    if _names.is_adapter(stem):
        raise UsageError("PEFT cannot load an adapter from shards; leave out --max-shard-size")
    files = {
        f"{stem}-{number:05}-of-{len(shards):05}{suffix}": {"keys": list(own), "origin": origin}
        for number, own in enumerate(shards, 1)
    }
    return files, {"name": stem + suffix + _names.INDEX, "metadata": {}}


def _split(weights: dict[str, Tensor], limit: int) -> list[dict[str, Tensor]]:
    """A tie can be recorded only within one file, so its further names follow the first."""
    aliases = Checkpoint(weights=weights).aliases
    shards = list(grouped(((n, t) for n, t in weights.items() if n not in aliases), limit))
    for alias, first in aliases.items():
        next(shard for shard in shards if first in shard)[alias] = weights[alias]
    return shards


def _without_tied_head(weights: dict[str, Tensor], config: Tensor | None) -> dict[str, Tensor]:
    """Only where the config has from_pretrained tie it again. Any other tie is written twice."""
    heads = [name for name in weights if f".{name}".endswith(".lm_head.weight")]
    if len(heads) != 1 or heads[0] not in Checkpoint(weights=weights).aliases or config is None:
        return weights
    if _documents.parse(config, _names.CONFIG).get("tie_word_embeddings") is not True:
        return weights
    return {name: tensor for name, tensor in weights.items() if name != heads[0]}
