"""Saving a run without its frozen weights, and knowing those weights again."""

from collections.abc import Mapping, MutableMapping

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ckptfmt._live.ranks import Ranks
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import RefusedError
from ckptfmt._model.frozen_weights import FROZEN, Signatures, with_skipped
from ckptfmt._model.roles import AVERAGING
from ckptfmt._storage.checksums import signatures
from ckptfmt.torch import _sharding, _tensors

# A live weight → its signature in the base model, or None if the run has trained it. A weight
# that differs from that can't be had from the base, though it may be frozen now.
_IN_BASE: MutableMapping[torch.Tensor, str | None] = WeakIdKeyDictionary()
# PEFT keeps a frozen original of each module that it trains in full. That of a new head is random.
_REPLACED = ".original_module."


def without_frozen(
    view: Checkpoint, weights: Mapping[str, torch.Tensor], ranks: Ranks
) -> Checkpoint:
    """Return a run's view with signatures in place of the weights that are still the base's."""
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
        if FROZEN in tensor._tags and tensor._identity not in trained and _REPLACED not in name
    }
    with ranks.together():
        current = signatures_of(frozen)
    skipped = {
        name: current[name]
        for name, live in weights.items()
        if _IN_BASE.setdefault(live, current.get(name)) == current.get(name) and name in current
    }
    stored = [name for name in view.weights if name not in skipped]
    return with_skipped(view, _common(ranks.gather((skipped, stored))))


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
