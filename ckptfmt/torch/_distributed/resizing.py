"""A rank's share of a saved run, when there may now be more ranks or fewer."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ckptfmt._live import per_rank
from ckptfmt._live.generators import GLOBAL_RNG
from ckptfmt._live.ranks import Ranks
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import quote_names
from ckptfmt.torch import _rng
from ckptfmt.torch._distributed.group import place_of
from ckptfmt.torch._loader import is_loader
from ckptfmt.torch._objects import KINDS


@dataclass(frozen=True)
class Share:
    """What one rank restores.

    Attributes:
        objects: those that are to be restored.
        is_resized: whether the number of ranks has changed.
        keeps_rng: whether the global generators are to be left alone.
        caveats: why the resume won't be exact.
    """

    checkpoint: Checkpoint
    objects: Mapping[str, Any]
    is_resized: bool
    keeps_rng: bool
    caveats: list[str]


def share_of(saved: Checkpoint, objects: Mapping[str, Any], ranks: Ranks) -> Share:
    """Return what this rank is to restore of a saved run, and into which objects."""
    # A process that saved alone may also resume alone, whatever group it is in.
    rank, size = place_of(ranks) if per_rank.KEY in saved.state else (ranks.rank, ranks.size)
    view = per_rank.for_rank(saved, rank)
    is_resized, caveats = size != view.saved_size, view.caveats(size)
    if is_resized and not view.differing and GLOBAL_RNG in saved.state:
        caveats.append(
            f"the number of ranks has changed from {view.saved_size} to {size}, so the resume "
            "can't be exact; every rank gets the same random state"
        )
    if is_resized and (loaders := _keywords_of_loaders(objects)):
        caveats.append(
            f"the saved position in the data of {quote_names(loaders)} means nothing to another "
            "number of ranks, so the epoch begins again"
        )
    # A new rank keeps its generators: a copy of another rank's stream would repeat its draws.
    kept = set()
    if rank >= view.saved_size:
        generators = [GLOBAL_RNG, *(key for key, value in objects.items() if _rng.accessors(value))]
        kept = {key for key in generators if key in view.differing}
    checkpoint = view.checkpoint
    if kept:
        state = {key: value for key, value in checkpoint.state.items() if key not in kept}
        checkpoint = replace(checkpoint, state=state)
    restored = {key: value for key, value in objects.items() if key not in kept}
    return Share(checkpoint, restored, is_resized, GLOBAL_RNG in kept, caveats)


def _keywords_of_loaders(objects: Mapping[str, Any]) -> list[str]:
    return [key for key, value in objects.items() if any(map(is_loader, KINDS.stateful_in(value)))]
