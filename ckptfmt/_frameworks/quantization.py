"""Quantized weights, known by their dtypes and by the names that the libraries give their parts.

A quantized layer has *codes*, in a narrow type, and beside them *scales*, which also stand here for
zero points, code books and whatever else turns the codes into values.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Literal

from ckptfmt._model.dtypes import DType
from ckptfmt._model.tensor import Tensor

# "packed" codes are bits that are merely stored in a wide float type, and mean nothing as floats.
Part = Literal["codes", "packed", "scale"]

# The parts of a tensor subclass, and those of bitsandbytes, are named as if within their weight.
_LAYER = re.compile(r"(.*?[./]|)weight[./].*|(.*[./]|).*", re.DOTALL)
_SCALE = re.compile(
    r"(^|[_./])(scales?\d?|q?zeros?|absmax|amax|SCB|biases|offset|shift|quant_map|codebooks?)"
    r"($|[_./])|^weight[./]"
)
# These need no codes beside them: they are for activations, or their codes are in another shard.
_LONE_SCALE = re.compile(
    r"(^|[./])((input|output|[qkv]|kv|prob)_scale|weight_scale\w*|scale_weight|scaled_fp8)$"
)
_FOUR_BIT_MARK = ".quant_state.bitsandbytes__"


def quantized_parts(weights: Mapping[str, Tensor]) -> dict[str, Part]:
    """Return the weights that are parts of quantized ones, and what each is.

    None of them may be rounded, cast, averaged or added to. Float8 in a model that has no scales
    is not among them, since its values are the weight's own.
    """
    packed = _four_bit_weights(weights)
    if not packed and not any(map(_is_narrow, weights.values())):
        return {}
    parts: dict[str, Part] = {}
    for layer, names in _by_layer(weights).items():
        scales = [name for name in names if _is_scale(name.removeprefix(layer), weights[name])]
        codes = [name for name in names if name in packed or _is_narrow(weights[name])]
        if scales and codes:
            parts |= dict.fromkeys(codes, "codes")
            parts |= dict.fromkeys(scales, "scale")
    if parts:
        parts |= {
            name: "codes"
            for name in weights
            if name not in parts and _is_small_float(weights[name])
        }
        parts |= dict.fromkeys(filter(_LONE_SCALE.search, weights), "scale")
    return parts | {name: "packed" for name in weights if name in packed}


def layer_of(name: str) -> str:
    """Return the prefix that a quantized weight's codes and scales share."""
    match = _LAYER.fullmatch(name)
    assert match is not None
    return match[1] or match[2] or ""


def _by_layer(weights: Mapping[str, Tensor]) -> dict[str, list[str]]:
    layers = defaultdict(list)
    for name in weights:
        layers[layer_of(name)].append(name)
    return layers


def _four_bit_weights(weights: Mapping[str, Tensor]) -> set[str]:
    return {name.partition(_FOUR_BIT_MARK)[0] for name in weights if _FOUR_BIT_MARK in name}


def _is_narrow(tensor: Tensor) -> bool:
    """Tell whether a tensor's type can be that of codes. Indices and counters have 64 bits."""
    if tensor.dtype.kind == "int":
        return tensor.dtype.bits <= 32 and tensor.ndim > 0
    return _is_small_float(tensor)


def _is_small_float(tensor: Tensor) -> bool:
    return tensor.dtype.kind == "float" and tensor.dtype.bits <= 8


def _is_scale(name_in_layer: str, tensor: Tensor) -> bool:
    if tensor.dtype == DType.FLOAT8_E8M0FNU:
        return True
    if name_in_layer.endswith(("data", "codes")):
        return False
    return _SCALE.search(name_in_layer) is not None
