"""Which half-precision weight each of an optimizer's master copies belongs to."""

from collections.abc import Mapping, Sequence

import torch

from ckptfmt._model.errors import RefusedError, quote_names


def find_masters(
    candidates: Sequence[torch.Tensor], narrow: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Return weight name → master copy, in the order of the candidates.

    A master rounds to its weight. Where several do, or none, their order decides.

    Args:
        candidates: the optimized tensors that are in no module.
        narrow: the half-precision weights that are in no optimizer.
    """
    masters: dict[str, torch.Tensor] = {}
    unclaimed, unmatched = dict(narrow), []
    for candidate in candidates:
        name = next((n for n, weight in unclaimed.items() if _rounds_to(candidate, weight)), None)
        if name is None:
            unmatched.append(candidate)
        else:
            masters[name] = candidate
            del unclaimed[name]
    if [master.shape for master in unmatched] == [weight.shape for weight in unclaimed.values()]:
        masters.update(zip(unclaimed, unmatched, strict=True))
    position = {id(candidate): index for index, candidate in enumerate(candidates)}
    return dict(sorted(masters.items(), key=lambda item: position[id(item[1])]))


def settle_ties(
    guessed: Mapping[str, torch.Tensor], narrow: Mapping[str, torch.Tensor], order: Sequence[str]
) -> dict[str, torch.Tensor]:
    """Name the masters for a restore, when their values say less: new weights are often equal.

    `guessed` is in the live optimizer's order. `order` is the one to expect, and is believed if
    no master contradicts it.
    """
    possible = [_possible_weights(master, narrow) for master in guessed.values()]
    tied = next((names for names in possible if len(names) > 1), None)
    if tied is None:
        return dict(guessed)
    order = [name for name in order if name in narrow]
    is_contradicted = any(name not in names for name, names in zip(order, possible, strict=False))
    if len(order) != len(guessed) or is_contradicted:
        raise RefusedError(
            f"neither values nor order tell the master copies of {quote_names(tied)} apart; pass a "
            "dict from weight names to masters, under any keyword. Nothing was changed."
        )
    return dict(zip(order, guessed.values(), strict=True))


def _possible_weights(master: torch.Tensor, narrow: Mapping[str, torch.Tensor]) -> list[str]:
    """Return the weights that a master rounds to or, if there is none, those of its shape."""
    if names := [name for name, weight in narrow.items() if _rounds_to(master, weight)]:
        return names
    return [name for name, weight in narrow.items() if weight.shape == master.shape]


def _rounds_to(master: torch.Tensor, weight: torch.Tensor) -> bool:
    if master.shape != weight.shape or master.element_size() <= weight.element_size():
        return False
    # The first few values rule out most pairs, at no cost.
    corner = (slice(4),) * master.ndim
    if not _is_equal_when_cast(master[corner], weight[corner]):
        return False
    return _is_equal_when_cast(master, weight)


def _is_equal_when_cast(master: torch.Tensor, weight: torch.Tensor) -> bool:
    return torch.equal(master.detach().to(weight.device, weight.dtype), weight.detach())
