"""Saving a run without its frozen weights, and knowing those weights again."""

import re
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ckptfmt._live.ranks import Ranks
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import RefusedError
from ckptfmt._model.frozen_weights import FROZEN, Signatures, with_skipped
from ckptfmt._model.roles import AVERAGING, is_average_name
from ckptfmt._storage.checksums import signatures
from ckptfmt.torch import _sharding, _tensors, _wrappers
from ckptfmt.torch._followers import followers
from ckptfmt.torch._run import Run

# A live weight → its signature in the base model, or None if the run has trained it. A weight
# that differs from that can't be had from the base, though it may be frozen now.
_IN_BASE: MutableMapping[torch.Tensor, str | None] = WeakIdKeyDictionary()
# PEFT keeps a frozen original of each module that it trains in full. That of a new head is random.
_REPLACED = ".original_module."
# The usual names of a copy that follows the model by momentum, as in MoCo, BYOL and DINO.
_FOLLOWER = re.compile(r"(?i)(^|[_.])(momentum|shadow|teacher|target|encoder_k)[_.]")


def without_frozen(view: Checkpoint, run: Run, ranks: Ranks) -> Checkpoint:
    """Return a run's view with signatures in place of the weights that are still the base's."""
    weights, parameters = run.weights, _model_parameters(run)
    trained = {
        view.weights[name]._identity
        for optimizer in view.optimizers.values()
        if optimizer.algorithm != AVERAGING
        for name, slots in optimizer.slots.items()
        if slots and name in view.weights
    }
    frozen = {
        name: weights[name]
        for name, tensor in view.weights.items()
        if FROZEN in tensor._tags
        and tensor._identity not in trained
        and _REPLACED not in name
        and id(weights[name]) in parameters
    }
    with ranks.together():
        current = signatures_of(frozen)
        moving = [parameter for parameter in parameters.values() if parameter.requires_grad]
        for name in followers(frozen, moving):
            _IN_BASE[frozen[name]] = None
    skipped = {
        name: current[name]
        for name, live in weights.items()
        if _IN_BASE.setdefault(live, current.get(name)) == current.get(name) and name in current
    }
    in_doubt = _perhaps_trained(run)
    skipped = {
        name: signature
        for name, signature in skipped.items()
        if id(parameters[id(weights[name])]) not in in_doubt
    }
    stored = [name for name in view.weights if name not in skipped]
    return with_skipped(view, _common(ranks.gather((skipped, stored))))


def _model_parameters(run: Run) -> dict[int, torch.Tensor]:
    """Return the id() of each of the model's tensors that is no average → its parameter."""
    return {
        id(tensor): module.holder(tensor)
        for module, prefix in map(run.modules.__getitem__, run.model_keys)
        for name, tensor in module.tensors.items()
        if not is_average_name(prefix + name) and not _FOLLOWER.search(prefix + name)
    }


def _perhaps_trained(run: Run) -> set[int]:
    """Return the id() of each tensor that an optimizer holds, unless it is seen to pass it over.

    One that trains other tensors, and would have slots for this one had it ever updated it, was
    merely given all of `model.parameters()`.
    """
    optimizers = [optimizer.live for optimizer in run.optimizers.values()]
    found = set()
    for optimizer in [*optimizers, *filter(_wrappers.is_optimizer, run.objects.values())]:
        states = [getattr(layer, "state", {}) for layer in _wrappers.layers(optimizer)]
        with_slots = {id(tensor) for state in states for tensor, slots in state.items() if slots}
        groups = optimizer.param_groups
        is_paused = not any(tensor.requires_grad for group in groups for tensor in group["params"])
        for group in groups:
            held = set(map(id, group["params"]))
            leaves_traces = _has_momentum(group) or bool(held & with_slots)
            found |= held if is_paused or not leaves_traces else held & with_slots
    return found


def _has_momentum(group: Mapping[str, Any]) -> bool:
    return "betas" in group or bool(group.get("momentum"))


def note_base(weights: Mapping[str, torch.Tensor], skipped: Signatures) -> None:
    """Remember which weights a restored run had left out, so that it leaves out no others."""
    if skipped:
        for name, live in weights.items():
            _IN_BASE[live] = skipped.get(name)


def signatures_of(weights: Mapping[str, torch.Tensor]) -> Signatures:
    """Return live weights' signatures. If any is sharded, all its ranks must call this."""
    sharded = {name: live for name, live in weights.items() if _sharding.is_sharded(live)}
    found = signatures(
        {name: _tensors.lazy(live, name) for name, live in weights.items() if name not in sharded}
    )
    # One at a time, and whole, so that a signature holds for any number of ranks.
    for name, live in sharded.items():
        whole = live.detach().full_tensor()  # type: ignore[attr-defined]
        found |= signatures({name: _tensors.lazy(whole, name)})
    return found


def _common(reports: list[tuple[dict[str, str], list[str]]]) -> Signatures:
    """Return what the ranks leave out between them. What any of them stores, all do."""
    common: dict[str, str] = {}
    for skipped, _ in reports:
        for name, signature in skipped.items():
            if common.setdefault(name, signature) != signature:
                raise RefusedError(
                    f"the ranks disagree on the parameter {name!r}; nothing was saved"
                )
    stored = {name for _, names in reports for name in names}
    return {name: signature for name, signature in common.items() if name not in stored}
