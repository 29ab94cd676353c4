"""Finding an optimizer's parameters among weights whose order is only partly known.

Keras lists parameters layer by layer. A file may tell that order for the whole model, or only
within several chains, such as the layers of each class, which could interleave in any way.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from ckptfmt._model.strides import Shape

# Past this, so many partial assignments fit that a unique one is not worth looking for.
_MOST_STEPS = 300_000


class Unit(NamedTuple):
    """Weights that are trained together or not at all, and are then listed side by side."""

    names: tuple[str, ...]
    shapes: tuple[Shape, ...]
    # What the config says, if anything.
    trainable: bool | None = None


Chains = Sequence[Sequence[Unit]]
# How many units of each chain have been taken or passed over.
_Progress = tuple[int, ...]
# The last unit taken, and the trail before it.
_Trail = tuple[Unit, "_Trail"] | None


def owners(shapes: Sequence[Shape], chains: Chains, *, as_configured: bool) -> list[str] | None:
    """The weight for each shape, if only one assignment fits."""
    found = []
    if as_configured:
        found = _assignments(shapes, [[u for u in c if u.trainable is not False] for c in chains])
    # A layer may have been frozen, or thawed, since the optimizer was built.
    found = found or _assignments(shapes, [[u._replace(trainable=None) for u in c] for c in chains])
    return found[0] if len(found) == 1 else None


def _assignments(shapes: Sequence[Shape], chains: Chains) -> list[list[str]]:
    """None, one, or two if there are more than one or too many to tell."""
    chains = [chain for chain in chains if chain]
    before = [[0, *accumulate(len(unit.names) for unit in chain)] for chain in chains]
    spare = sum(sizes[-1] for sizes in before) - len(shapes)
    reached: list[dict[_Progress, list[_Trail]]] = [{} for _ in range(len(shapes) + 1)]
    reached[0][(0,) * len(chains)] = [None]
    steps = 0
    for position, states in enumerate(reached[:-1]):
        for progress, trails in states.items():
            passed = sum(sizes[at] for sizes, at in zip(before, progress, strict=True)) - position
            for index, chain in enumerate(chains):
                for at, unit in _next_units(chain, progress[index], spare - passed):
                    end = position + len(unit.shapes)
                    steps += 1
                    if tuple(shapes[position:end]) == unit.shapes:
                        after = (*progress[:index], at + 1, *progress[index + 1 :])
                        known = reached[end].setdefault(after, [])
                        known += [(unit, trail) for trail in trails][: 2 - len(known)]
                        steps += len(chains)
                if steps > _MOST_STEPS:
                    return [[], []]
    complete = [
        trail
        for progress, trails in reached[-1].items()
        if not any(u.trainable for c, at in zip(chains, progress, strict=True) for u in c[at:])
        for trail in trails
    ]
    return [_names(trail) for trail in complete[:2]]


def _next_units(chain: Sequence[Unit], start: int, spare: int) -> Iterator[tuple[int, Unit]]:
    """Those that can come next, if no more than `spare` weights are passed over."""
    for at in range(start, len(chain)):
        if spare < 0:
            return
        yield at, chain[at]
        if chain[at].trainable:
            return
        spare -= len(chain[at].names)


def _names(trail: _Trail) -> list[str]:
    names: list[str] = []
    while trail is not None:
        unit, trail = trail
        names += reversed(unit.names)
    return names[::-1]
