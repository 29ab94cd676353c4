"""Whole checkpoints as trees: changing every value in one, or comparing two."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ckptfmt._model.checkpoint import Checkpoint, Origin
from ckptfmt._model.optimizer import Group, Optimizer
from ckptfmt._model.roles import role_of
from ckptfmt._model.tree import rebuild
from ckptfmt._model.variant import training_facts


def transform(checkpoint: Checkpoint, change: Callable[[Any], Any]) -> Checkpoint:
    """Return a checkpoint with each tensor and other value replaced by what `change` gives."""
    origin = checkpoint.origin
    layout = None if origin is None else origin.layout
    optimizer_trees = map(_optimizer_trees, checkpoint.optimizers.values())
    # One pass over all, so that a record that several parts refer to stays one record.
    weights, state, layout, *changed_trees = rebuild(
        [checkpoint.weights, checkpoint.state, layout, *optimizer_trees], (), change
    )
    optimizers = {
        name: _with_trees(optimizer, *trees)
        for (name, optimizer), trees in zip(
            checkpoint.optimizers.items(), changed_trees, strict=True
        )
    }
    return replace(
        checkpoint,
        weights=weights,
        optimizers=optimizers,
        state=state,
        origin=None if origin is None else Origin(origin.format, layout),
    )


def _optimizer_trees(optimizer: Optimizer) -> tuple[Any, Any, list[Any]]:
    return optimizer.slots, optimizer.shared, [group.hyperparameters for group in optimizer.groups]


def _with_trees(optimizer: Optimizer, slots: Any, shared: Any, settings: list[Any]) -> Optimizer:
    groups = [
        Group(group.parameters, hyperparameters)
        for group, hyperparameters in zip(optimizer.groups, settings, strict=True)
    ]
    return replace(optimizer, slots=slots, shared=shared, groups=groups)


def contents(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return all that affects training, as one tree. Where it came from is left out."""
    optimizers = checkpoint.optimizers
    return {
        "weights": checkpoint.weights,
        "ties": checkpoint.aliases,
        "optimizers": {name: _optimizer_contents(optimizers[name]) for name in optimizers},
        "step": checkpoint.step,
        "epoch": checkpoint.epoch,
        "state": checkpoint.state,
    }


def _optimizer_contents(optimizer: Optimizer) -> dict[str, Any]:
    # The role of a slot that no parameter has says nothing.
    slot_names = dict.fromkeys(slot for slots in optimizer.slots.values() for slot in slots)
    roles = {slot: role_of(optimizer, slot) for slot in slot_names}
    return {
        "algorithm": optimizer.algorithm,
        "variant": training_facts(optimizer),
        "step": optimizer.step,
        "slots": optimizer.slots,
        "roles": {slot: str(role) for slot, role in roles.items() if role is not None},
        "groups": [
            {"parameters": group.parameters, "hyperparameters": group.hyperparameters}
            for group in optimizer.groups
        ],
        "shared": optimizer.shared,
    }
