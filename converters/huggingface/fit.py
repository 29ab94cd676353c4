"""Whether a model has the weights that its config calls for, under the names that it does.

Only the model's code has the full list. So a folder is checked for the gaps that its config shows,
and what rules made of it is held to the names that it came with.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import quote_names
from ckptfmt._model.roles import is_average_name
from ckptfmt._model.tensor import Tensor, same_bits
from ckptfmt.converters.huggingface import _documents, _names, configs
from ckptfmt.converters.huggingface.configs import PEFT_PREFIX, Configured

# What torch.compile, FSDP and activation checkpointing put into names, and what DDP puts first.
_WRAPPER = re.compile(r"(?<![^.])(_orig_mod|_(fsdp|checkpoint)_wrapped_module)\.")
_PARALLEL = "module."
_MOST_OUTER_MODULES = 16
_PEFT_LAYER = ".base_layer."
_ADAPTER_NAME = re.compile(r"\.lora_[AB]\.\w+\.weight$")

_NUMBERED = re.compile(r"(?P<stack>.*?)\.(?P<number>\d{1,9})\.")
_STACK = re.compile(r"(^|\.)(layers?|h|((single_)?transformer_)?blocks?)$")
_TEXT_STACK = re.compile(r"(language|text)_model\.|^model\.layers$")
# A model whose layers normalize their input has one more norm after the last.
_FIRST_NORM = re.compile(
    r"(model\.layers|gpt_neox\.layers|transformer\.h)\.0\.(input_layernorm|ln_1)\.weight"
)
_DEPTH_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "depth")
_DEPTH_KEYS_OF_PART = {
    "decoder": ("decoder_layers", "num_decoder_layers"),
    "encoder": ("encoder_layers",),
    "single_transformer_blocks": ("num_single_layers",),
}
# Older releases saved these buffers, which the model now computes.
_OBSOLETE = re.compile(
    r"(^|\.)(inv_freq|(cos|sin)_cached|position_ids|token_type_ids|masked_bias|causal_mask"
    r"|(attn|attention)\.bias|_float_tensor|num_batches_tracked)$"
)
_TOKEN_HEAD = re.compile(r"(lm_head|embed_out|cls\.predictions|vocab_\w+|proj_out)\.")
_OTHER_HEAD = re.compile(r"(score|(pre_)?classifier|qa_outputs|cls\.seq_relationship)\.")
_VALUE_HEAD = re.compile(r"(v_head|value_head)\.")
_POOLER = re.compile(r"(^|\.)pooler\.dense\.")
_BARE_CLASS = re.compile(r"(?<!Head)(?<!Heads)Model$")
_CLASS_OF_TOKENS = re.compile(r"(CausalLM|MaskedLM|LMHeadModel|Generation)$")
_CLASS_OF_LABELS = re.compile(r"(Classification|QuestionAnswering)$")
_CLASS_WITHOUT_POOLER = re.compile(r"(MaskedLM|TokenClassification|QuestionAnswering)$")
_PART_WITHOUT_WEIGHTS = re.compile(r"Tokenizer|Processor|Extractor|Scheduler")


class Gap(NamedTuple):
    """Weights that a config calls for in vain, and what to do about it."""

    problem: str
    remedy: str


def wrapped_names(checkpoint: Checkpoint) -> dict[str, str]:
    """Return each weight whose name has a training wrapper in it → the name that would load."""
    return {
        model.prefix + name: model.prefix + plain
        for model in _described(checkpoint)
        for name, plain in _unwrapped(model.weights).items()
        if plain != name
    }


def gaps(checkpoint: Checkpoint) -> Iterator[Gap]:
    """Yield what from_pretrained would not find in a folder."""
    for model in _described(checkpoint):
        yield from _gaps_in(model)
    yield from _empty_parts(checkpoint)


def lost_weights(source: Checkpoint, result: Checkpoint) -> Iterator[str]:
    """Say which of the weights that a config calls for have been dropped or renamed."""
    before = {model.prefix: model for model in _described(source)}
    for model in _described(result):
        old = before.get(model.prefix)
        if old is None or _is_misnamed(old):
            continue
        names = _unwrapped(model.weights).values()
        weights = {plain: old.weights[name] for name, plain in _unwrapped(old.weights).items()}
        weights = _within_outer_module(weights, names, model)
        backbone = _backbone_prefix(weights, model.config)
        kept = {_as_loaded(name, backbone) for name in names}
        remaining = {name for name in weights if _as_loaded(name, backbone) in kept}
        if lost := [
            name
            for name in weights
            if name not in remaining
            and not _is_unused(name, model.config)
            and not _is_tied_copy(name, weights, remaining, model.config)
        ]:
            yield f"{model.file} calls for {quote_names(lost, 3)}, which the rules drop or rename"


def _described(checkpoint: Checkpoint) -> Iterator[Configured]:
    """Yield the models that have weights, and a config from which a library builds them."""
    for model in configs.configured(checkpoint):
        if model.weights and configs.is_from_library(model.config):
            yield model


def _unwrapped(names: Collection[str]) -> dict[str, str]:
    """Return each name → that without wrappers, unless two would then be the same."""
    plain = {name: _WRAPPER.sub("", name) for name in names}
    if all(name.startswith(_PARALLEL) for name in plain.values()):
        plain = {name: inner.removeprefix(_PARALLEL) for name, inner in plain.items()}
    return plain if len(set(plain.values())) == len(plain) else {name: name for name in names}


def _is_adapter(model: Configured) -> bool:
    return model.file.endswith(_names.ADAPTER_CONFIG)


def _peft_layers(model: Configured) -> list[str]:
    """Return the weights that lie in PEFT's layers, unless the model's code may make those."""
    if _is_adapter(model) or "auto_map" in model.config:
        return []
    return [name for name in model.weights if _PEFT_LAYER in name]


def _is_misnamed(model: Configured) -> bool:
    """Tell whether a model's names are known not to load, so that rules may be their repair."""
    if not _is_adapter(model):
        return bool(_peft_layers(model))
    names = _unwrapped(model.weights).values()
    factors = [name for name in names if ".lora_" in name]
    return any(not name.startswith(PEFT_PREFIX) or _ADAPTER_NAME.search(name) for name in factors)


def _gaps_in(model: Configured) -> Iterator[Gap]:
    if layers := _peft_layers(model):
        yield Gap(
            f"{quote_names(layers, 3)} lie in PEFT's layers, which {model.file} lacks",
            "save what get_peft_model returned, or call merge_and_unload before saving",
        )
    config, names = model.config, _unwrapped(model.weights).values()
    if _is_adapter(model) or "model_type" not in config or "auto_map" in config:
        return
    text = _part(config, "text_config")
    keys = (*_DEPTH_KEYS, *_DEPTH_KEYS_OF_PART["decoder"])
    stated = min((text[key] for key in keys if type(text.get(key)) is int), default=0)
    depths = _depths(names)
    # A few models count the layers of several stacks together.
    is_short = max(depths.values(), default=0) < stated != sum(depths.values())
    if is_short and any(map(_STACK.search, depths)) and _counts_its_layers(text):
        yield Gap(
            f"{model.file} has {stated} layers, and there are weights for {max(depths.values())}",
            "save the whole model, or change that number",
        )
    if text is config and _class_of(config).endswith(("ForCausalLM", "LMHeadModel")):
        yield from _missing_final_norm(model)
    is_untied = config.get("tie_word_embeddings") is False and text is config
    is_headless = "model.embed_tokens.weight" in names and all(
        name.startswith("model.") for name in names
    )
    if is_untied and is_headless and _class_of(config).endswith("ForCausalLM"):
        yield Gap(
            f"{model.file} has an untied head, and there is no 'lm_head.weight'",
            'save the whole model, or name a class without a head in "architectures"',
        )


def _missing_final_norm(model: Configured) -> Iterator[Gap]:
    """Yield a gap if a language model has no norm after its last layer."""
    weights = {plain: model.weights[name] for name, plain in _unwrapped(model.weights).items()}
    # The first GPT has the same names, and normalizes each layer's output.
    if model.config["model_type"] == "openai-gpt" or not any(map(_FIRST_NORM.fullmatch, weights)):
        return
    outer = {name: tensor for name, tensor in weights.items() if not _NUMBERED.match(name)}
    if not any(tensor.ndim == 1 and not _TOKEN_HEAD.match(name) for name, tensor in outer.items()):
        yield Gap(f"there is no final norm for the layers of {model.file}", "save the whole model")


def _counts_its_layers(config: Mapping[str, Any]) -> bool:
    """Tell whether a config is a plain transformer's. Others may count passes, or stages."""
    has_heads = any(key.endswith(("_head", "_heads")) for key in config)
    repeats = any(re.search("recurrent|cycles", key) for key in config)
    return has_heads and not repeats and not _parts(config)


def _empty_parts(checkpoint: Checkpoint) -> Iterator[Gap]:
    """Yield a gap for each model of a pipeline that has a config and no weights."""
    documents = _documents.in_state(checkpoint)
    if _names.PIPELINE_INDEX not in documents:
        return
    filled = {model.file for model in configs.configured(checkpoint) if model.weights}
    index = _documents.parse(documents[_names.PIPELINE_INDEX], _names.PIPELINE_INDEX)
    for part, entry in index.items():
        kind = entry[1] if type(entry) is list and len(entry) > 1 else None
        is_model = type(kind) is str and not _PART_WITHOUT_WEIGHTS.search(kind)
        config = _names.config_of(f"{part}/model")
        if is_model and config in documents and config not in filled:
            yield Gap(
                f"the pipeline's {part!r} has a config and no weights",
                f"add their file, or set the part to [null, null] in {_names.PIPELINE_INDEX}",
            )


def _depths(names: Iterable[str]) -> dict[str, int]:
    """Return each list of numbered modules → how many of them have weights."""
    numbers = defaultdict(set)
    for match in filter(None, map(_NUMBERED.match, names)):
        numbers[match["stack"]].add(match["number"])
    return {stack: len(members) for stack, members in numbers.items()}


def _backbone_prefixes(config: Mapping[str, Any]) -> tuple[str, ...]:
    """Return what transformers may call the part of a model below its head."""
    if "model_type" not in config:
        return ()
    return ("model.", "transformer.", f"{str(config['model_type']).rpartition('-')[2]}.")


def _within_outer_module(
    weights: dict[str, Tensor], new_names: Collection[str], model: Configured
) -> dict[str, Tensor]:
    """Return the model's weights, if rules took it out of another module such as "student."."""
    first = next((name for name in new_names if name not in weights), None)
    if first is None or _is_adapter(model) or any(name[:1].isdigit() for name in new_names):
        return weights
    backbones = _backbone_prefixes(model.config)
    outers = (name.removesuffix(first) for name in weights if name.endswith(f".{first}"))
    for outer in islice(outers, _MOST_OUTER_MODULES):
        inner = {
            name.removeprefix(outer): tensor
            for name, tensor in weights.items()
            if name.startswith(outer)
        }
        holds_backbone = any(name.startswith(backbones) for name in inner)
        is_foreign = holds_backbone and not (_parts(model.config) or outer in backbones)
        # "model.decoder." is a part of the backbone, though every weight may lie in it.
        is_inside = outer.startswith(backbones) and not (
            holds_backbone or outer.endswith(backbones)
        )
        if is_foreign or (len(inner) == len(weights) and not is_inside):
            return inner
    return weights


def _backbone_prefix(names: Collection[str], config: Mapping[str, Any]) -> str:
    """Return the prefix that a model's backbone has, or would have below a head."""
    prefixes = _backbone_prefixes(config)
    if not prefixes:
        return ""
    llama_like, gpt_like, named = prefixes
    if "embeddings.word_embeddings.weight" in names:
        return named
    if "wte.weight" in names:
        return gpt_like
    present = (prefix for prefix in prefixes if any(name.startswith(prefix) for name in names))
    return next(present, llama_like if "embed_tokens.weight" in names else named)


def _as_loaded(name: str, backbone: str) -> str:
    """Return one spelling for the names that from_pretrained takes for the same weight."""
    name = re.sub(r"(?<=LayerNorm\.)gamma$", "weight", name)
    name = re.sub(r"(?<=LayerNorm\.)beta$", "bias", name)
    # It adds and removes the backbone's prefix, which a head never has.
    inner = name.removeprefix(backbone)
    is_head = _TOKEN_HEAD.match(inner) or _OTHER_HEAD.match(inner)
    return name if is_head or inner.startswith(backbone) else inner


def _is_unused(name: str, config: dict[str, Any]) -> bool:
    """Tell whether the model that a config describes loads no weight of this name."""
    is_average = is_average_name(name.partition(".")[0])
    if is_average or _OBSOLETE.search(name) or _VALUE_HEAD.match(name):
        return True
    if (layer := _NUMBERED.match(name)) and _STACK.search(layer["stack"]):
        return not _has_layer(config, layer["stack"], int(layer["number"]))
    kind = _class_of(config)
    if _TOKEN_HEAD.match(name):
        return bool(_BARE_CLASS.search(kind) or _CLASS_OF_LABELS.search(kind))
    if _OTHER_HEAD.match(name):
        return bool(_BARE_CLASS.search(kind) or _CLASS_OF_TOKENS.search(kind))
    return bool(_POOLER.search(name) and _CLASS_WITHOUT_POOLER.search(kind))


def _has_layer(config: dict[str, Any], stack: str, number: int) -> bool:
    """Tell whether a config has a layer of this number in a stack, or doesn't say."""
    if type(adapted := config.get("layers_to_transform")) is list and adapted:
        return number in adapted
    is_vision = re.search("vision|visual", stack) is not None
    has_other_parts = not _parts(config) <= {"vision_config", "text_config"}
    settings = _part(config, "vision_config" if is_vision else "text_config")
    if has_other_parts and not is_vision and not _TEXT_STACK.search(stack):
        return True
    parts = [keys for part, keys in _DEPTH_KEYS_OF_PART.items() if part in stack.split(".")]
    keys = [key for keys in (*parts, _DEPTH_KEYS) for key in keys]
    depth = next((settings[key] for key in keys if type(settings.get(key)) is int), None)
    return depth is None or number < depth


def _is_tied_copy(
    name: str, weights: Mapping[str, Tensor], remaining: set[str], config: dict[str, Any]
) -> bool:
    """Tell whether from_pretrained makes a weight again from an equal one that remains."""
    # Older configs leave the key out if it is true.
    key = "tie_word_embeddings"
    is_tied = config.get(key, _part(config, "text_config").get(key, True))
    is_shared = config.get("is_encoder_decoder") and name.endswith("embed_tokens.weight")
    if "model_type" not in config or not (is_tied or is_shared):
        return False
    if not configs.PER_TOKEN.search(name):
        return False
    others = filter(configs.PER_TOKEN.search, remaining)
    return any(same_bits(weights[name], weights[other]) for other in others)


def _parts(config: Mapping[str, Any]) -> set[str]:
    """Return the keys of the configs of other models within a config."""
    return {key for key, part in config.items() if type(part) is dict and "model_type" in part}


def _part(config: dict[str, Any], key: str) -> dict[str, Any]:
    """Return the config of one of a model's parts, or the model's if there is none."""
    part = config.get(key)
    return part if type(part) is dict else config


def _class_of(config: Mapping[str, Any]) -> str:
    classes = config.get("architectures")
    return str(classes[0]) if type(classes) is list and classes else ""
