"""From a Checkpoint to a tree: the one that it came from, or else a new one."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from ckptfmt._frameworks.flax.from_tree import SKELETON
from ckptfmt._frameworks.flax.paths import nested
from ckptfmt._frameworks.flax.skeleton import Refilling
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import RefusedError, quote_names
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.tree import path_text
from ckptfmt._storage.loss import of_optimizer


def to_tree(
    checkpoint: Checkpoint, layout: Mapping[str, Any], *, is_reset: bool
) -> tuple[Any, list[str]]:
    """The tree, and what it doesn't hold."""
    lost = [f"the tie of {name!r} to {first!r}" for name, first in checkpoint.aliases.items()]
    if SKELETON in layout:
        old = Refilling(checkpoint, layout[SKELETON])
        if is_reset and old.gaps:
            raise RefusedError(
                f"the source has no value for the target's {quote_names(old.gaps)}; "
                "--optimizer ignore takes the weights alone"
            )
        if is_reset:  # Its target's structure decides on ties and counters.
            return old.tree, list(old.values_left())
        if old.has_every_weight and not old.gaps:
            return old.tree, [*lost, *old.values_left(), *old.counters_left()]
        if checkpoint.optimizers:
            lost.append("the structure of the optax chain, which no longer fits the checkpoint")
    return _new_tree(checkpoint, lost), lost


def _new_tree(checkpoint: Checkpoint, lost: list[str]) -> dict[Any, Any]:
    weights, kinds = checkpoint.weights, checkpoint.kinds
    counters = {"step": checkpoint.step, "epoch": checkpoint.epoch}
    tree: dict[Any, Any] = {key: count for key, count in counters.items() if count is not None}
    if not (tree or kinds or checkpoint.optimizers or checkpoint.state):
        return _by_name(weights)
    tree["params"] = _by_name({n: w for n, w in weights.items() if kinds.get(n) != "buffer"})
    if buffers := {n: w for n, w in weights.items() if kinds.get(n) == "buffer"}:
        tree["batch_stats"] = _by_name(buffers)
    for name, optimizer in checkpoint.optimizers.items():
        key = "opt_state" if name == "main" else f"{name}_opt_state"
        tree[key] = _new_state(name, optimizer, lost)
    _add(tree, checkpoint.state, "state", lost)
    return tree


def _new_state(name: str, optimizer: Optimizer, lost: list[str]) -> dict[Any, Any]:
    """Laid out as one of optax's states, with the source's own names for the slots."""
    if optimizer.algorithm is not None:
        lost.append(f"the algorithm of optimizer {name!r}: {optimizer.algorithm}")
    if settings := {key: None for group in optimizer.groups for key in group.hyperparameters}:
        text = f"the hyperparameters of optimizer {name!r}: {quote_names(settings)}"
        lost.append(of_optimizer(text, [group.hyperparameters for group in optimizer.groups]))
    by_slot: dict[str, dict[str, Any]] = {}
    for parameter, slots in optimizer.slots.items():
        for slot, value in slots.items():
            by_slot.setdefault(slot, {})[parameter] = value
    state: dict[Any, Any] = {slot: _by_name(values) for slot, values in by_slot.items()}
    if optimizer.step is not None:
        count = np.array(optimizer.step, "int32" if optimizer.step < 2**31 else "int64")
        if "count" in state:
            lost.append(f"the step of optimizer {name!r}, since a slot is named 'count'")
        state.setdefault("count", Tensor(count))
    _add(state, optimizer.shared, f"optimizers/{name}", lost)
    return state


def _add(tree: dict[Any, Any], values: Mapping[Any, Any], where: str, lost: list[str]) -> None:
    for key, value in values.items():
        if key in tree:
            text = f"{path_text((where, key))}, whose name is taken"
            lost.append(text if where == "state" else of_optimizer(text, value))
        else:
            tree[key] = value


def _by_name(values: Mapping[str, Any]) -> dict[Any, Any]:
    """Nested at dots and slashes, unless names would then collide."""
    paths = {tuple(re.split(r"[./]", name)): value for name, value in values.items()}
    return (nested(paths) if len(paths) == len(values) else None) or dict(values)
