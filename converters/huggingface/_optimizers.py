"""A folder's optimizers. The weights' order is lost here, so it is never used to bind slots.

A folder's layout has, for each optimizer's name, its "file" and the "layout" of its state dict.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckptfmt._frameworks.torch import lone_values
from ckptfmt._frameworks.torch.optimizers import (
    BY_SHAPE,
    ParsedOptimizer,
    is_optimizer,
    to_optimizer,
)
from ckptfmt._frameworks.torch.owners import Models
from ckptfmt._model.checkpoint import Checkpoint, rename_parameters
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.roles import ELEMENTWISE, PENDING, role_of
from ckptfmt._model.strides import Shape
from ckptfmt._model.tensor import Tensor
from ckptfmt._storage.format import ReadResult
from ckptfmt._storage.loss import Loss, of_optimizer


def read(file: ReadResult, saved: Any, models: Models) -> ParsedOptimizer | None:
    """Return the optimizer in a file that loads as `saved`; None if that is no state dict."""
    if not is_optimizer(saved):
        return None
    if file.has_manifest and (recorded := lone_values.optimizer_in(file.checkpoint)):
        return ParsedOptimizer(*recorded, binding_notes=())  # A manifest remembers the names.
    parsed = to_optimizer(saved, {})
    if parsed.optimizer.binding == "recorded":
        return to_optimizer(saved, models)
    names = _weights_by_unique_shapes(parsed.optimizer, models)
    if not names:
        return parsed
    optimizer = replace(rename_parameters(parsed.optimizer, names), binding="inferred")
    return ParsedOptimizer(optimizer, parsed.layout, (BY_SHAPE,))


def _weights_by_unique_shapes(optimizer: Optimizer, models: Models) -> dict[str, str]:
    """Return the only weight that fits each position with slots; nothing if any is in doubt."""
    # shape → a tensor's identity → its first name, so that a tied weight counts once
    by_shape: dict[Shape, dict[object, str]] = defaultdict(dict)
    for weights in models.values():
        for name, tensor in weights.items():
            by_shape[tensor.shape].setdefault(tensor._identity, name)
    names = {}
    for position, slots in optimizer.slots.items():
        # Only a known slot is known to have its weight's shape.
        shapes = {
            value.shape
            for slot, value in slots.items()
            if type(value) is Tensor and role_of(optimizer, slot) in ELEMENTWISE
        }
        if len(shapes) != 1:
            return {}
        candidates = list(by_shape[shapes.pop()].values())
        if len(candidates) != 1:
            return {}
        names[position] = candidates[0]
    return names if len(set(names.values())) == len(names) else {}


def lay_out(
    optimizers: Mapping[str, Optimizer], layouts: Mapping[str, Any]
) -> tuple[dict[str, Checkpoint], list[Loss]]:
    """Return the name and the contents of each optimizer's file, and what has no place."""
    writable, losses = [], []
    for name, optimizer in optimizers.items():
        if name in layouts or lone_values.has_state_dict(optimizer):
            writable.append(name)
        else:
            losses.append(of_optimizer(f"optimizer {name!r}, which is not a torch one", optimizer))
    files = {}
    for name, file_name in _file_names(writable, layouts).items():
        optimizer, pending = _without_pending_gradients(optimizers[name])
        if pending:
            losses.append(of_optimizer(f"the pending gradients of optimizer {name!r}", pending))
        layout = layouts.get(name, {}).get("layout", {})
        files[file_name] = lone_values.file_of_optimizer(optimizer, layout)
    return files, losses


def _file_names(names: list[str], layouts: Mapping[str, Any]) -> dict[str, str]:
    """Return each optimizer's file: the one that it came in, or else the first that is free."""
    # Trainer has one, in a .pt file. Accelerate numbers its .bin files.
    suffix = ".pt" if len(names) == 1 else ".bin"
    stems = ["optimizer", *(f"optimizer_{number}" for number in range(1, len(names)))]
    taken = {layouts[name]["file"].partition(".")[0] for name in names if name in layouts}
    free = (stem + suffix for stem in stems if stem not in taken)
    return {name: layouts[name]["file"] if name in layouts else next(free) for name in names}


def _without_pending_gradients(optimizer: Optimizer) -> tuple[Optimizer, list[Any]]:
    """Return an optimizer less the gradients that await an update, and those gradients."""
    kept: dict[str, dict[str, Any]] = {}
    pending = []
    for parameter, slots in optimizer.slots.items():
        for slot, value in slots.items():
            if role_of(optimizer, slot) in PENDING:
                pending.append(value)
            else:
                kept.setdefault(parameter, {})[slot] = value
    if not pending:
        return optimizer, []
    return replace(optimizer, slots=kept), pending
