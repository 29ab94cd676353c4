"""Tied weights, which a file may have under one name only, and which an adapter may part."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from ckptfmt._lora.adapter import Adapter
from ckptfmt._model.tensor import Tensor, same_bits

TIES_HEAD = "tie_word_embeddings"
# Stands for a tied weight that the file leaves out, where only the model's code has its name.
UNNAMED = "the layer that shares the embedding"

EMBEDDING = re.compile(
    r"(^|\.)(embed_tokens|wte|word_embeddings?|tok_embeddings|embed_in|shared"
    r"|backbone\.embeddings)\.weight$"
)
_HEAD = re.compile(
    r"(^|\.)(lm_head(\.decoder)?|embed_out|predictions\.decoder|vocab_projector|proj_out"
    r"|output_projection)\.weight$"
)
# BERT and its kin tie this to the bias of the decoder in it.
_HEAD_BIAS = re.compile(r"(^|\.)(predictions|lm_head)\.bias$")
# In the models that have these, the head is lm_head.
_BESIDE_LM_HEAD = ("model.embed_tokens.weight", "transformer.wte.weight", "wte.weight")
_CLASS_WITH_HEAD = re.compile(r"LM|Generation|PreTraining")


def ties_of(
    weights: Mapping[str, Tensor], config: Mapping[str, Any], adapter: Adapter
) -> list[list[str]]:
    """Return each group of names that are one weight in the live model. The first is the file's."""
    groups = defaultdict(list)
    for name, tensor in weights.items():
        groups[tensor._identity].append(name)
    embeddings = sorted(filter(EMBEDDING.search, weights), key=len)
    if config and embeddings:
        embedding = embeddings[0]
        group = groups[weights[embedding]._identity]
        for name in _tied_on_loading(embedding, weights, config, adapter):
            if name in weights and name not in group:
                groups[weights[name]._identity].remove(name)
            if name not in group:
                group.append(name)
    for name in filter(_HEAD_BIAS.search, weights):
        if (other := name.removesuffix("bias") + "decoder.bias") not in weights and config:
            groups[weights[name]._identity].append(other)
    return [names for names in groups.values() if len(names) > 1]


def with_head_untied(config: dict[str, Any]) -> dict[str, Any]:
    """Return a config by which the head is a weight of its own."""
    untied = config | {TIES_HEAD: False}
    if TIES_HEAD in _text_config(config):
        untied["text_config"] = _text_config(config) | {TIES_HEAD: False}
    return untied


def _tied_on_loading(
    embedding: str, weights: Mapping[str, Tensor], config: Mapping[str, Any], adapter: Adapter
) -> list[str]:
    """Return the names that from_pretrained ties to the embedding."""
    names = [UNNAMED] if config.get("is_encoder_decoder") else []
    # Older configs leave the key out if it is true.
    if not config.get(TIES_HEAD, _text_config(config).get(TIES_HEAD, True)):
        return names
    if heads := list(filter(_HEAD.search, weights)):
        return names + [head for head in heads if same_bits(weights[head], weights[embedding])]
    in_adapter = [*adapter.weights, *(f"{layer.module}.weight" for layer in adapter.layers)]
    if heads := list(filter(_HEAD.search, in_adapter)):
        return names + heads
    if _has_head(config, adapter):
        names.append("lm_head.weight" if embedding in _BESIDE_LM_HEAD else UNNAMED)
    return names


def _has_head(config: Mapping[str, Any], adapter: Adapter) -> bool:
    """Tell whether the model that was adapted predicts tokens."""
    if adapter.settings.task is not None:
        return adapter.settings.task.endswith("_LM")
    classes = adapter.settings.model_class or str(config.get("architectures"))
    return _CLASS_WITH_HEAD.search(classes) is not None


def _text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    part = config.get("text_config")
    return part if type(part) is dict else {}
