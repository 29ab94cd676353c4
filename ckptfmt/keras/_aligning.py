"""Reading a checkpoint from Keras by where its tensors lie, where names don't tell."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from ckptfmt._frameworks.keras import layout
from ckptfmt._frameworks.keras.algorithms import ACCUMULATION
from ckptfmt._frameworks.keras.layer_classes import numbered
from ckptfmt._frameworks.keras.optimizers import PENDING_BATCHES
from ckptfmt._model.checkpoint import Checkpoint, layout_of, rename_parameters
from ckptfmt._model.errors import RefusedError
from ckptfmt._model.optimizer import Group, Optimizer
from ckptfmt._model.tensor import Tensor
from ckptfmt.keras._optimizers import LiveOptimizer


def renumbered(
    saved: Checkpoint, current: Checkpoint, classes: Collection[str], notes: list[str]
) -> Checkpoint:
    """Keras numbers unnamed layers by the process: built twice, `dense` becomes `dense_1`.

    The source takes the live names if that is the only difference between the two models.
    """
    theirs, ours = _weight_names(saved), _weight_names(current)
    if saved.weights.keys() == current.weights.keys() or theirs.keys() != ours.keys():
        return saved
    pairs = [(theirs[path], ours[path]) for path in ours]
    if any(_unnumbered(old, classes) != _unnumbered(new, classes) for old, new in pairs):
        return saved
    layers = {old.rpartition("/")[0]: new.rpartition("/")[0] for old, new in pairs}
    renamed = {}
    for name in saved.weights:
        layer, slash, variable = name.rpartition("/")
        renamed[name] = layers.get(layer, layer) + slash + variable
    changed = [(old, new) for old, new in renamed.items() if old != new]
    if not changed or len(set(renamed.values())) < len(renamed):
        return saved
    old, new = changed[0]
    notes.append(
        f"Keras has numbered the layers otherwise, so they go by position: {old!r} is {new!r}"
    )
    return replace(
        saved,
        weights={renamed[name]: tensor for name, tensor in saved.weights.items()},
        kinds={renamed[name]: kind for name, kind in saved.kinds.items()},
        optimizers={n: rename_parameters(own, renamed) for n, own in saved.optimizers.items()},
    )


def _weight_names(checkpoint: Checkpoint) -> dict[str, str]:
    """The path of each weight in Keras's file → its name."""
    found = {}
    for path, entry in layout.part_of(layout_of(checkpoint, layout.NAME), "places").items():
        match entry:
            case (("weight", str(name)), *_) if name in checkpoint.weights:
                found[path] = name
    return found


def _unnumbered(name: str, classes: Collection[str]) -> list[str]:
    stems = [(numbered(step)[0], step) for step in name.split("/")]
    return [s if re.sub("^(forward|backward)_", "", s) in classes else step for s, step in stems]


def bound_by_position(theirs: Optimizer, ours: LiveOptimizer) -> Optimizer:
    """Pair a file's nameless variables with the live ones in order, as Keras does."""
    if theirs.algorithm is not None and len(theirs.parameters) == len(ours.parameters):
        renamed = dict(zip(theirs.parameters, ours.parameters, strict=True))
        return replace(rename_parameters(theirs, renamed), binding="recorded")
    # The reader has told only the counter, and perhaps the learning rate, from the rest.
    values = [value for own in theirs.slots.values() for value in own.values()]
    places = [
        (place, tuple(variable.shape))
        for variable in ours.inner.variables[1:]
        if (place := ours.places[id(variable)])[0] != "shared" or place[2] not in theirs.shared
    ]
    if [value.shape for value in values] != [shape for _, shape in places]:
        raise RefusedError(
            f"the source's optimizer has other variables than optimizer {ours.name!r}, so they "
            'can\'t be paired by position; optimizer="fresh" takes the weights alone'
        )
    return _placed(theirs, ours, dict(zip((place for place, _ in places), values, strict=True)))


def _placed(
    theirs: Optimizer, ours: LiveOptimizer, values: Mapping[tuple[str, ...], Tensor]
) -> Optimizer:
    slots: dict[str, dict[str, Any]] = {}
    shared, step = dict(theirs.shared), theirs.step
    settings = {**ours.view.groups[0].hyperparameters, **theirs.groups[0].hyperparameters}
    if step is not None and settings.get(ACCUMULATION) and PENDING_BATCHES not in shared:
        # Without a config, the reader took batches for updates.
        step, shared[PENDING_BATCHES] = divmod(step, settings[ACCUMULATION])
    for (kind, _, *keys), value in values.items():
        if kind == "slot":
            slots.setdefault(keys[0], {})[keys[1]] = value
        elif kind == "shared":
            shared[keys[0]] = value
    return replace(
        theirs,
        groups=[Group(ours.parameters, settings)],
        step=step,
        slots=slots,
        roles=ours.view.roles,
        shared=shared,
        binding="recorded",
    )
