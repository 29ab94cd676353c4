"""The files beside a folder's weights, for those who change the model that they describe."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt.converters.huggingface import _documents, _names
from ckptfmt.converters.huggingface._names import ADAPTER_CONFIG as ADAPTER_CONFIG

_VOCABULARY = re.compile(r"(tokenizer|vocab)\.json|vocab\.txt|.*\.model")


def settings_in(checkpoint: Checkpoint, file: str) -> dict[str, Any] | None:
    """Return the JSON object in one of a checkpoint's files, or None if it has no such file."""
    document = _documents.in_state(checkpoint).get(file)
    return None if document is None else _documents.parse(document, file)


def with_settings(checkpoint: Checkpoint, file: str, settings: dict[str, Any]) -> Checkpoint:
    """Return a checkpoint in which a file holds this JSON object."""
    if settings == settings_in(checkpoint, file):
        return checkpoint
    return replace(checkpoint, state={**checkpoint.state, file: _documents.encode(settings)})


def with_tokenizer(checkpoint: Checkpoint, donor: Checkpoint) -> Checkpoint:
    """Return a checkpoint with the tokenizer of another, if that has one."""
    files = {
        name: document
        for name, document in _documents.in_state(donor).items()
        if _names.is_tokenizer(name)
    }
    if not files:
        return checkpoint
    state: Mapping[Any, Any] = checkpoint.state
    if any(map(_VOCABULARY.fullmatch, files)):  # It is whole, so no old file may be mixed in.
        state = {key: value for key, value in state.items() if not _names.is_tokenizer(str(key))}
    return replace(checkpoint, state={**state, **files})
