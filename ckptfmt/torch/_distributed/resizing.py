"""A rank's share of a saved run, when there may now be more ranks or fewer."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ckptfmt._live import per_rank
from ckptfmt._live.generators import GLOBAL_RNG
from ckptfmt._live.ranks import Ranks
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import quote_names
from ckptfmt._reset.report import ResetReport
from ckptfmt.torch import _objects, _rng
from ckptfmt.torch._distributed.group import place_of
from ckptfmt.torch._loader import is_loader


@dataclass(frozen=True)
class Share:
    """What one rank restores.

    Attributes:
        objects: those that are to be restored.
        is_resized: whether the number of ranks has changed.
        keeps_rng: whether the global generators are to be left alone.
    """

    checkpoint: Checkpoint
    objects: Mapping[str, Any]
    is_resized: bool
    keeps_rng: bool
    warnings: list[str]


def share_of(saved: Checkpoint, objects: Mapping[str, Any], ranks: Ranks) -> Share:
    # A process that saved alone may also resume alone, whatever group it is in.
    rank, size = place_of(ranks) if per_rank.KEY in saved.state else (ranks.rank, ranks.size)
    view = per_rank.for_rank(saved, rank)
    is_resized, warnings = size != view.saved_size, view.caveats(size)
    if is_resized and not view.differing and GLOBAL_RNG in saved.state:
        warnings.append(
            f"the number of ranks has changed from {view.saved_size} to {size}, so the resume "
            "can't be exact; every rank gets the same random state"
        )
    loaders = [
        key for key, own in objects.items() if any(map(is_loader, _objects.stateful_in(own)))
    ]
    if is_resized and loaders:
        warnings.append(
            f"the saved position in the data of {quote_names(loaders)} means nothing to another number "
            "of ranks, so the epoch begins again"
        )
    generators = [GLOBAL_RNG, *(key for key, own in objects.items() if _rng.accessors(own))]
    # A copy of another rank's stream would repeat its draws.
    left = [key for key in generators if key in view.differing and rank >= view.saved_size]
    state = {key: value for key, value in view.checkpoint.state.items() if key not in left}
    return Share(
        replace(view.checkpoint, state=state) if left else view.checkpoint,
        {key: value for key, value in objects.items() if key not in left},
        is_resized,
        GLOBAL_RNG in left,
        warnings,
    )


def excuse_others_tensors(report: ResetReport, extras: list[set[str]]) -> None:
    """A tensor is extra only if it is so on every rank, as it isn't among pipeline stages."""
    everywhere = set.intersection(*extras)
    report.ignored.extend(item for item in report.extra if item.name not in everywhere)
    report.extra[:] = [item for item in report.extra if item.name in everywhere]
