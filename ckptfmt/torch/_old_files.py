"""Fitting a file that torch.save wrote to a live run."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from ckptfmt._model.checkpoint import Checkpoint, fits, rename_parameters
from ckptfmt._model.errors import RefusedError, UsageError
from ckptfmt._model.optimizer import Optimizer
from ckptfmt._model.tensor import Tensor
from ckptfmt._optimizers.transfer import counterparts

Bind = Literal["position", "inferred"]

_WRAPPERS = re.compile(r"^module\.|(?<![^.])_orig_mod\.")
_MODEL_KEYS = ("state_dict", "model_state_dict")


def without_wrappers(source: Checkpoint, target: Checkpoint) -> Checkpoint:
    """Take out the name parts that DDP and torch.compile add, where the live model lacks them."""
    renamed = {}
    for name in source.weights:
        bare = name
        while bare not in target.weights and _WRAPPERS.search(bare):
            bare = _WRAPPERS.sub("", bare, count=1)
        renamed[name] = bare if bare in target.weights else name
    if len(set(renamed.values())) < len(renamed) or all(a == b for a, b in renamed.items()):
        return source
    return replace(
        source,
        weights={renamed[name]: tensor for name, tensor in source.weights.items()},
        optimizers={n: rename_parameters(own, renamed) for n, own in source.optimizers.items()},
    )


def bound(source: Checkpoint, target: Checkpoint, bind: Bind | None) -> Checkpoint:
    """Settle the names of slots that the file has only by position."""
    if bind not in (None, "position", "inferred"):
        raise UsageError(f"bind is {bind!r}, not 'position' or 'inferred'")
    optimizers = dict(source.optimizers)
    for ours, theirs in counterparts(target, source).items():
        live, saved = target.optimizers[ours], source.optimizers[theirs]
        if saved.binding == "recorded":
            continue
        by_position = _by_position(saved, live, target.weights)
        is_idle = not any(saved.slots.values())
        if by_position is not None and (bind == "position" or is_idle):
            optimizers[theirs] = by_position
        elif bind == "position":
            raise RefusedError(
                f"by position, the slots of optimizer {theirs!r} don't fit the live one"
            )
        elif by_position is None:
            continue
        elif saved.binding == "unbound":
            raise RefusedError(
                f"optimizer {theirs!r} is unbound: the file doesn't tell which weight each slot "
                "belongs to. If the live optimizer lists its parameters as the saved one did, "
                'pass bind="position", which is what torch assumes.'
            )
        elif bind is None and list(by_position.slots) != list(saved.slots):
            raise RefusedError(
                f"the file has no parameter names for optimizer {theirs!r}, and two readings fit. "
                'Pass bind="position" if the live optimizer lists its parameters as the saved one '
                'did, or bind="inferred" if the saved one listed them in the model\'s order.'
            )
    return replace(source, optimizers=optimizers)


def _by_position(
    saved: Optimizer, live: Optimizer, weights: Mapping[str, Tensor]
) -> Optimizer | None:
    sizes = [[len(group.parameters) for group in own.groups] for own in (saved, live)]
    if sizes[0] != sizes[1] or len(saved.parameters) != len(live.parameters):
        return None
    renamed = rename_parameters(saved, dict(zip(saved.parameters, live.parameters, strict=True)))
    for name, slots in renamed.slots.items():
        shapes = [value.shape for value in slots.values() if type(value) is Tensor and value.ndim]
        weight = weights[name].shape
        is_factored = any(key.endswith(("_row", "_col")) for key in slots)
        has_its_rank = is_factored or not shapes or len(weight) in map(len, shapes)
        if not has_its_rank or not all(fits(shape, weight) for shape in shapes):
            return None
    return replace(renamed, binding="recorded")


def state_key(state: Mapping[Any, Any], keyword: str) -> str | None:
    """Where an object's state is, under its keyword or one of the usual spellings."""
    spellings = [keyword, f"{keyword}_state_dict", f"{keyword}_state"]
    spellings += {"model": _MODEL_KEYS, "scheduler": ("lr_scheduler",)}.get(keyword, ())
    return next((key for key in spellings if key in state), None)
