"""What the state dicts of a checkpoint's models have besides plain tensors."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np

from ckptfmt._frameworks.torch import quantized, subclasses
from ckptfmt._frameworks.torch.conventions import CONVENTIONS
from ckptfmt._frameworks.torch.layout import Node, to_checkpoint
from ckptfmt._frameworks.torch.survey import (
    is_state_dict_entry,
    longest_prefix,
    searchable_containers,
)
from ckptfmt._model.checkpoint import Checkpoint, layout_of
from ckptfmt._model.flat import tree_name
from ckptfmt._model.optimizer import is_name
from ckptfmt._model.roles import is_average_name
from ckptfmt._model.tree import Path
from ckptfmt._storage.source import parsing

_PACKED_DTYPE = "_packed_params.dtype"
# The entries that are no tensors, and that `load_state_dict` asks for.
_NEEDED = ("_extra_state", _PACKED_DTYPE)


class _Model(NamedTuple):
    """One model, as a layout records it.

    Attributes:
        others: the entries of its state dict that are in the checkpoint's state.
        templates: those of its entries that were spread out.
        versions: the `_metadata` of its state dict.
    """

    prefix: str
    others: dict[str, Any]
    templates: dict[str, Any]
    versions: dict[str, Any]


class SpecialEntry(NamedTuple):
    """An entry that a model needs, and that only a torch file can hold.

    Attributes:
        kind: "quantized" is for torch's own quantization, whose parts say all that there is to say.
            A "subclass" also has a class and attributes, among them its dtype.
        parts: the weights that it was spread out into, if any.
    """

    kind: Literal["quantized", "subclass", "other"]
    parts: tuple[str, ...] = ()


def special_entries(checkpoint: Checkpoint) -> dict[str, SpecialEntry]:
    """Return the quantized and sparse tensors, subclasses and extra state, by their names."""
    entries = {}
    for model in _models(checkpoint):
        for key, value in _needed_others(model).items():
            if value is not None:
                entries[model.prefix + key] = SpecialEntry(
                    "quantized" if key.endswith(_PACKED_DTYPE) else "other"
                )
        for key, template in _needed_templates(model).items():
            parts = tuple(model.prefix + part for part in quantized.part_keys(template))
            is_subclass = subclasses.wrapper_class(template) is not None
            entries[model.prefix + key] = SpecialEntry(
                "subclass" if is_subclass else "quantized", parts
            )
    return entries


def versions(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the `_metadata` of all the models' state dicts, by each submodule's full path."""
    return {
        (model.prefix + path).removesuffix("."): facts
        for model in _models(checkpoint)
        for path, facts in model.versions.items()
        if type(path) is str and type(facts) is dict
    }


def packed_entries(checkpoint: Checkpoint) -> dict[str, tuple[Any, list[str]]]:
    """Return each entry that was spread out, whole, and the weights that it became."""
    entries = {}
    for model in _models(checkpoint):
        weights = {name.removeprefix(model.prefix): t for name, t in checkpoint.weights.items()}
        whole = quantized.gathered(weights, model.templates)
        for key in model.templates.keys() & whole.keys():
            parts = [model.prefix + part for part in quantized.part_keys(model.templates[key])]
            entries[model.prefix + key] = whole[key], parts
    return entries


def unread_weights(checkpoint: Checkpoint) -> dict[str, str]:
    """Return each weight that was kept as state → what it is, such as "one rank's pieces"."""
    unread = {}
    # A state dict that has no plain tensor at all was not taken for a model.
    for path, container in searchable_containers(dict(checkpoint.state)):
        if isinstance(container, dict) and not is_average_name(tree_name(path)):
            for key, value in container.items():
                if is_state_dict_entry(container, key) and (
                    why := subclasses.why_unreadable(value)
                ):
                    unread[key] = why
    for model in _models(checkpoint):
        for key, value in model.others.items():
            if why := subclasses.why_unreadable(value):
                unread[key] = why
            elif type(value) is np.ndarray and key.endswith((".weight", ".bias")):
                unread[key] = "NumPy arrays among its tensors"
    return unread


def publish(checkpoint: Checkpoint) -> Checkpoint:
    """Return the checkpoint whose torch file is one bare state dict, with its special entries."""
    models = _models(checkpoint)
    if not any(_needed_others(model) or _needed_templates(model) for model in models):
        return Checkpoint(weights=checkpoint.weights, kinds=checkpoint.kinds)
    state_dict: OrderedDict[str, Any] = OrderedDict(checkpoint.weights)
    versions: OrderedDict[str, Any] = OrderedDict()
    prefixes = {model.prefix for model in models}
    for model in models:
        prefix = model.prefix
        entries = {
            name.removeprefix(prefix): state_dict.pop(name)
            for name in checkpoint.weights
            if longest_prefix(name, prefixes) == prefix
        }
        entries = quantized.gathered(entries, _needed_templates(model)) | _needed_others(model)
        state_dict |= {prefix + key: value for key, value in entries.items()}
        versions |= {(prefix + key).removesuffix("."): v for key, v in model.versions.items()}
    vars(state_dict)["_metadata"] = versions  # Quantized layers load by their versions.
    return replace(to_checkpoint(state_dict).checkpoint, kinds=checkpoint.kinds)


def _needed_others(model: _Model) -> dict[str, Any]:
    return {
        key: value
        for key, value in model.others.items()
        if key.endswith(_NEEDED) or subclasses.is_sparse(value)
    }


def _needed_templates(model: _Model) -> dict[str, Any]:
    """Return the templates, less those of wrappers for which their one plain tensor will do."""
    return {
        key: template
        for key, template in model.templates.items()
        if quantized.part_keys(template) != [key]
    }


def _models(checkpoint: Checkpoint) -> list[_Model]:
    layouts = (layout_of(checkpoint, convention.name) for convention in CONVENTIONS)
    layout = next(filter(None, layouts), None)
    if layout is None:
        return []
    with parsing("the torch layout that the checkpoint records"):
        templates = dict(layout.get("quantized", ()))
        return list(_models_under(layout["root"], (), checkpoint.state, templates))


def _models_under(
    node: Node, path: Path, state: Any, templates: dict[Path, Any]
) -> Iterator[_Model]:
    entries = state if isinstance(state, Mapping) else {}
    if "prefix" in node and "averages" not in node:
        others = {key: value for key, value in entries.items() if is_name(key)}
        versions = getattr(node["shell"], "_metadata", {})
        model = _Model(node["prefix"], others, dict(templates.get(path, {})), dict(versions))
        parts = [key for entry in model.templates.values() for key in quantized.part_keys(entry)]
        if not all(map(is_name, (model.prefix, *model.templates, *model.versions, *parts))):
            raise TypeError("a name is not text")
        yield model
    for _, key, child in node.get("children", ()):
        yield from _models_under(child, (*path, key), entries.get(key), templates)
