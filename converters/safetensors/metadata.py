"""The text in a safetensors header, which a checkpoint keeps in its origin.

It is the whole layout of a safetensors origin. An origin of another format has it under one key.
"""

from collections.abc import Mapping
from dataclasses import replace

from ckptfmt._model.checkpoint import Checkpoint, Origin
from ckptfmt._model.optimizer import is_name

FORMAT_NAME = "safetensors"
# Files hold this key.
LAYOUT_KEY = "safetensors_metadata"
# Accelerate needs it, so it is written where a checkpoint has no "format".
DEFAULT = {"format": "pt"}


def in_origin(origin: Origin | None) -> dict[str, str]:
    """Return the metadata that an origin has."""
    if origin is None or type(origin.layout) is not dict:
        return {}
    recorded = origin.layout if origin.format == FORMAT_NAME else origin.layout.get(LAYOUT_KEY)
    if type(recorded) is not dict:
        return {}
    return {key: value for key, value in recorded.items() if is_name(key) and is_name(value)}


def for_header(checkpoint: Checkpoint) -> dict[str, str]:
    """Return the metadata to write with a checkpoint, besides its manifest."""
    return DEFAULT | in_origin(checkpoint.origin)


def with_metadata(checkpoint: Checkpoint, metadata: Mapping[str, str]) -> Checkpoint:
    """Return a checkpoint that has this metadata, and no other."""
    if DEFAULT | dict(metadata) == for_header(checkpoint):
        return checkpoint
    origin = checkpoint.origin
    if origin is None or origin.format == FORMAT_NAME:
        return replace(checkpoint, origin=Origin(FORMAT_NAME, dict(metadata)))
    layout = origin.layout if type(origin.layout) is dict else {}
    return replace(checkpoint, origin=Origin(origin.format, {**layout, LAYOUT_KEY: dict(metadata)}))
