"""bitsandbytes' layers, which save their scales beside their weight and can't load them again."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from ckptfmt._model.tensor import Tensor
from ckptfmt._reset.undo import Undo
from ckptfmt.torch import _tensors
from ckptfmt.torch._modules import LiveModule

# The entry that has a 4-bit weight's settings as JSON, whose length varies.
_SETTINGS = "weight.quant_state."


def settings_entries(module: LiveModule) -> set[str]:
    return {name for name in module.quantization if _SETTINGS in name}


def load_four_bit_states(
    module: LiveModule, values: Mapping[str, Tensor], undo: Undo
) -> dict[str, Tensor]:
    """Give each 4-bit layer its new quantization state, and return the values that are left."""
    rest = dict(values)
    layers = {name.partition(_SETTINGS)[0] for name in settings_entries(module)}
    parts: dict[str, list[str]] = {layer: [] for layer in layers}
    for name in module.quantization:
        parts.get(name.rpartition("weight.")[0], []).append(name)
    for layer, names in parts.items():
        if not any(name in values for name in names):
            continue
        entries = {
            name.removeprefix(layer): (
                _tensors.read(rest.pop(name)) if name in rest else module.tensors[name]
            )
            for name in names
        }
        live: Any = module.live.get_submodule(module.key(layer).removesuffix("."))
        state = type(live.weight.quant_state).from_dict(entries, live.weight.device)
        if state.shape != live.weight.quant_state.shape:
            raise ValueError(f"{layer}weight was quantized from the shape {list(state.shape)}")
        for holder in (live, live.weight):
            undo.append(partial(setattr, holder, "quant_state", holder.quant_state))
            holder.quant_state = state
    return rest
