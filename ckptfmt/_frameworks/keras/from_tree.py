"""From the tree of a Keras 3 file to a Checkpoint, whose origin records the file's layout."""

import json
import re
from typing import Any

from ckptfmt._frameworks.keras.layout import (
    ARCHIVE,
    ASSETS,
    NAME,
    TEXTS,
    VARIABLES,
    WEIGHTS,
    Archive,
    FileTree,
    compiled_optimizer,
)
from ckptfmt._frameworks.keras.model import read_model
from ckptfmt._frameworks.keras.optimizers import read_optimizer
from ckptfmt._model.checkpoint import Checkpoint, Origin
from ckptfmt._model.counters import shared_counter
from ckptfmt._storage.assumptions import Assumptions
from ckptfmt._storage.format import ReadResult

_VARIABLE_PATH = re.compile(r"(^|/)vars/[^/]+$")


def is_keras_3(tree: FileTree) -> bool:
    """Tell whether a tree is laid out as Keras 3 does it, with every dataset in a group "vars"."""
    paths = [*tree.tensors, *tree.texts]
    are_variables = all(map(_VARIABLE_PATH.search, paths))
    return are_variables and any(path.endswith("vars/0") for path in paths)


def to_checkpoint(
    tree: FileTree, assumed: Assumptions, archive: Archive | None = None
) -> ReadResult:
    """Sort a tree's variables into weights, optimizers and state.

    Args:
        assumed: what the user says of an optimizer that no config describes.
        archive: the rest of a .keras file; None for a .weights.h5.
    """
    config = json.loads(archive.config or "null") if archive else None
    model = read_model(tree, config)

    optimizers, notes = {}, []
    places, kinds = dict(model.places), dict(model.kinds)
    for path, node in model.optimizers.items():
        is_compiled = path == "optimizer"
        name = "main" if is_compiled or len(model.optimizers) == 1 else path
        entry = compiled_optimizer(config) if is_compiled else {}
        parsed = read_optimizer(name, node, entry, model.chains, assumed)
        optimizers[name] = parsed.optimizer
        places |= parsed.places
        notes += parsed.notes
        kinds |= {key: "parameter" for key in parsed.optimizer.slots if key in model.weights}

    state: dict[str, Any] = {VARIABLES: model.state, TEXTS: tree.texts}
    layout: dict[str, Any] = {"container": WEIGHTS, "config": None}
    if archive is not None:
        state[ASSETS] = archive.assets
        layout = {"container": ARCHIVE, "config": archive.config, "metadata": archive.metadata}
    layout["layers"] = model.layers
    layout["places"] = {
        path: (places[path], tensor.dtype.value, tensor.shape)
        for path, tensor in tree.tensors.items()
    }
    layout["groups"] = tree.groups
    layout["attributes"] = tree.attributes
    checkpoint = Checkpoint(
        weights=model.weights,
        kinds=kinds,
        optimizers=optimizers,
        step=shared_counter(optimizer.step for optimizer in optimizers.values()),
        state={key: value for key, value in state.items() if value},
        origin=Origin(NAME, layout),
    )
    return ReadResult(checkpoint, notes=tuple(notes))
