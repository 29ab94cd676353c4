"""Whole checkpoints as trees: changing every value in one, or comparing two."""

from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

from ckptfmt._model.checkpoint import Checkpoint, Origin
from ckptfmt._model.optimizer import Group
from ckptfmt._model.tree import rebuild


def transform(checkpoint: Checkpoint, change: Callable[[Any], Any]) -> Checkpoint:
    """`change` sees every tensor and every other value, and returns it or a replacement."""
    optimizers, origin = checkpoint.optimizers.values(), checkpoint.origin
    # One pass over all, so that a record that several parts refer to stays one record.
    weights, state, layout, *parts = rebuild(
        [
            checkpoint.weights,
            checkpoint.state,
            origin and origin.layout,
            *((o.slots, o.shared, [g.hyperparameters for g in o.groups]) for o in optimizers),
        ],
        (),
        change,
    )
    changed = [
        replace(
            old,
            slots=slots,
            shared=shared,
            groups=[Group(g.parameters, own) for g, own in zip(old.groups, settings, strict=True)],
        )
        for old, (slots, shared, settings) in zip(optimizers, parts, strict=True)
    ]
    return replace(
        checkpoint,
        weights=weights,
        optimizers=dict(zip(checkpoint.optimizers, changed, strict=True)),
        state=state,
        origin=origin and Origin(origin.format, layout),
    )


def contents(checkpoint: Checkpoint) -> dict[str, Any]:
    """All that affects training, as one tree. Where the checkpoint came from is left out."""
    return {
        "weights": checkpoint.weights,
        "ties": checkpoint.aliases,
        "optimizers": {
            name: {
                "algorithm": own.algorithm,
                "step": own.step,
                "slots": own.slots,
                "groups": [{f.name: getattr(g, f.name) for f in fields(g)} for g in own.groups],
                "shared": own.shared,
            }
            for name, own in checkpoint.optimizers.items()
        },
        "step": checkpoint.step,
        "epoch": checkpoint.epoch,
        "state": checkpoint.state,
    }
