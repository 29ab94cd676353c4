"""What an adapter's file holds: a pair of factors for each adapted layer, and whole weights."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ckptfmt._lora.settings import USE_PEFT, Settings
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import InvalidFileError, RefusedError, quote_names
from ckptfmt._model.tensor import Tensor, describe
from ckptfmt._publishing.settings import LORA
from ckptfmt._storage.source import parsing
from ckptfmt.converters.huggingface import companions
from ckptfmt.converters.huggingface.companions import ADAPTER_CONFIG
from ckptfmt.converters.safetensors import metadata

_PEFT_PREFIX = "base_model.model."
# PEFT keeps the layer that it adapts under this name.
_WRAPPED = ".base_layer."
_FACTOR = re.compile(r"(.+)\.lora_(A\.weight|B\.weight|B\.bias|embedding_A|embedding_B)")
_OF_A_VARIANT = re.compile(r"(^|[._])lora[._]|\.alpha$|trainable_tokens")
# With bias="all", PEFT saves a copied module's bias under these names too, besides the plain one.
_SPARE_COPY = re.compile(r"\.(original_module|modules_to_save)\..*bias$")
_PART_SETS = (
    {"A.weight", "B.weight"},
    {"A.weight", "B.weight", "B.bias"},
    {"embedding_A", "embedding_B"},
)


@dataclass(frozen=True)
class Layer:
    """One module's update, which is `scale * b @ a`.

    Attributes:
        module: its name in the model that was adapted.
        a: [rank, in], followed by the kernel's axes for a convolution.
        b: [out, rank], followed by as many axes of length 1.
        bias: what is scaled and added to the module's bias, if anything.
    """

    module: str
    a: Tensor
    b: Tensor
    bias: Tensor | None
    scale: float
    is_embedding: bool


@dataclass(frozen=True)
class Adapter:
    """The LoRA of one model.

    Attributes:
        prefix: the model's place in a pipeline, such as "unet.", or nothing.
        is_alone: whether the file adapts no other model, so that the base may be just this one.
        weights: those that replace the base's, such as a head or a bias that was trained.
        frozen: those of them that an adapted layer had, and so came from the base.
    """

    prefix: str
    is_alone: bool
    settings: Settings
    layers: list[Layer]
    weights: dict[str, Tensor]
    frozen: list[str]


def adapters_in(checkpoint: Checkpoint) -> list[Adapter]:
    """Return a file's LoRA, or one for each model of a pipeline that it adapts."""
    # PEFT saves further adapters in sub-folders, and loads one only if it is named.
    others = [
        key.removesuffix(f"/{ADAPTER_CONFIG}")
        for key in map(str, checkpoint.state)
        if key.endswith(f"/{ADAPTER_CONFIG}")
    ]
    settings = {prefix: Settings(config) for prefix, config in _configs(checkpoint, others).items()}
    other_prefixes = tuple(f"{folder}." for folder in others)
    tensors: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in checkpoint.weights.items():
        if name.startswith(other_prefixes):
            continue
        name = name.removeprefix(_PEFT_PREFIX)
        prefix = max(filter(name.startswith, settings), key=len, default=None)
        if prefix is None:
            raise RefusedError(f"its header has no settings for {name!r}")
        tensors[prefix][name.removeprefix(prefix)] = tensor
    adapters = [
        Adapter(prefix, len(tensors) == 1, settings[prefix], *_contents(named, settings[prefix]))
        for prefix, named in tensors.items()
    ]
    if not any(adapter.layers for adapter in adapters):
        raise RefusedError("it has no LoRA factors, such as lora_A.weight")
    return adapters


def _configs(checkpoint: Checkpoint, subfolders: list[str]) -> dict[str, dict[str, Any]]:
    """Return each config by the prefix of its weights, from PEFT's file or diffusers' header."""
    if (config := companions.settings_in(checkpoint, ADAPTER_CONFIG)) is not None:
        return {"": config}
    if subfolders:
        raise RefusedError(
            f"its adapters are in the sub-folders {quote_names(subfolders)}; name one"
        )
    header = metadata.in_origin(checkpoint.origin).get(LORA)
    if header is None:
        raise RefusedError(
            f"it has no {ADAPTER_CONFIG}, nor {LORA} in a header, so it is no adapter of PEFT's or "
            "its scale is unknown; name the folder that save_pretrained wrote"
        )
    configs: dict[str, dict[str, Any]] = defaultdict(dict)
    with parsing(LORA):
        for path, value in json.loads(header).items():
            model, dot, key = path.removeprefix(_PEFT_PREFIX).rpartition(".")
            configs[model + dot][key] = value
    return configs


def _contents(
    tensors: Mapping[str, Tensor], settings: Settings
) -> tuple[list[Layer], dict[str, Tensor], list[str]]:
    """Sort one model's tensors into layers and whole weights, and name the frozen ones."""
    parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
    weights = {}
    for name, tensor in tensors.items():
        if factor := _FACTOR.fullmatch(name):
            parts[factor[1]][factor[2]] = tensor
        elif _OF_A_VARIANT.search(name):
            raise RefusedError(f"{name!r} is no tensor of a plain LoRA; {USE_PEFT}", tensor=name)
        elif not _SPARE_COPY.search(name):
            weights[name.replace(_WRAPPED, ".")] = tensor
    layers = [_layer(module, parts[module], settings) for module in parts]
    frozen = [name.replace(_WRAPPED, ".") for name in tensors if name.endswith(f"{_WRAPPED}weight")]
    return layers, weights, [name for name in frozen if name in weights]


def _layer(module: str, parts: Mapping[str, Tensor], settings: Settings) -> Layer:
    if set(parts) not in _PART_SETS:
        found = quote_names(f"lora_{part}" for part in parts)
        raise InvalidFileError(f"{module!r} has {found}, which is no pair of factors")
    is_embedding = "embedding_A" in parts
    a = parts["embedding_A" if is_embedding else "A.weight"]
    b = parts["embedding_B" if is_embedding else "B.weight"]
    # The out_proj of a MultiheadAttention is scaled as the module around it is.
    configured = module.partition(_WRAPPED)[0]
    rank = settings.rank(configured)
    are_floats = all(t.dtype.kind == "float" and t.dtype.bits >= 16 for t in parts.values())
    if not (are_floats and a.ndim == b.ndim >= 2 and a.size and b.size and a.shape[0] == rank):
        raise InvalidFileError(
            f"the factors of {module!r} are {describe(a)} and {describe(b)}, and not floats of "
            f"rank {rank}, as its config says"
        )
    if b.shape[1] != rank or b.size != b.shape[0] * rank:
        raise RefusedError(
            f"the factors of {module!r} are {describe(a)} and {describe(b)}, which can't be "
            "multiplied; a grouped convolution has such, and PEFT merges none either"
        )
    scale = settings.scale(configured)
    return Layer(module.replace(_WRAPPED, "."), a, b, parts.get("B.bias"), scale, is_embedding)
