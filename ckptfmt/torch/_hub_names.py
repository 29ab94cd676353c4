"""The names under which transformers and PEFT save a live model's weights.

Each library is asked itself, and only if the model is one of its own, so it is imported already.
"""

import copy
import json
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ckptfmt._model.blob import computed
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.dtypes import Array
from ckptfmt._model.findings import Caution
from ckptfmt._model.tensor import Tensor
from ckptfmt._storage.source import parsing
from ckptfmt.converters.huggingface.companions import ADAPTER_CONFIG
from ckptfmt.converters.safetensors import FORMAT as SAFETENSORS
from ckptfmt.converters.safetensors.model_folder import CONFIG
from ckptfmt.torch import _tensors
from ckptfmt.torch._memory import memory_of
from ckptfmt.torch._modules import LiveModule, unwrapped

_PEFT_PREFIX = "base_model.model."
# An adapter's settings that change what it computes, and show in no shape.
_ADAPTER_SCALING = ("lora_alpha", "use_rslora", "alpha_pattern", "alpha")


@dataclass(frozen=True)
class Translation:
    """How saved weights become a model's.

    Attributes:
        renamed: a saved name → the model's.
        made: the model's weights that are worked out from saved ones.
        spent: those saved ones.
        optional: the names that either side may lack.
    """

    renamed: dict[str, str] = field(default_factory=dict)
    made: dict[str, Tensor] = field(default_factory=dict)
    spent: set[str] = field(default_factory=set)
    optional: set[str] = field(default_factory=set)
    cautions: list[Caution] = field(default_factory=list)


def translate(module: LiveModule, saved: Mapping[str, Tensor], source: Checkpoint) -> Translation:
    """Work out what the model's library would load from these weights of a source."""
    model = unwrapped(module.live)
    is_folder = CONFIG in source.state or ADAPTER_CONFIG in source.state
    if not saved or (not is_folder and saved.keys() <= module.tensors.keys()):
        return Translation()
    if "peft" in sys.modules and isinstance(getattr(model, "peft_config", None), dict):
        return _of_adapters(module, model, saved, source)
    library: Any = sys.modules.get("transformers.modeling_utils")
    if library is not None and isinstance(model, library.PreTrainedModel):
        # A few weights are converted and keep their names, but never in a plain state dict.
        if not is_folder and getattr(source.origin, "format", None) != SAFETENSORS.name:
            saved = {name: saved[name] for name in saved if name not in module.tensors}
        return _of_pretrained(module, model, saved)
    return Translation()


def _of_adapters(
    module: LiveModule, model: Any, saved: Mapping[str, Tensor], source: Checkpoint
) -> Translation:
    """Put the adapter's name back into the keys. The base model is no part of such a folder."""
    translation, adapters = Translation(), list(model.peft_config)
    active = model.active_adapters
    main = "default" if "default" in adapters else (active() if callable(active) else active)[0]
    wanted: set[str] = set()
    for adapter in adapters:
        places = _adapter_places(module, model, adapter)
        # PEFT puts each adapter but the default one into a sub-folder.
        prefixes = [f"{adapter}.", *([""] if adapter == main else [])]
        found = {
            prefix + lead + key: name
            for key, name in places.items()
            for prefix in prefixes
            for lead in ("", _PEFT_PREFIX)
            if prefix + lead + key in saved
        }
        if any(old != new for old, new in found.items()):
            translation.renamed.update(found)
            wanted.update(places.values())
    if translation.renamed:
        translation.optional.update(module.tensors.keys() - wanted)
        translation.cautions.extend(_other_scaling(model.peft_config[main], source))
    return translation


def _adapter_places(module: LiveModule, model: Any, adapter: str) -> dict[str, str]:
    """Return each key of an adapter's file → the name of its weight in the live model."""
    names = {_tensors.place_in_memory(live): name for name, live in module.tensors.items()}
    entries = sys.modules["peft"].get_peft_model_state_dict(
        model, model.state_dict(keep_vars=True), adapter, save_embedding_layers=False
    )
    places = {
        key: names[place]
        for key, live in entries.items()
        if _tensors.is_dense(live) and (place := _tensors.place_in_memory(live)) in names
    }
    # A prompt is saved as what its encoder gives, which is the weight only if there is no other.
    encoder = [name for name in module.tensors if name.startswith(f"prompt_encoder.{adapter}.")]
    if "prompt_embeddings" in entries and len(encoder) == 1:
        places["prompt_embeddings"] = encoder[0]
    return places


def _other_scaling(config: Any, source: Checkpoint) -> list[Caution]:
    document = source.state.get(ADAPTER_CONFIG)
    if type(document) is not Tensor:
        return []
    with parsing(ADAPTER_CONFIG):
        saved = dict(json.loads(document.tobytes()))
    return [
        Caution(
            f"the adapter was saved with {key}={saved[key]!r}, and has {getattr(config, key)!r}"
        )
        for key in _ADAPTER_SCALING
        if key in saved and getattr(config, key, saved[key]) != saved[key]
    ]


def _of_pretrained(module: LiveModule, model: Any, saved: Mapping[str, Tensor]) -> Translation:
    """Rename and convert as `from_pretrained` does, and excuse what it passes over."""
    loading: Any = sys.modules.get("transformers.core_model_loading")
    if loading is None:  # Before version 5, the names in a file were the model's.
        return Translation()
    mapping: Any = sys.modules["transformers.conversion_mapping"]
    transforms = mapping.get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}

    translation = Translation()
    conversions: dict[str, _Conversion] = {}
    unplaced = {}
    for key in sorted(saved, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(
            key, renamings, converters, model.base_model_prefix, module.tensors
        )
        if name not in module.tensors and key in module.tensors:
            continue
        if name not in module.tensors:
            unplaced[name] = key
        elif pattern is None:
            translation.renamed[key] = name
        else:
            conversion = conversions.setdefault(name, _Conversion(model, by_pattern[pattern], name))
            conversion.inputs.append((key, pattern, saved[key]))
    for conversion in conversions.values():
        if outputs := conversion.outputs():
            translation.made.update(outputs)
            translation.spent.update(key for key, _, _ in conversion.inputs)

    left = SimpleNamespace(missing_keys=set(), unexpected_keys=set(unplaced))
    model._adjust_missing_and_unexpected_keys(left)
    translation.optional.update(
        key for name, key in unplaced.items() if name not in left.unexpected_keys
    )
    translation.optional.update(model._keys_to_ignore_on_save or ())
    return translation


class _Conversion:
    """One use of a converter, such as that which stacks a layer's experts."""

    def __init__(self, model: Any, converter: Any, first_output: str) -> None:
        self._model, self._converter, self._first_output = model, converter, first_output
        self.inputs: list[tuple[str, str, Tensor]] = []

    def outputs(self) -> dict[str, Tensor]:
        """Return tensors that are computed when they are read; none if the inputs don't fit."""
        try:
            outlines = self._run(lambda value: _tensors.allocate(value).to("meta"))
        except (RuntimeError, ValueError, LookupError):
            return {}
        outputs = {}
        for name, outline in outlines.items():
            dtype = _tensors.dtype_of(outline)
            if dtype is None:
                return {}
            blob = computed(outline.nbytes, partial(self._bytes_of, name))
            outputs[name] = Tensor._lazy(dtype, tuple(outline.shape), blob)
        return outputs

    def _bytes_of(self, name: str) -> Array:
        return np.frombuffer(memory_of(self._run(_tensors.read)[name].contiguous()), np.uint8)

    def _run(self, read: Any) -> dict[str, torch.Tensor]:
        converter = copy.deepcopy(self._converter)
        for key, pattern, value in self.inputs:
            converter.add_tensor(self._first_output, key, pattern, partial(read, value))
        results = converter.convert(
            self._first_output, model=self._model, config=self._model.config
        )
        return {name: each[0] if isinstance(each, list) else each for name, each in results.items()}
