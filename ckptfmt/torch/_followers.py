"""Finding, by their values, the frozen weights that follow others, as a momentum encoder does.

No optimizer holds such a copy, and it may have any name. But it resembles the weight that it
follows, while two layers of the same shape have next to nothing in common.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch

from ckptfmt.torch import _sharding

_SAMPLE_SIZE = 1024
_LEAST_SAMPLE = 4
# By how many standard deviations a resemblance must beat that of unrelated weights.
_DEVIATIONS = 5


def followers(frozen: Mapping[str, torch.Tensor], trained: Iterable[torch.Tensor]) -> set[str]:
    """Return the names of the frozen weights that may be moving copies of others."""
    frozen = {name: weight for name, weight in frozen.items() if _is_plain(weight)}
    found = _resembling(frozen, filter(_is_plain, trained))
    if not found:
        return found
    # A bias may have too few values to tell, and costs little to store.
    found |= {name for name, weight in frozen.items() if weight.numel() <= _SAMPLE_SIZE}
    # The average of a weight that never changes still drifts from it, by rounding.
    return found | _resembling(frozen, frozen.values())


def _resembling(weights: Mapping[str, torch.Tensor], others: Iterable[torch.Tensor]) -> set[str]:
    """Return the weights that are much like one of the others, and not the same as it."""
    shapes = {weight.shape for weight in weights.values()}
    samples = defaultdict(list)
    for other in others:
        if other.shape in shapes:
            samples[other.shape].append(_sample(other))
    return {
        name
        for name, weight in weights.items()
        if weight.shape in samples and _resembles(_sample(weight), samples[weight.shape])
    }


def _is_plain(weight: torch.Tensor) -> bool:
    part = _sharding.local(weight).detach()
    return type(part) is torch.Tensor and part.is_floating_point() and not part.is_meta


def _sample(weight: torch.Tensor) -> torch.Tensor:
    values = _sharding.local(weight).detach().flatten()
    # An odd stride seldom keeps to one column.
    return values[:: values.numel() // _SAMPLE_SIZE | 1][:_SAMPLE_SIZE].cpu().double()


def _resembles(sample: torch.Tensor, samples: list[torch.Tensor]) -> bool:
    samples = [other for other in samples if len(other) == len(sample)]  # Shards may be uneven.
    if len(sample) < _LEAST_SAMPLE or not samples:
        return False
    others = torch.stack(samples)
    cosines = others @ sample / (others.norm(dim=1) * sample.norm())
    are_alike = cosines > math.tanh(_DEVIATIONS / math.sqrt(len(sample)))
    return bool((are_alike & (others != sample).any(dim=1)).any())
