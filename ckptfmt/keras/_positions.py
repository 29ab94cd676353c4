"""Reading a checkpoint from Keras by where its tensors lie, where names don't tell."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from ckptfmt._frameworks.keras import layout
from ckptfmt._frameworks.keras.algorithms import ACCUMULATION
from ckptfmt._frameworks.keras.layer_classes import numbered
from ckptfmt._frameworks.keras.optimizers import PENDING_BATCHES
from ckptfmt._model.checkpoint import Checkpoint, layout_of, rename_parameters
from ckptfmt._model.errors import RefusedError
from ckptfmt._model.findings import Finding, Note
from ckptfmt._model.optimizer import Group, Optimizer
from ckptfmt.keras._optimizers import LiveOptimizer


def renumbered(
    source: Checkpoint, target: Checkpoint, classes: Collection[str]
) -> tuple[Checkpoint, list[Finding]]:
    """Give the source the live names, if the two models differ only in their layers' numbers.

    Keras numbers unnamed layers by the process: built twice, `dense` becomes `dense_1`.
    """
    source_names, target_names = _weight_names(source), _weight_names(target)
    if source.weights.keys() == target.weights.keys() or source_names.keys() != target_names.keys():
        return source, []
    pairs = [(source_names[path], target_names[path]) for path in target_names]
    if any(_unnumbered(old, classes) != _unnumbered(new, classes) for old, new in pairs):
        return source, []
    layers = {old.rpartition("/")[0]: new.rpartition("/")[0] for old, new in pairs}
    renamed = {}
    for name in source.weights:
        layer, slash, variable = name.rpartition("/")
        renamed[name] = layers.get(layer, layer) + slash + variable
    changed = [(old, new) for old, new in renamed.items() if old != new]
    if not changed or len(set(renamed.values())) < len(renamed):
        return source, []
    old, new = changed[0]
    note = f"Keras has numbered the layers otherwise, so they go by position: {old!r} is {new!r}"
    renamed_source = replace(
        source,
        weights={renamed[name]: tensor for name, tensor in source.weights.items()},
        kinds={renamed[name]: kind for name, kind in source.kinds.items()},
        optimizers={
            name: rename_parameters(optimizer, renamed)
            for name, optimizer in source.optimizers.items()
        },
    )
    return renamed_source, [Note(note)]


def _weight_names(checkpoint: Checkpoint) -> dict[str, str]:
    """Map the path of each weight in Keras's file to its name."""
    names = {}
    for path, entry in layout.part_of(layout_of(checkpoint, layout.NAME), "places").items():
        match entry:
            case (("weight", str(name)), *_) if name in checkpoint.weights:
                names[path] = name
    return names


def _unnumbered(name: str, classes: Collection[str]) -> list[str]:
    """Split a name into its steps, without the numbers that Keras adds to a class's name."""
    steps = []
    for step in name.split("/"):
        stem, _ = numbered(step)
        is_default_name = re.sub("^(forward|backward)_", "", stem) in classes
        steps.append(stem if is_default_name else step)
    return steps


def is_variable_list(saved: Optimizer, live: LiveOptimizer) -> bool:
    """Tell whether a file's optimizer is still a bare list of variables, not grouped by weight."""
    is_grouped = saved.algorithm is not None and len(saved.parameters) == len(live.parameters)
    return saved.binding == "unbound" and not is_grouped


def grouped_like(saved: Optimizer, live: LiveOptimizer) -> Optimizer:
    """Group a bare list of variables by weight, as the live optimizer's own list is grouped.

    The reader has told only the counter, and perhaps the learning rate, from the rest. The result
    still goes by position, for the reset's driver to bind.
    """
    values = [value for slots in saved.slots.values() for value in slots.values()]
    places, shapes = [], []
    for variable in live.inner.variables[1:]:
        place = live.places[id(variable)]
        if place[0] != "shared" or place[2] not in saved.shared:
            places.append(place)
            shapes.append(tuple(variable.shape))
    if [value.shape for value in values] != shapes:
        raise RefusedError(
            f"the source's optimizer has other variables than optimizer {live.name!r}, so they "
            'can\'t be paired by position; optimizer="fresh" takes the weights alone'
        )
    slots: dict[str, dict[str, Any]] = {}
    shared, step = dict(saved.shared), saved.step
    settings = {**live.view.groups[0].hyperparameters, **saved.groups[0].hyperparameters}
    if step is not None and settings.get(ACCUMULATION) and PENDING_BATCHES not in shared:
        # Without a config, the reader took batches for updates.
        step, shared[PENDING_BATCHES] = divmod(step, settings[ACCUMULATION])
    for (kind, _, *keys), value in zip(places, values, strict=True):
        if kind == "slot":
            slots.setdefault(keys[0], {})[keys[1]] = value
        elif kind == "shared":
            shared[keys[0]] = value
    return replace(
        saved,
        groups=[Group(live.parameters, settings)],
        step=step,
        slots=slots,
        roles=live.view.roles,
        shared=shared,
    )
