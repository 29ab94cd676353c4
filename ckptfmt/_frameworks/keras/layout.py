"""The types and keys that reading and writing share.

A checkpoint from Keras has this in its origin's layout. Files store it, so it must stay as it is:
    container: ARCHIVE, WEIGHTS or LEGACY.
    config: the model's config as JSON text, if the file has one.
    layers: the path of each layer with weights → its class, or None if that isn't known.
    places: each dataset's path → the `Place` of its value in the checkpoint, its dtype and shape.
    groups, attributes: the HDF5 file's empty groups, and its attributes by path.
    metadata: the archive's metadata.json.

A legacy file has only the first three.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ckptfmt._model.tensor import Tensor

NAME = "keras"

ARCHIVE, WEIGHTS, LEGACY = "archive", "weights", "legacy"
SUFFIXES = {ARCHIVE: ".keras", WEIGHTS: ".weights.h5"}

# Keys of the state: the variables of metrics and seed generators, datasets that are no tensors,
# and an archive's other members, such as vocabularies.
VARIABLES, TEXTS, ASSETS = "variables", "datasets", "assets"

# Where a checkpoint has a variable: ("weight", name), ("state", path), ("step", optimizer),
# ("slot", optimizer, parameter, slot), ("shared", optimizer, key), or ("product", optimizer) for
# the one variable that stands for a slot of every parameter.
Place = tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class FileTree:
    """What one of Keras's HDF5 files holds, by path.

    Attributes:
        groups: those that the datasets' paths may not show, since they are empty.
        attributes: of the groups and datasets that have any; "/" is the file itself.
        texts: the datasets that are no tensors.
    """

    tensors: Mapping[str, Tensor]
    groups: Sequence[str]
    attributes: Mapping[str, Mapping[str, Any]]
    texts: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Archive:
    """What a .keras archive holds besides its HDF5 file.

    Attributes:
        config, metadata: as JSON text.
        assets: the other members, as bytes.
    """

    config: str
    metadata: str
    assets: Mapping[str, Tensor]


def part_of(tree: Any, *keys: str) -> dict[str, Any]:
    """Return the dict under these keys; an empty one if a config has something else there."""
    for key in keys:
        tree = tree.get(key) if isinstance(tree, dict) else None
    return tree if isinstance(tree, dict) else {}


def compiled_optimizer(config: Any) -> dict[str, Any]:
    """Return the class and config of the optimizer that makes an archive's updates."""
    return unwrapped(part_of(config, "compile_config", "optimizer"))


def unwrapped(entry: dict[str, Any]) -> dict[str, Any]:
    """Return the entry of the optimizer within a LossScaleOptimizer; any other entry as it is."""
    return part_of(entry, "config", "inner_optimizer") or entry


def hyperparameters_of(entry: dict[str, Any]) -> dict[str, Any]:
    """Return an optimizer's config, less its name, which Keras numbers anew in each process."""
    return {key: value for key, value in part_of(entry, "config").items() if key != "name"}
