"""The words that the reader and the writer share.

The origin's layout has:
    container: ARCHIVE, WEIGHTS or LEGACY.
    config: the model's config as JSON text, if the file has one.
    layers: the path of each layer with weights → its class, or None if that isn't known.
    places: each dataset's path → the `Place` of its value in the checkpoint, its dtype and shape.
    groups, attributes: the HDF5 file's empty groups, and its attributes by path.
    metadata: the archive's metadata.json.

A legacy file has only the first three.
"""

from typing import Any

NAME = "keras"

ARCHIVE, WEIGHTS, LEGACY = "archive", "weights", "legacy"
SUFFIXES = {ARCHIVE: ".keras", WEIGHTS: ".weights.h5"}

# The members of an archive.
CONFIG, METADATA, STORE = "config.json", "metadata.json", "model.weights.h5"

# Keys of the state: the variables of metrics and seed generators, datasets that are no tensors,
# and an archive's other members, such as vocabularies.
VARIABLES, TEXTS, ASSETS = "variables", "datasets", "assets"

# ("weight", name), ("state", path), ("slot", optimizer, parameter, slot),
# ("shared", optimizer, key), ("step", optimizer) or ("product", optimizer).
Place = tuple[str, ...]


def part_of(tree: Any, *keys: str) -> dict[str, Any]:
    """The dict under these keys; an empty one if a config has something else there."""
    for key in keys:
        tree = tree.get(key) if isinstance(tree, dict) else None
    return tree if isinstance(tree, dict) else {}


def compiled_optimizer(config: Any) -> dict[str, Any]:
    """The class and config of the optimizer that makes an archive's updates."""
    return unwrapped(part_of(config, "compile_config", "optimizer"))


def unwrapped(optimizer: dict[str, Any]) -> dict[str, Any]:
    return part_of(optimizer, "config", "inner_optimizer") or optimizer
