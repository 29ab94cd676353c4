"""Giving names to the optimized tensors that are in no module."""

from collections.abc import Mapping, Sequence

import torch

from ckptfmt._model.errors import RefusedError, quote_names


def find_masters(
    strays: Sequence[torch.Tensor], narrow: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Name → master copy, for the half-precision parameters that no optimizer has.

    A master rounds to its weight. Where several do, or none, their order decides.
    """
    masters: dict[str, torch.Tensor] = {}
    unclaimed, unmatched = dict(narrow), []
    for stray in strays:
        name = next((n for n, weight in unclaimed.items() if _rounds_to(stray, weight)), None)
        if name is None:
            unmatched.append(stray)
        else:
            masters[name] = stray
            del unclaimed[name]
    if [stray.shape for stray in unmatched] == [weight.shape for weight in unclaimed.values()]:
        masters |= dict(zip(unclaimed, unmatched, strict=True))
    position = {id(stray): index for index, stray in enumerate(strays)}
    return dict(sorted(masters.items(), key=lambda item: position[id(item[1])]))


def settle_ties(
    guessed: Mapping[str, torch.Tensor], narrow: Mapping[str, torch.Tensor], order: Sequence[str]
) -> dict[str, torch.Tensor]:
    """Name the masters for a restore, when their values say less: new weights are often equal.

    `guessed` is in the live optimizer's order. `order` is the one to expect, and is believed if
    no master contradicts it.
    """
    candidates = [
        [name for name, weight in narrow.items() if _rounds_to(master, weight)]
        or [name for name, weight in narrow.items() if weight.shape == master.shape]
        for master in guessed.values()
    ]
    tied = next((names for names in candidates if len(names) > 1), None)
    if tied is None:
        return dict(guessed)
    order = [name for name in order if name in narrow]
    if len(order) != len(guessed) or not all(map(list.__contains__, candidates, order)):
        raise RefusedError(
            f"neither values nor order tell the master copies of {quote_names(tied)} apart; pass a dict "
            "from weight names to masters, under any keyword. Nothing was changed."
        )
    return dict(zip(order, guessed.values(), strict=True))


def _rounds_to(master: torch.Tensor, weight: torch.Tensor) -> bool:
    if master.shape != weight.shape or master.element_size() <= weight.element_size():
        return False
    # The first few values rule out most pairs, at no cost.
    corner = (slice(4),) * master.ndim
    return all(
        torch.equal(a.detach().to(b.device, b.dtype), b.detach())
        for a, b in ((master[corner], weight[corner]), (master, weight))
    )
