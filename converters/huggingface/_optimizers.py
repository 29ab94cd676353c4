"""A folder's optimizers. The weights' order is lost here, so it is never used to bind slots."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckptfmt._frameworks.torch.optimizers import from_state_dict, is_optimizer
from ckptfmt._frameworks.torch.owners import Models
from ckptfmt._model.checkpoint import Checkpoint, layout_of, rename_parameters
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.roles import ELEMENTWISE, PENDING, role_of
from ckptfmt._model.strides import Shape
from ckptfmt._model.tensor import Tensor
from ckptfmt._storage.loss import Loss, of_optimizer
from ckptfmt._storage.notes import BY_SHAPE
from ckptfmt._storage.source import Source
from ckptfmt.converters.huggingface import _members


def read(
    source: Source, file: Checkpoint, has_manifest: bool, models: Models
) -> tuple[Optimizer, dict[str, Any]] | None:
    """The optimizer and its layout; None if the file is not one optimizer's state dict."""
    saved = _members.saved_object(file)
    if not is_optimizer(saved):
        return None
    if has_manifest and file.optimizers.keys() == {"main"}:  # It remembers the names.
        return file.optimizers["main"], layout_of(file, "torch").get("root", {})
    optimizer, layout = from_state_dict(saved, {}, [], source.note)
    if optimizer.binding == "recorded":
        return from_state_dict(saved, models, [], source.note)
    if names := _by_unique_shapes(optimizer, models):
        source.note(BY_SHAPE)
        optimizer = replace(rename_parameters(optimizer, names), binding="inferred")
    return optimizer, layout


def _by_unique_shapes(optimizer: Optimizer, models: Models) -> dict[str, str]:
    """Position → weight for all that have slots, or else for none."""
    owners: dict[Shape, dict[object, str]] = defaultdict(dict)
    for weights in models.values():
        for name, tensor in weights.items():
            owners[tensor.shape].setdefault(tensor._identity, name)
    names = {}
    for position, slots in optimizer.slots.items():
        # Only a known slot is known to have its weight's shape.
        known = [value for slot, value in slots.items() if role_of(optimizer, slot) in ELEMENTWISE]
        shapes = {value.shape for value in known if type(value) is Tensor}
        fitting = owners[shapes.pop()] if len(shapes) == 1 else {}
        if len(fitting) != 1:
            return {}
        [names[position]] = fitting.values()
    return names if len(set(names.values())) == len(names) else {}


def lay_out(
    optimizers: Mapping[str, Optimizer], layouts: Mapping[str, Any], lost: list[str | Loss]
) -> dict[str, Checkpoint]:
    """File name → contents. What has no place is added to `lost`."""
    files = {}
    fits = [n for n, own in optimizers.items() if n in layouts or _is_torch(own)]
    lost += [
        of_optimizer(f"optimizer {name!r}, which is not a torch one", own)
        for name, own in optimizers.items()
        if name not in fits
    ]
    taken = {layouts[name]["file"].partition(".")[0] for name in fits if name in layouts}
    stems = ["optimizer", *(f"optimizer_{number}" for number in range(1, len(fits)))]
    free = iter(stem for stem in stems if stem not in taken)
    for name in fits:
        # Trainer has one, in a .pt file. Accelerate numbers its .bin files.
        place = layouts.get(name) or {"file": next(free) + (".pt" if len(fits) == 1 else ".bin")}
        optimizer = optimizers[name]
        slots = {
            parameter: {s: v for s, v in own.items() if role_of(optimizer, s) not in PENDING}
            for parameter, own in optimizer.slots.items()
        }
        pending = [
            v for p, own in optimizer.slots.items() for s, v in own.items() if s not in slots[p]
        ]
        if pending:
            lost.append(of_optimizer(f"the pending gradients of optimizer {name!r}", pending))
            optimizer = replace(optimizer, slots={p: own for p, own in slots.items() if own})
        root = {**place.get("layout", {}), "part": "optimizer", "name": "main"}
        files[place["file"]] = Checkpoint(
            optimizers={"main": optimizer}, origin=_members.torch_origin(root)
        )
    return files


def _is_torch(optimizer: Optimizer) -> bool:
    return optimizer.variant.get("framework") == "torch" and bool(optimizer.groups)
