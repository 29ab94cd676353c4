"""Giving names to the optimized tensors that are in no module."""

from collections.abc import Mapping, Sequence

import torch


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
    return masters


def _rounds_to(master: torch.Tensor, weight: torch.Tensor) -> bool:
    if master.shape != weight.shape or master.element_size() <= weight.element_size():
        return False
    return torch.equal(master.detach().to(weight.device, weight.dtype), weight.detach())
