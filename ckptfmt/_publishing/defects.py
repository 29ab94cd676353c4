"""What makes a checkpoint unfit to be loaded as a model. `validate` reports each defect."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ckptfmt._frameworks.quantization import quantized_parts
from ckptfmt._frameworks.torch import state_dicts
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import quote_names
from ckptfmt._model.frozen_weights import skipped_weights
from ckptfmt._model.options import option
from ckptfmt._model.tensor import Tensor
from ckptfmt.converters.huggingface import configs, fit

NO_WEIGHTS, _CONFIG_JSON = "no-weights", "config-json"

_GATHER = "name the folder that has every rank's files, or save the weights whole, as plain tensors"
_COMPLETE = "restore it into its base model and save that, or reset the base model's file from it"
# What FSDP, FairScale and torch_xla call a rank's slice of a layer's parameters.
_FLAT_SLICE = re.compile(r"(^|\.)(_?flat_param(_\d+)?$|_fsdp_shard[._])")
_MATRIX = re.compile(
    r"(^|\.)(([qkvo]|gate|up|down)_proj|embed_tokens|wte|lm_head|lora_[AB](\.\w+)?)\.weight$"
)


class Defect(NamedTuple):
    """One defect, under the identifier of its finding, with the first tensor that it concerns."""

    id: str
    message: str
    tensor: str | None = None


def defects(checkpoint: Checkpoint) -> list[Defect]:
    """Return all of a checkpoint's defects. No weight's values are read."""
    found = defects_of_files(checkpoint)
    if any(defect.id == _CONFIG_JSON for defect in found):
        return found
    if wrapped := list(fit.wrapped_names(checkpoint)):
        message = (
            f"from_pretrained would not find {quote_names(wrapped, 3)}, whose names have a "
            f"training wrapper in them; converting with {option('weights_only', True)} takes it out"
        )
        found.append(Defect("hollow", message, wrapped[0]))
    found += [Defect("hollow", f"{gap.problem}; {gap.remedy}") for gap in fit.gaps(checkpoint)]
    mismatches = configs.wrong_vocabularies(checkpoint)
    return found + [Defect("config-mismatch", text) for text in mismatches]


def defects_of_files(checkpoint: Checkpoint) -> list[Defect]:
    """Return the defects that show without holding the weights against a config."""
    found = missing_weights(checkpoint)
    if not found and not checkpoint.weights:
        found.append(Defect(NO_WEIGHTS, "it has no weights; name the file that has the model"))
    return found + [Defect(_CONFIG_JSON, message) for message in configs.unparsable(checkpoint)]


def missing_weights(checkpoint: Checkpoint) -> list[Defect]:
    """Return a defect for each way in which a model has weights whose values are not there."""
    weights = checkpoint.weights
    names_by_kind = defaultdict(list)
    for name, kind in state_dicts.unread_weights(checkpoint).items():
        names_by_kind[kind].append(name)
    for name in _placeholders(weights):
        names_by_kind["empty placeholders"].append(name)
    for name, tensor in weights.items():
        if tensor.ndim == 1 and tensor.size and _is_flat_slice(name, weights):
            names_by_kind["flattened slices of the parameters"].append(name)
    found = [
        Defect("hollow", f"it lacks weights: {quote_names(names)} are {kind}; {_GATHER}", names[0])
        for kind, names in names_by_kind.items()
    ]
    if skipped := [name for name in skipped_weights(checkpoint) if name not in weights]:
        message = f"it lacks weights: {quote_names(skipped)} were frozen, and left out; {_COMPLETE}"
        found.append(Defect("hollow", message, skipped[0]))
    return found + list(_codes_without_scales(weights))


def _placeholders(weights: Mapping[str, Tensor]) -> list[str]:
    """Return the empty weights, if they stand for ones that ZeRO-3 or FSDP kept elsewhere."""
    empty = [
        name
        for name, tensor in weights.items()
        if tensor.shape == (0,) and tensor.dtype.inexact and not _is_e3nn(name, weights)
    ]
    layers = [name for name in empty if f".{name}".endswith(".weight")]
    if not layers:
        return []
    filled = sum(f".{name}".endswith(".weight") for name, tensor in weights.items() if tensor.size)

    def needs_values(name: str) -> bool:
        bias = weights.get(name.removesuffix("weight") + "bias")
        return _MATRIX.search(name) is not None or (bias is not None and bias.size > 0)

    return empty if len(layers) > filled or any(map(needs_values, layers)) else []


def _is_flat_slice(name: str, weights: Mapping[str, Tensor]) -> bool:
    if _FLAT_SLICE.search(name):
        return True
    is_ordinary = weights[name].dtype.inexact and weights[name].dtype.bits > 8
    return is_ordinary and _MATRIX.search(name) is not None and not _is_e3nn(name, weights)


def _is_e3nn(name: str, weights: Mapping[str, Tensor]) -> bool:
    """Tell whether a weight is of an e3nn layer, which keeps a vector that may be empty."""
    layer, dot, _ = name.rpartition(".")
    return f"{layer}{dot}output_mask" in weights


def _codes_without_scales(weights: Mapping[str, Tensor]) -> Iterator[Defect]:
    packed = [name for name, part in quantized_parts(weights).items() if part == "packed"]
    if names := [name for name in packed if f"{name}.absmax" not in weights]:
        message = f"it lacks weights: the codes {quote_names(names)} have no scales"
        yield Defect("hollow", message, names[0])
