"""A base with an adapter merged in. It computes what the two did, or it is refused."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ckptfmt._frameworks.quantization import quantized_parts
from ckptfmt._lora import heads, names, ties
from ckptfmt._lora.adapter import Adapter
from ckptfmt._lora.arithmetic import with_bias_update, with_update
from ckptfmt._lora.names import ANOTHER_BASE, Places
from ckptfmt._lora.settings import USE_PEFT
from ckptfmt._lora.shapes import misfit, transposed_weights
from ckptfmt._model.arithmetic import cast, widened
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.dtypes import DType
from ckptfmt._model.errors import RefusedError, quote_names
from ckptfmt._model.tensor import Tensor, describe, same_bits
from ckptfmt.converters.huggingface import companions, configs
from ckptfmt.converters.safetensors.model_folder import CONFIG

_SAMPLE_SIZE = 2**16
# The run may have held the base in bfloat16.
_ROUNDING = 2**-7


def merge(base: Checkpoint, adapter: Adapter, dtype: DType | None = None) -> Checkpoint:
    """Return the base with an adapter's weights and updates, and a config to fit.

    Args:
        dtype: what the result will be cast to. A narrower weight is widened before it is added to.
    """
    config = companions.settings_in(base, CONFIG) or {}
    _check_base(base, config)
    groups = ties.ties_of(base.weights, config, adapter)
    # The weights of the live model, which has a tied one under all its names.
    live = dict(base.weights)
    for first, *others in groups:
        live |= {name: base.weights[first] for name in others if name not in live}
    places = Places(adapter, live)
    if lacking := names.unadapted(adapter, places, live):
        raise RefusedError(f"it has no factors for {quote_names(lacking, 3)}; {ANOTHER_BASE}")

    trained = _trained_weights(adapter, places, live, dtype)
    in_place = _set_in_place(adapter, trained, groups)
    weights = live | in_place | trained
    updated = _updated_weights(adapter, places, weights, dtype)
    weights |= updated
    for group in groups:
        shared = [name for name in group if name not in trained or name in in_place]
        _check_no_shared_update(shared, updated)
        weights |= _tied_again({name: weights[name] for name in group})
    parted = [group for group in groups if _is_parted(group, weights, config)]
    if config and any(ties.EMBEDDING.search(name) for group in parted for name in group):
        # from_pretrained then makes none of the ties, not even that of a head's bias.
        config, parted = ties.with_head_untied(config), groups
    for group in groups:
        if group not in parted:
            for name in set(group) - base.weights.keys():
                del weights[name]
    return _with_config(base, replace(base, weights=weights), config, trained, adapter)


def _check_base(base: Checkpoint, config: Mapping[str, Any]) -> None:
    if config.get("quantization_config") or quantized_parts(base.weights):
        raise RefusedError(
            "the base is quantized, and an update can't be added to codes; merge into the "
            "unquantized model, and quantize the result"
        )
    if any(".lora_A." in name or ".base_layer." in name for name in base.weights):
        raise RefusedError("the base is an adapter, or has one in it; name the plain model as base")


def _trained_weights(
    adapter: Adapter, places: Places, live: Mapping[str, Tensor], dtype: DType | None
) -> dict[str, Tensor]:
    """Return the adapter's whole weights, under the base's names and in its dtypes."""
    backbone = {layer.module.partition(".")[0] for layer in adapter.layers}
    # A new head gets the dtype of the layers around it.
    usual = live[places.of_layer(adapter.layers[0])] if adapter.layers else None
    trained = {}
    for name, tensor in adapter.weights.items():
        place = places.find(name)
        if place is None:
            is_in_backbone = names.has_index(name) and name.partition(".")[0] in backbone
            if (
                is_in_backbone
                or ties.EMBEDDING.search(name)
                or not adapter.settings.is_copied(name)
            ):
                raise RefusedError(f"the base has no weight {name!r}; {ANOTHER_BASE}", tensor=name)
            place = places.new_name(name)
        elif tensor.shape[1:] != live[place].shape[1:] or tensor.ndim != live[place].ndim:
            # The first axis may differ, as it counts tokens or labels.
            raise misfit(place, live[place], f"the adapter has it as {describe(tensor)}")
        elif name in adapter.frozen and not _starts_alike(tensor, live[place]):
            raise RefusedError(
                f"it has a copy of its base's {name!r}, with other values than this base has; "
                f"{ANOTHER_BASE}. If the run trained that weight, {USE_PEFT}",
                tensor=name,
            )
        old = live.get(place, usual)
        if old is not None and old.dtype.kind == tensor.dtype.kind == "float":
            tensor = cast(tensor, _widest(old.dtype, dtype), name)
        trained[place] = tensor
    return trained


def _starts_alike(first: Tensor, second: Tensor) -> bool:
    """Tell whether the first rows of two weights mostly agree. A few tokens may have been set."""
    if not (first.ndim and first.size and second.size):
        return True
    rows = min(first.shape[0], second.shape[0], _SAMPLE_SIZE * first.shape[0] // first.size + 1)
    are_close = np.isclose(widened(first[:rows]), widened(second[:rows]), rtol=_ROUNDING)
    return bool(are_close.mean() > 0.5)


def _set_in_place(
    adapter: Adapter, trained: Mapping[str, Tensor], groups: list[list[str]]
) -> dict[str, Tensor]:
    """Return the tied weights that change together, as PEFT loads one of them without a copy."""
    settings = adapter.settings
    changed: dict[str, Tensor] = {}
    for group in groups:
        copies = [name for name in group if name in trained and settings.is_copied(name)]
        tied = [name for name in group if settings.keeps_ties or name not in copies]
        values = [trained[name] for name in tied if name in trained]
        if not all(same_bits(value, values[0]) for value in values):
            raise RefusedError(
                f"it has different values for {quote_names(tied)}, which the base ties; "
                f"{ANOTHER_BASE}"
            )
        if values:
            changed |= dict.fromkeys(tied, values[0])
    return changed


def _updated_weights(
    adapter: Adapter, places: Places, weights: Mapping[str, Tensor], dtype: DType | None
) -> dict[str, Tensor]:
    """Return the weights and the biases that the adapter's layers add to."""
    layers = {places.of_layer(layer): layer for layer in adapter.layers}
    if len(layers) < len(adapter.layers):
        raise RefusedError(f"two of its layers would go into one weight; {ANOTHER_BASE}")
    transposed = transposed_weights(layers, weights, fan_in_fan_out=adapter.settings.fan_in_fan_out)
    updated = {}
    for name, layer in layers.items():
        # PEFT rounds twice for these two kinds of layer, and once for the others.
        rounds_update = layer.is_embedding or name.endswith("in_proj_weight")
        updated[name] = with_update(
            _addable(name, weights[name], dtype),
            layer,
            name,
            is_transposed=name in transposed,
            rounds_update=rounds_update,
        )
        if layer.bias is not None:
            bias = name.removesuffix("weight") + "bias"
            if bias not in weights or weights[bias].shape != layer.bias.shape:
                raise RefusedError(f"it has a lora_bias, and the base has no {bias!r} to add it to")
            values = _addable(bias, weights[bias], dtype)
            updated[bias] = with_bias_update(values, layer.bias, layer.scale, bias)
    return updated


def _addable(name: str, weight: Tensor, dtype: DType | None) -> Tensor:
    """Return a weight in the dtype that its sum gets, or refuse one that would lose the update."""
    if weight.dtype.kind != "float" or weight.dtype.bits < 16:
        raise RefusedError(
            f"the base's {name!r} is quantized to {weight.dtype}; merge into the unquantized model",
            tensor=name,
        )
    return cast(weight, _widest(weight.dtype, dtype), name)


def _widest(stored: DType, wanted: DType | None) -> DType:
    return wanted if wanted is not None and wanted.bits >= stored.bits else stored


def _check_no_shared_update(shared: list[str], updated: Mapping[str, Tensor]) -> None:
    if len(shared) > 1 and (adapted := [name for name in shared if name in updated]):
        raise RefusedError(
            f"it adapts {adapted[0]!r}, and the base has {quote_names(shared)} tied. PEFT's merge "
            "changes them all, and so differs from the model that was trained. Keep the adapter "
            f"apart, or merge into a base that has each as a weight, with {ties.TIES_HEAD} false.",
            tensor=adapted[0],
        )


def _tied_again(group: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the weights of a tie as one tensor if they are still equal, and else nothing."""
    first, *others = group.values()
    if all(other._identity is first._identity for other in others):
        return {}
    return dict.fromkeys(group, first) if all(same_bits(first, t) for t in others) else {}


def _is_parted(group: list[str], weights: Mapping[str, Tensor], config: Mapping[str, Any]) -> bool:
    """Tell whether a tie has come apart, and refuse if no config could say so."""
    if len({weights[name]._identity for name in group}) == 1:
        return False
    if ties.UNNAMED in group:
        raise RefusedError(
            f"its modules_to_save part {quote_names(group)}, which are tied in a "
            f"{config.get('model_type')} model; {USE_PEFT}"
        )
    return True


def _with_config(
    base: Checkpoint,
    merged: Checkpoint,
    config: dict[str, Any],
    trained: Mapping[str, Tensor],
    adapter: Adapter,
) -> Checkpoint:
    """Give the result a config that has its ties, its labels and its number of tokens."""
    if not config:
        return merged
    config = heads.with_head(config, trained, adapter.settings.task)
    merged = companions.with_settings(merged, CONFIG, config)
    unlabelled = {n: t for n, t in base.weights.items() if not heads.PER_LABEL.search(n)}
    merged, contradictions = configs.follow_weights(replace(base, weights=unlabelled), merged, None)
    if contradictions:
        raise RefusedError(f"{'; '.join(contradictions)}; {ANOTHER_BASE}")
    return merged
