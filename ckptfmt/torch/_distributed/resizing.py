"""A rank's share of a saved run, when there may now be more ranks or fewer."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import DataLoader

from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import some
from ckptfmt._ops import per_rank
from ckptfmt._ops.live.generators import GLOBAL_RNG
from ckptfmt._ops.ranks import Ranks
from ckptfmt.torch import _objects, _rng
from ckptfmt.torch._distributed.group import place_of
from ckptfmt.torch._loader import ResumableLoader


@dataclass(frozen=True)
class Share:
    """`objects` are those that are to be restored, and `keeps_rng` spares the global ones."""

    checkpoint: Checkpoint
    objects: Mapping[str, Any]
    keeps_rng: bool
    warnings: list[str]


def share_of(saved: Checkpoint, objects: Mapping[str, Any], ranks: Ranks) -> Share:
    # A process that saved alone may also resume alone, whatever group it is in.
    rank, size = place_of(ranks) if per_rank.KEY in saved.state else (ranks.rank, ranks.size)
    view = per_rank.for_rank(saved, rank)
    left: list[str] = []
    warnings = view.caveats(size)
    if size != view.saved_size:
        left = [
            key
            for key, value in objects.items()
            if any(map(_is_loader, _objects.stateful_in(value)))
        ]
        if left:
            warnings.append(
                f"the position of {some(left)} was saved by {view.saved_size} ranks and means "
                f"nothing to {size}, so the epoch begins again"
            )
    if rank >= view.saved_size:  # A copy of another rank's stream would repeat its draws.
        generators = [GLOBAL_RNG, *(key for key, own in objects.items() if _rng.accessors(own))]
        left += [key for key in generators if key in view.differing]
    state = {key: value for key, value in view.checkpoint.state.items() if key not in left}
    return Share(
        replace(view.checkpoint, state=state) if left else view.checkpoint,
        {key: value for key, value in objects.items() if key not in left},
        GLOBAL_RNG in left,
        warnings,
    )


def _is_loader(value: Any) -> bool:
    return isinstance(value, DataLoader | ResumableLoader)
