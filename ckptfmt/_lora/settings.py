"""An adapter's config: which variants can be merged, and how each layer's update is scaled."""

import math
import re
from collections.abc import Mapping
from typing import Any

from ckptfmt._model.errors import InvalidFileError, RefusedError, quote_names

USE_PEFT = "merge it with PEFT's merge_and_unload"

# The keys that a merge goes by, and the types that each may have besides null.
_USED: dict[str, tuple[type, ...]] = {
    "peft_type": (str,),
    "r": (int,),
    "lora_alpha": (int, float),
    "use_rslora": (bool,),
    "rank_pattern": (dict,),
    "alpha_pattern": (dict,),
    "fan_in_fan_out": (bool,),
    "init_lora_weights": (bool, str),
    "target_modules": (list, str),
    "exclude_modules": (list, str),
    "layers_to_transform": (list, int),
    "modules_to_save": (list,),
    "ensure_weight_tying": (bool,),
    "task_type": (str,),
    "auto_mapping": (dict,),
}
# These matter only in training, or the saved tensors show all that they did.
_WITHOUT_EFFECT = {
    "astra_config",
    "base_model_name_or_path",
    "bias",
    "corda_config",
    "eva_config",
    "inference_mode",
    "layers_pattern",
    "loftq_config",
    "lora_bias",
    "lora_dropout",
    "lora_ga_config",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
}
# PiSSA, OLoRA, LoftQ and the like are not here, since they change the base before training.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal", "nora")
_PEFT_DEFAULTS: dict[str, Any] = {
    "peft_type": "LORA",
    "r": 8,
    "lora_alpha": 8,
    "init_lora_weights": True,
}


class Settings:
    """The config of a plain LoRA. Any other is refused, by the name of what sets it apart.

    Attributes:
        fan_in_fan_out: whether the last layer that PEFT adapted has its weight as [in, out].
        keeps_ties: whether the copies that PEFT made of tied layers are tied too.
        task: PEFT's name for what the model does, such as "CAUSAL_LM", if it was given one.
        model_class: the name of the class that was adapted, if the config has it.
    """

    def __init__(self, config: Mapping[str, Any]) -> None:
        config = _PEFT_DEFAULTS | {key: value for key, value in config.items() if value is not None}
        _check_variant(config)
        _check_types(config)
        self._config: Mapping[str, Any] = config
        self._ranks = _by_pattern(config.get("rank_pattern", {}))
        self._alphas = _by_pattern(config.get("alpha_pattern", {}))
        self.fan_in_fan_out: bool = config.get("fan_in_fan_out", False)
        self.keeps_ties: bool = config.get("ensure_weight_tying", False)
        self.task: str | None = config.get("task_type")
        self.model_class = str(config.get("auto_mapping", {}).get("base_model_class", ""))

    def rank(self, module: str) -> float:
        """Return the rank that a module's factors must have."""
        return _first_match(self._ranks, module, self._config["r"])

    def scale(self, module: str) -> float:
        """Return what the product of a module's factors is multiplied by."""
        alpha = _first_match(self._alphas, module, self._config["lora_alpha"])
        rank = self.rank(module)
        return alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)

    def is_copied(self, name: str) -> bool:
        """Tell whether a weight is in one of the modules that were copied and trained whole."""
        return any(f"{module}." in name for module in self._config.get("modules_to_save", ()))

    def surely_targets(self, module: str) -> bool:
        """Tell whether PEFT would adapt a module of this name, wherever it is in the stack."""
        if "layers_to_transform" in self._config or self.is_copied(f"{module}."):
            return False
        targets = self._config.get("target_modules", [])
        excluded = self._config.get("exclude_modules", [])
        if any(isinstance(choice, str) and not _is_quick(choice) for choice in (targets, excluded)):
            return False
        return _selects(targets, module) and not _selects(excluded, module)


def _check_variant(config: Mapping[str, Any]) -> None:
    if config["peft_type"] != "LORA":
        raise RefusedError(
            f"it is an adapter of the type {config['peft_type']}, and not a LoRA; {USE_PEFT}"
        )
    # A key that is false or empty is a feature that is turned off, whichever release added it.
    known = _USED.keys() | _WITHOUT_EFFECT
    if unhandled := [key for key, value in config.items() if value and key not in known]:
        raise RefusedError(f"a LoRA with {quote_names(unhandled)} can't be merged here; {USE_PEFT}")
    if config["init_lora_weights"] not in _PLAIN_INITIALISATIONS:
        raise RefusedError(
            f"a LoRA with init_lora_weights={config['init_lora_weights']!r} can't be merged here, "
            f"as it may have been trained on a changed base; {USE_PEFT}"
        )


def _check_types(config: Mapping[str, Any]) -> None:
    for key, types in _USED.items():
        if key in config and type(config[key]) not in types:
            raise InvalidFileError(f"its config's {key} can't be a {type(config[key]).__name__}")
    numbers = [config["r"], config["lora_alpha"]]
    numbers += [*config.get("rank_pattern", {}).values(), *config.get("alpha_pattern", {}).values()]
    if not all(type(number) in (int, float) and abs(number) < 1e30 for number in numbers):
        raise InvalidFileError("its config has a rank or an alpha that is no finite number")


def _by_pattern(values: Mapping[str, float]) -> list[tuple[re.Pattern[str], float]]:
    """Compile the keys of a pattern, each of which is matched with the end of a module's name."""
    for pattern in values:
        if not _is_quick(pattern):
            raise RefusedError(f"the pattern {pattern!r} could take too long to match; {USE_PEFT}")
    return [(_compiled(rf"(.*\.)?({pattern})"), value) for pattern, value in values.items()]


def _first_match(values: list[tuple[re.Pattern[str], float]], module: str, default: float) -> float:
    return next((value for pattern, value in values if pattern.fullmatch(module)), default)


def _selects(choice: str | list[Any], module: str) -> bool:
    """Tell whether a regular expression, or a list of the ends of names, means a module."""
    if isinstance(choice, str):
        return _compiled(choice).fullmatch(module) is not None
    return any(f".{module}".endswith(f".{ending}") for ending in choice)


def _is_quick(pattern: str) -> bool:
    """Tell whether a regular expression from a file is too simple to backtrack for long."""
    repeats, choices = len(re.findall(r"[*+{]", pattern)), len(re.findall(r"[?(]", pattern))
    return repeats <= 3 and choices <= 8 and not re.search(r"\)[*+{]", pattern)


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, OverflowError) as error:
        raise InvalidFileError(f"its config has the broken pattern {pattern!r}: {error}") from None
