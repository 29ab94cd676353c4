"""The settings in a model's config files that shape a graph, and how they have changed."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ckptfmt._model import limits
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.tensor import Tensor
from ckptfmt._storage.source import parsing

# A file's name → a setting's path → its value as JSON.
Settings = Mapping[str, Mapping[str, str]]

_CONFIG = re.compile(r"(.*/)?(adapter_)?config\.json")
# These say who saved a model and how it is trained or sampled from. No graph depends on them.
_IDLE_KEY = re.compile(
    r"_.*|.*(version|name_or_path|dtype|drop(out)?(_prob|_rate|_p)?|drop_path_rate|revision)"
    r"|init(_.*|ializer_.*)|.*_init_value|layerscale_value|architectures|auto_map(ping)?"
    r"|id2label|label2id|problem_type|finetuning_task|task_(type|specific_params)|inference_mode"
    r"|use_cache|return_dict|gradient_checkpointing|tokenizer_class|tie_word_embeddings"
    r"|(bos|eos|pad|sep|forced_.os)_token_id|(max|min)_length|do_sample|num_beams|temperature"
    r"|top_[kp]|\w+_penalty|early_stopping|no_repeat_ngram_size|(begin_)?suppress_tokens"
    r"|forced_decoder_ids|(target|exclude)_modules|modules_to_save"
)
# What an adapter's file means by leaving a setting out.
_ADAPTER_DEFAULTS = {"use_rslora": False, "use_dora": False, "alpha_pattern": {}}
# A library fills these in from other settings, where an older release wrote null.
_FILLED_IN = ("head_dim", "layer_types", "num_key_value_heads", "out_features", "out_indices")


def settings_of(checkpoint: Checkpoint) -> dict[str, dict[str, str]]:
    """Return the settings that may shape a graph, from each config that a checkpoint has."""
    settings = {}
    for name, document in checkpoint.state.items():
        if type(name) is not str or not _CONFIG.fullmatch(name) or type(document) is not Tensor:
            continue
        if document.nbytes > limits.HEADER_BYTES:
            continue
        with parsing(name):
            config = json.loads(document.tobytes())
            if isinstance(config, dict):
                defaults = _ADAPTER_DEFAULTS if "adapter_config" in name else {}
                settings[name] = dict(_flattened(defaults | config, ""))
    return settings


def changes(old: Settings, new: Settings) -> Iterator[str]:
    """Say which settings differ. One that only one release writes is no change."""
    for file, old_values in old.items():
        for key, value in new.get(file, {}).items():
            if old_values.get(key, value) != value:
                yield f"{key} in {file} was {old_values[key]}, and is now {value}"


def _flattened(config: dict[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for key, value in _with_rope_parameters(config).items():
        if _IDLE_KEY.fullmatch(key) or (value is None and key in _FILLED_IN):
            continue
        if isinstance(value, dict) and not key.endswith("_pattern"):
            yield from _flattened(value, f"{prefix}{key}.")
            continue
        is_whole = isinstance(value, float) and value.is_integer()
        yield prefix + key, json.dumps(int(value) if is_whole else value, sort_keys=True)


def _with_rope_parameters(config: dict[str, Any]) -> dict[str, Any]:
    """Gather the RoPE settings as transformers 5 does, from where earlier releases had them."""
    loose = ("rope_theta", "partial_rotary_factor")
    tables = ("rope_scaling", "rope_parameters")
    if "rope_type" in config or config.keys().isdisjoint((*loose, *tables)):
        return config
    rope = {key: config[key] for key in loose if key in config}
    for key in tables:
        if isinstance(config.get(key), dict):
            rope |= config[key]
    rope.setdefault("rope_type", rope.pop("type", "default"))
    others = {key: value for key, value in config.items() if key not in (*loose, *tables)}
    return others | {"rope_parameters": rope}
