"""From a Checkpoint to a tree: the one that it came from, a reset's target, or else a new one."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ckptfmt._frameworks.flax.paths import nested
from ckptfmt._frameworks.flax.skeleton import SKELETON, FilledTree, fill, implied_step, tree_layout
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import RefusedError, quote_names
from ckptfmt._model.flat import slot_name
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.options import option
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.tree import Path, path_text
from ckptfmt._model.variant import ASSUMED_SETTINGS
from ckptfmt._storage.loss import Loss, of_optimizer


class BuiltTree(NamedTuple):
    """A tree, and what it doesn't hold of the checkpoint that it was made from."""

    tree: Any
    lost: list[Loss]


def to_tree(checkpoint: Checkpoint) -> BuiltTree:
    """Put a checkpoint back into the tree that it came from if it still fits, or into a new one."""
    lost = [Loss(f"the tie of {name!r} to {first!r}") for name, first in checkpoint.aliases.items()]
    layout = tree_layout(checkpoint)
    if SKELETON in layout:
        old = fill(checkpoint, layout[SKELETON])
        has_every_weight = all(("weight", name) in old.placed for name in checkpoint.weights)
        if has_every_weight and not old.gaps:
            lost += _unplaced_values(checkpoint, old)
            lost += _unplaced_counters(checkpoint, old)
            return BuiltTree(old.tree, lost)
        if checkpoint.optimizers:
            text = "the structure of the optax chain, which no longer fits the checkpoint"
            lost.append(Loss(text))
    new = _new_tree(checkpoint)
    return BuiltTree(new.tree, [*lost, *new.lost])


def to_target_tree(checkpoint: Checkpoint, skeleton: Any) -> BuiltTree:
    """Put the result of a reset into the target's tree.

    The target decides which ties and counters there are, so none of those counts as lost.
    """
    target = fill(checkpoint, skeleton)
    if target.gaps:
        raise RefusedError(
            f"the source has no value for the target's {quote_names(target.gaps)}; "
            f"{option('optimizer', 'ignore')} takes the weights alone"
        )
    return BuiltTree(target.tree, list(_unplaced_values(checkpoint, target)))


def _unplaced_values(checkpoint: Checkpoint, filled: FilledTree) -> Iterator[Loss]:
    """Yield what has no place in a tree, besides weights and counters."""
    for name, optimizer in checkpoint.optimizers.items():
        for parameter, slots in optimizer.slots.items():
            for slot, value in slots.items():
                if ("slot", name, parameter, slot) not in filled.placed:
                    yield of_optimizer(slot_name(name, parameter, slot), value)
        for key, value in optimizer.shared.items():
            if ("shared", name, key) not in filled.placed:
                yield of_optimizer(f"{key!r} of optimizer {name!r}", value)
        for group in optimizer.groups:
            for key, value in group.hyperparameters.items():
                is_placed = ("setting", name, key, repr(value)) in filled.placed
                if not is_placed and not _was_assumed(optimizer, key):
                    yield of_optimizer(f"hyperparameter {key!r} of optimizer {name!r}", value)
    yield from _unplaced_state(checkpoint.state, ("state",), filled)


def _was_assumed(optimizer: Optimizer, key: str) -> bool:
    """Tell whether a hyperparameter came from the user, so that the tree never held it."""
    assumed = optimizer.variant.get(ASSUMED_SETTINGS)
    return type(assumed) is list and key in assumed


def _unplaced_state(state: Mapping[Any, Any], path: Path, filled: FilledTree) -> Iterator[Loss]:
    for key, value in state.items():
        value_path = (*path, key)
        if value_path in filled.placed:
            continue
        if type(value) is dict and value:
            yield from _unplaced_state(value, value_path, filled)
        else:
            yield Loss(path_text(value_path))


def _unplaced_counters(checkpoint: Checkpoint, filled: FilledTree) -> Iterator[Loss]:
    """Yield the counters that a reader of the tree would not get back."""
    counting = {
        name: optimizer
        for name, optimizer in checkpoint.optimizers.items()
        if ("count", name) in filled.placed
    }
    if ("step",) not in filled.placed and checkpoint.step not in (None, implied_step(counting)):
        yield Loss(f"step {checkpoint.step}", step=True)
    if ("epoch",) not in filled.placed and checkpoint.epoch is not None:
        yield Loss(f"epoch {checkpoint.epoch}")
    for name, optimizer in checkpoint.optimizers.items():
        if name not in counting and optimizer.step not in (None, checkpoint.step):
            yield Loss(f"the step of optimizer {name!r}")


def _new_tree(checkpoint: Checkpoint) -> BuiltTree:
    """Lay a checkpoint out like a TrainState. Weights of no known kind, alone, are the tree."""
    tree: dict[Any, Any] = {}
    if checkpoint.step is not None:
        tree["step"] = checkpoint.step
    if checkpoint.epoch is not None:
        tree["epoch"] = checkpoint.epoch
    if not (tree or checkpoint.kinds or checkpoint.optimizers or checkpoint.state):
        return BuiltTree(_nested_by_name(checkpoint.weights), [])

    parameters, buffers = {}, {}
    for name, weight in checkpoint.weights.items():
        if checkpoint.kinds.get(name) == "buffer":
            buffers[name] = weight
        else:
            parameters[name] = weight
    tree["params"] = _nested_by_name(parameters)
    if buffers:
        tree["batch_stats"] = _nested_by_name(buffers)

    lost = []
    for name, optimizer in checkpoint.optimizers.items():
        state = _new_optimizer_state(name, optimizer)
        tree["opt_state" if name == "main" else f"{name}_opt_state"] = state.tree
        lost += state.lost
    for key, value in checkpoint.state.items():
        if key in tree:
            lost.append(Loss(f"{path_text(('state', key))}, whose name is taken"))
        else:
            tree[key] = value
    return BuiltTree(tree, lost)


def _new_optimizer_state(name: str, optimizer: Optimizer) -> BuiltTree:
    """Lay an optimizer out as one of optax's states, with the source's names for the slots."""
    lost = []
    if optimizer.algorithm is not None:
        lost.append(Loss(f"the algorithm of optimizer {name!r}: {optimizer.algorithm}"))
    settings = [group.hyperparameters for group in optimizer.groups]
    if keys := dict.fromkeys(key for values in settings for key in values):
        text = f"the hyperparameters of optimizer {name!r}: {quote_names(keys)}"
        lost.append(of_optimizer(text, settings))

    by_slot: dict[str, dict[str, Any]] = {}
    for parameter, slots in optimizer.slots.items():
        for slot, value in slots.items():
            by_slot.setdefault(slot, {})[parameter] = value
    state: dict[Any, Any] = {slot: _nested_by_name(values) for slot, values in by_slot.items()}

    if optimizer.step is not None:
        if "count" in state:
            lost.append(Loss(f"the step of optimizer {name!r}, since a slot is named 'count'"))
        else:
            dtype = "int32" if optimizer.step < 2**31 else "int64"
            state["count"] = Tensor(np.array(optimizer.step, dtype))
    for key, value in optimizer.shared.items():
        if key in state:
            text = f"{path_text((f'optimizers/{name}', key))}, whose name is taken"
            lost.append(of_optimizer(text, value))
        else:
            state[key] = value
    return BuiltTree(state, lost)


def _nested_by_name(values: Mapping[str, Any]) -> dict[Any, Any]:
    """Nest values at the dots and slashes of their names, unless names would then collide."""
    by_path = {tuple(re.split(r"[./]", name)): value for name, value in values.items()}
    tree = nested(by_path) if len(by_path) == len(values) else None
    return dict(values) if tree is None else tree
