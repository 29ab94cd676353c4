"""What the names of a model's weights say, as far as refreshing an exported graph needs it."""

import re
from collections.abc import Container, Iterable
from typing import NamedTuple

# A BatchNorm's gain, shift, mean and variance, in torch and in Keras.
_NORM_PARTS = (
    ("weight", "bias", "running_mean", "running_var"),
    ("gamma", "beta", "moving_mean", "moving_variance"),
)
_NORM_LAYER = re.compile(r"(?i).*(norm|(^|[._])ln)[^.]*\.")
_LAYER_SCALE = re.compile(r"(.*\.)?(layer_?scale\w*(\.\w+)?|gamma(_?\d)?|lambda_?\d)")
_QUERY_OR_KEY = re.compile(r"(.*\.)?(query|key|(w|to_)?[qk])(_proj|_lin)?\.weight")
_KERNEL = re.compile(r"(?P<layer>|.*[./])(weight|(depthwise_|pointwise_)?kernel|weight_(v|orig))")
_PARAMETRIZED = re.compile(r"(?P<layer>|.*\.)parametrizations\.\w+\..*")
_OBSOLETE_BUFFER = re.compile(
    r"(.*\.)?((attn|attention)\.(masked_)?bias|position_ids|token_type_ids|rotary_emb\.inv_freq"
    r"|relative_position_index|attn_mask|causal_mask)"
)
_TIED_LAYER = re.compile(
    r"(.*\.)?(\w*head|decoder|vocab_projector|proj_out|output\w*|embed_(out|tokens))\.weight"
)
_LORA_FACTOR = re.compile(
    r"(?P<factor>(^|[./])lora_(embedding_)?[AB]|[./]lora_magnitude_vector)"
    r"(\.(?!weight$|bias$)(?P<adapter>[^./]+))?(?=\.weight$|\.bias$|$)"
)


class Norm(NamedTuple):
    """The names of a BatchNorm's weights. The gain and the shift may be absent."""

    layer: str
    gain: str
    shift: str
    mean: str
    variance: str

    def present(self, weights: Container[str]) -> list[str]:
        """Return the names that a checkpoint has, in order."""
        return [name for name in self[1:] if name in weights]


def batch_norms(names: Iterable[str]) -> list[Norm]:
    """Return the BatchNorms among a model's weights."""
    return [
        Norm(layer, *(layer + part for part in parts))
        for name in names
        for parts in _NORM_PARTS
        if (layer := layer_of(name)) + parts[-1] == name
    ]


def layer_of(name: str) -> str:
    """Return the path of a weight's layer with its final separator, past any parametrization."""
    if parametrized := _PARAMETRIZED.fullmatch(name):
        return parametrized["layer"]
    return name[: max(name.rfind("."), name.rfind("/")) + 1]


def bias_beside(kernel: str) -> str | None:
    """Return the name that the bias of a kernel's layer would have, if this is a kernel."""
    is_kernel = _KERNEL.fullmatch(kernel) or "parametrizations.weight.original" in kernel
    return f"{layer_of(kernel)}bias" if is_kernel else None


def is_norm_layer(layer: str) -> bool:
    """Tell whether a layer's path, with its final dot, is named as that of a norm."""
    return _NORM_LAYER.fullmatch(layer) is not None


def is_layer_scale(name: str) -> bool:
    """Tell whether a weight is named as the plain factor on a residual branch is."""
    return _LAYER_SCALE.fullmatch(name) is not None


def is_class_token(name: str) -> bool:
    """Tell whether a weight is named as the token is that goes before an image's patches."""
    return name.endswith(("cls_token", "class_token"))


def is_query_or_key(name: str) -> bool:
    """Tell whether a weight is named as that of attention's queries or keys."""
    return _QUERY_OR_KEY.fullmatch(name) is not None


def is_position_table(name: str) -> bool:
    """Tell whether a weight is named as an embedding of positions is."""
    return re.search(r"pos\w*_emb", name) is not None


def is_parametrizing(name: str) -> bool:
    """Tell whether a weight is one of several from which a layer computes its own."""
    return "parametrizations." in name or name.endswith(("_orig", "_mask", "_g", "_u", "_v"))


def is_obsolete_buffer(name: str) -> bool:
    """Tell whether a tensor follows from the settings, so that not every release saves it."""
    return _OBSOLETE_BUFFER.fullmatch(name) is not None


def is_for_pretraining(name: str) -> bool:
    """Tell whether a weight only replaces the inputs that pretraining hides."""
    return name.endswith(("mask_token", "masked_spec_embed"))


def is_output_layer(name: str) -> bool:
    """Tell whether a weight is named as those are that a language model ties to its embedding."""
    return _TIED_LAYER.fullmatch(name) is not None


def is_head(name: str) -> bool:
    """Tell whether a weight is named as that of a model's last layer, which an export may omit."""
    last_layers = ("score.weight", "classifier.weight", "_projection.weight")
    return is_output_layer(name) or name.endswith(last_layers)


def is_adapter(names: Iterable[str]) -> bool:
    """Tell whether weights are LoRA factors without the layers that they adapt."""
    listed = list(names)
    has_base = any(".base_layer." in name for name in listed)
    return not has_base and any(map(_LORA_FACTOR.search, listed))


def has_magnitudes(names: Iterable[str]) -> bool:
    """Tell whether an adapter is DoRA, whose layers divide by a norm of all their weights."""
    return any("lora_magnitude_vector" in name for name in names)


def respellings(names: Iterable[str], wanted: Iterable[str]) -> dict[str, str]:
    """Return new names for the weights that are spelt otherwise than the names of a graph.

    `torch.compile` adds a segment to the names in a module, and PEFT saves an adapter without its
    name.
    """
    wanted = list(wanted)
    is_compiled = any("_orig_mod." in name for name in wanted)
    adapters = {match["adapter"] for name in wanted if (match := _LORA_FACTOR.search(name))}
    adapter = adapters.pop() if len(adapters) == 1 else None

    def with_adapter(match: re.Match[str]) -> str:
        return match[0] if match["adapter"] or not adapter else f"{match['factor']}.{adapter}"

    renamed = {}
    for name in names:
        plain = name if is_compiled else name.replace("_orig_mod.", "")
        renamed[name] = _LORA_FACTOR.sub(with_adapter, plain)
    if len(set(renamed.values())) < len(renamed):
        return {}
    return {name: new for name, new in renamed.items() if new != name}
