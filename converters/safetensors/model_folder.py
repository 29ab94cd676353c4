"""The names under which the Hugging Face libraries look for weights and training state.

A model's *stem* is the name of its safetensors file without the suffix, such as "model" or
"critic/adapter_model". Its other files, such as "pytorch_model.bin", have the same stem.
"""

import re
from collections.abc import Collection, Iterable

INDEX_SUFFIX = ".index.json"
MAIN_STEM = "model"
# diffusers' LoRA, whose settings are in its header.
LORA_STEM = "pytorch_lora_weights"
CONFIG = "config.json"
TRAINER_STATE = "trainer_state.json"
# The checksums that `ckptfmt.transformers` adds to a Trainer's save.
TRAINER_SEAL = ".ckptfmt-seal.json"
TRAINING_ARGS = "training_args.bin"

_STEM = (
    r"(?P<folder>.*/)?"
    rf"(?P<stem>(pytorch_)?model(_\d+)?|adapter_model|diffusion_pytorch_model|{LORA_STEM})"
)
_MODEL = re.compile(rf"{_STEM}\.(safetensors|bin)(\.index\.json)?")
# The safetensors format names its shards after their content, too.
_SHARD = re.compile(rf"{_STEM}-\d+-of-\d+(-[0-9a-f]{{16}})?\.(safetensors|bin)")
# A variant, such as "fp16", goes before the suffix, or into the name of the index.
_VARIANT = re.compile(
    rf"{_STEM}(\.\w+\.(safetensors|bin)"
    r"|\.(safetensors|bin)\.(index\.\w+|\w+\.index)\.json)"
)
_SUFFIX_WORDS = ("safetensors", "bin", "index", "json")
_PICKLE = re.compile(
    r"(optimizer|scheduler|scaler|sampler|dl_state_dict|rng_state|random_states|custom_checkpoint"
    r"|training_args|deepspeed_state)(_\d+)*\.(pt|pth|bin|pkl)"
)


def stem_of(name: str) -> str | None:
    """Return the stem of the model whose file or index has this name; None for other files."""
    return _stem_in(_MODEL.fullmatch(name))


def stem_of_shard(name: str) -> str | None:
    """Return the stem of the model whose shards have such names; None for other files."""
    return _stem_in(_SHARD.fullmatch(name))


def stem_of_variant(name: str) -> str | None:
    """Return the stem of the model of which this file or index is a variant; None for others."""
    return _stem_in(_VARIANT.fullmatch(name))


def _stem_in(match: re.Match[str] | None) -> str | None:
    if match is None:
        return None
    return (match["folder"] or "") + re.sub("^pytorch_model", MAIN_STEM, match["stem"])


def is_adapter(name: str) -> bool:
    """Tell whether a file's name, or a stem, is that of a PEFT adapter."""
    return name.rpartition("/")[2].startswith("adapter_model")


def is_pickle(name: str) -> bool:
    """Tell whether a file is one that a trainer saves an object in, with torch.save."""
    return _PICKLE.fullmatch(name) is not None


def is_training_state(name: str) -> bool:
    return name == TRAINER_STATE or is_pickle(name)


def models_among(names: Iterable[str]) -> dict[str, str]:
    """Return each model's stem → the file that from_pretrained takes, with the main model first."""
    models: dict[str, str] = {}
    for name in sorted(names, key=_precedence):
        if (stem := stem_of(name)) is not None:
            models.setdefault(stem, name)
    if len(models) > 1:  # Beside a model, from_pretrained passes it over.
        models.pop(LORA_STEM, None)
    return {stem: models[stem] for stem in in_order(models)}


def in_order(stems: Iterable[str]) -> list[str]:
    """Sort the stems of a folder's models, with the main one first."""
    return sorted(stems, key=lambda stem: ("/" in stem, is_adapter(stem), len(stem), stem))


def lone_variants(names: Collection[str]) -> dict[str, list[str]]:
    """Return the stem of each model that has only variants → their files, one for each."""
    models = models_among(names)
    variants: dict[str, dict[str, str]] = {}
    for name in sorted(names, key=lambda name: (".bin" in name, name.endswith(".json"), name)):
        stem = stem_of_variant(name)
        if stem is not None and stem != LORA_STEM and stem not in models:
            words = name.rpartition("/")[2].split(".")[1:]
            variant = next((word for word in words if word not in _SUFFIX_WORDS), "")
            variants.setdefault(stem, {}).setdefault(variant, name)
    return {stem: list(files.values()) for stem, files in variants.items()}


def _precedence(name: str) -> tuple[bool, bool]:
    """Put safetensors before pickles, and within each a single file before an index."""
    return name.removesuffix(INDEX_SUFFIX).endswith(".bin"), name.endswith(INDEX_SUFFIX)
