"""A folder's configs, which have to agree with its weights."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ckptfmt._frameworks.quantization import quantized_parts
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.dtypes import DType
from ckptfmt._model.errors import InvalidFileError, quote_names
from ckptfmt._model.privacy import public_settings
from ckptfmt._model.tensor import Tensor
from ckptfmt._storage.source import parsing
from ckptfmt.converters.huggingface import _documents, _models, _names

_VOCABULARY_SIZE = "vocab_size"
_DTYPE_KEYS = ("dtype", "torch_dtype")
# from_pretrained can make a model in these, and in no other.
_MODEL_DTYPES = (DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32, DType.FLOAT64)
_LIBRARY_MARKS = {"architectures", "transformers_version", "_class_name", "peft_type"}
# The weights that have a row for each token, or in the last case a column.
PER_TOKEN = re.compile(
    r"(^|\.)((embed_tokens|wte|word_embeddings?|tok_embeddings|token_embedding|embed_in|embed_out"
    r"|shared|lm_head(\.decoder)?|predictions(\.decoder)?|vocab_projector)\.(weight|bias)"
    r"|final_logits_bias)$"
)
_TOKENIZER = "tokenizer.json"
PEFT_PREFIX = "base_model.model."


class Configured(NamedTuple):
    """A model's weights, under their names in its files, with its config and that file's name."""

    prefix: str
    weights: Mapping[str, Tensor]
    file: str
    config: dict[str, Any]


def without_private_entries(document: Tensor, name: str) -> Tensor:
    """Return a config without tokens and local paths, or as it is if it has none."""
    config = _documents.parse(document, name)
    with parsing(name):
        public = public_settings(config)
        return document if public == config else _documents.encode(public)


def adapter_settings(checkpoint: Checkpoint) -> str | None:
    """Return a lone adapter's config as diffusers has it in a header, or None if there is none."""
    documents = _documents.in_state(checkpoint)
    if _names.ADAPTER_CONFIG not in documents:
        return None
    config = _documents.parse(documents[_names.ADAPTER_CONFIG], _names.ADAPTER_CONFIG)
    # The settings have the prefix that the weights have.
    has_prefix = all(name.startswith(PEFT_PREFIX) for name in checkpoint.weights)
    prefix = PEFT_PREFIX if has_prefix else ""
    return json.dumps({prefix + key: value for key, value in config.items()})


def model_files(checkpoint: Checkpoint) -> list[Checkpoint]:
    """Return the files of weights that a folder came in, each as a checkpoint."""
    with parsing(_models.RECORDED_LAYOUT):
        models, _ = _models.models_of(checkpoint)
        return [file for model in models for file in _models.recorded_files(model).values()]


def unparsable(checkpoint: Checkpoint) -> Iterator[str]:
    """Say what is wrong with each file that from_pretrained would fail to parse as JSON."""
    for name, document in _documents.in_state(checkpoint).items():
        if name.endswith(".json") and _names.is_public(name):
            try:
                (_documents.parse if _names.is_config(name) else _documents.parse_any)(
                    document, name
                )
            except InvalidFileError as error:
                yield error.message


def wrong_vocabularies(checkpoint: Checkpoint) -> Iterator[str]:
    """Say where all of a model's weights have another number of tokens than its config."""
    for model in configured(checkpoint):
        config, lengths = model.config, set(_token_counts(model.weights).values())
        stated = config.get(_VOCABULARY_SIZE)
        # Some models work the size out from other settings, or by code of their own.
        derives_it = "auto_map" in config or any(
            re.search("vocab|multiple_of|prompt", key)
            for key, _ in _entries(config)
            if key not in (_VOCABULARY_SIZE, "type_vocab_size")
        )
        if type(stated) is int and len(lengths) == 1 and not derives_it:
            [length] = lengths
            if length not in _values_of(config, _VOCABULARY_SIZE):
                yield f"{model.file} has {_VOCABULARY_SIZE} {stated}, and its weights {length} rows"


def follow_weights(
    source: Checkpoint, result: Checkpoint, dtype: DType | None
) -> tuple[Checkpoint, list[str]]:
    """Bring the configs up to date with changed weights.

    Args:
        source, result: the checkpoint before and after the change.
        dtype: what the weights were rounded to, if that was asked for.

    Returns:
        The result with its new configs, and a sentence on each contradiction that remains.
    """
    before = {model.prefix: model for model in configured(source)}
    state, contradictions = dict(result.state), []
    for model in configured(result):
        old = before.get(model.prefix)
        if old is None or not model.weights:
            continue
        config = model.config
        if not model.file.endswith(_names.ADAPTER_CONFIG):
            config = _with_dtype(config, dtype or _changed_dtype(old.weights, model.weights))
        config, resized = _with_vocabulary(config, old.weights, model.weights)
        if config != model.config:
            state[model.file] = _documents.encode(config)
        if resized:
            contradictions += _lost_tokens(old, model, result)
        contradictions += _contradictions(old, model, resized)
    return replace(result, state=state), contradictions


def is_from_library(config: Mapping[str, Any]) -> bool:
    """Tell whether a library wrote a config, and so builds every weight from it."""
    return not _LIBRARY_MARKS.isdisjoint(config)


def configured(checkpoint: Checkpoint) -> Iterator[Configured]:
    """Yield each of a folder's models that has a config."""
    documents = _documents.in_state(checkpoint)
    if not documents:
        return
    with parsing(_models.RECORDED_LAYOUT):
        models, _ = _models.models_of(checkpoint)
    for model in models:
        name = _names.config_of(model.layout["stem"])
        if name in documents:
            config = _documents.parse(documents[name], name)
            yield Configured(model.layout["prefix"], model.weights, name, config)


def _changed_dtype(old: Mapping[str, Tensor], new: Mapping[str, Tensor]) -> DType | None:
    """Return the one type that all the ordinary floats have now, unless they had it before."""

    def float_types(weights: Mapping[str, Tensor]) -> set[DType]:
        parts = quantized_parts(weights)
        types = {tensor.dtype for name, tensor in weights.items() if name not in parts}
        return {dtype for dtype in types if dtype.kind == "float"}

    types = float_types(new)
    return types.pop() if len(types) == 1 and types != float_types(old) else None


def _with_dtype(config: dict[str, Any], dtype: DType | None) -> dict[str, Any]:
    if dtype not in _MODEL_DTYPES:
        return config
    if "model_type" in config and config.keys().isdisjoint(_DTYPE_KEYS):
        config = config | {_DTYPE_KEYS[0]: dtype.value}
    return _changed(
        config, lambda key, old: dtype.value if key in _DTYPE_KEYS and old in _MODEL_DTYPES else old
    )


def _with_vocabulary(
    config: dict[str, Any], old: Mapping[str, Tensor], new: Mapping[str, Tensor]
) -> tuple[dict[str, Any], set[str]]:
    """Return a config with the new number of tokens, and the weights that this accounts for."""
    old_counts, new_counts = _token_counts(old), _token_counts(new)
    old_sizes, new_sizes = set(old_counts.values()), set(new_counts.values())
    if len(old_sizes) != 1 or len(new_sizes) != 1 or old_sizes == new_sizes:
        return config, set()
    [old_size], [new_size] = old_sizes, new_sizes
    if {old_size, new_size}.isdisjoint(_values_of(config, _VOCABULARY_SIZE)):
        return config, set()
    config = _changed(
        config,
        lambda key, value: new_size if (key, value) == (_VOCABULARY_SIZE, old_size) else value,
    )
    return config, {
        name
        for name in old_counts.keys() & new_counts.keys()
        if old[name].size * new_size == new[name].size * old_size
    }


def _token_counts(weights: Mapping[str, Tensor]) -> dict[str, int]:
    """Return each weight that has an entry for each token → how many it has."""
    parts = quantized_parts(weights)
    return {
        name: tensor.shape[-1 if name.endswith("final_logits_bias") else 0]
        for name, tensor in weights.items()
        if PER_TOKEN.search(name) and tensor.ndim and tensor.size and name not in parts
    }


def _lost_tokens(old: Configured, new: Configured, checkpoint: Checkpoint) -> list[str]:
    """Say if a vocabulary has lost the row of a token that the config or the tokenizer uses."""
    old_size, size = (min(_token_counts(model.weights).values()) for model in (old, new))
    if size >= old_size:
        return []
    ids: list[Any] = []
    for key, value in _entries(new.config):
        if key.endswith(("_token_id", "_token_index")):
            ids += value if type(value) is list else [value]
    name = _names.folder_prefix(new.file) + _TOKENIZER
    if (document := _documents.in_state(checkpoint).get(name)) is not None:
        tokenizer = _documents.parse(document, name)
        with parsing(name):
            ids.append(len(tokenizer.get("model", {}).get("vocab", ())) - 1)
            ids += [token["id"] for token in tokenizer.get("added_tokens", ())]
    lost = [id for id in ids if type(id) is int and size <= id < old_size]
    return [f"token {max(lost)} is in use, and only {size} rows are left"] if lost else []


def _contradictions(old: Configured, new: Configured, resized: set[str]) -> Iterator[str]:
    """Say which weights no longer have the shapes that the config calls for."""
    numbers = {value for _, value in _entries(new.config) if type(value) is int}
    numbers |= {len(labels) for key, labels in _entries(new.config) if _are_labels(key, labels)}
    is_complete = is_from_library(new.config)
    reshaped = []
    for name, tensor in new.weights.items():
        if name in resized or name not in old.weights or old.weights[name].shape == tensor.shape:
            continue
        old_lengths, new_lengths = set(old.weights[name].shape), set(tensor.shape)
        was_stated = not numbers.isdisjoint((old_lengths - new_lengths) or old_lengths)
        is_stated = bool(new_lengths - old_lengths) and new_lengths - old_lengths <= numbers
        if was_stated or (is_complete and not is_stated):
            reshaped.append(name)
    if reshaped:
        yield f"{new.file} describes the old shapes of {quote_names(reshaped)}"


def _are_labels(key: str, value: Any) -> bool:
    return key == "id2label" and type(value) is dict


def _entries(config: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the entries of a config and of the configs in it."""
    pending = [config]
    while pending:
        for key, value in pending.pop().items():
            yield key, value
            if type(value) is dict:
                pending.append(value)


def _values_of(config: dict[str, Any], wanted_key: str) -> list[int]:
    return [value for key, value in _entries(config) if key == wanted_key and type(value) is int]


def _changed(config: dict[str, Any], change: Callable[[str, Any], Any]) -> dict[str, Any]:
    """Return a config with each value changed, also in the configs of its parts."""
    changed = {}
    with parsing("a config"):
        for key, value in config.items():
            is_part = type(value) is dict and "quantiz" not in key
            changed[key] = _changed(value, change) if is_part else change(key, value)
    return changed
