"""The search for an optimizer's parameters, among weights whose order is only partly known.

Keras lists parameters layer by layer. A file may tell that order for the whole model, or only
within several chains, such as the layers of each class, which could interleave in any way.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from ckptfmt._model.strides import Shape

# Past this, so many partial assignments fit that a unique one is not worth looking for.
_MOST_STEPS = 300_000
# Two assignments show that there is no unique one, so no more are kept.
_AMBIGUOUS = 2


class Unit(NamedTuple):
    """Weights that are trained together or not at all, and are then listed side by side.

    Attributes:
        trainable: what the config says, if anything.
    """

    names: tuple[str, ...]
    shapes: tuple[Shape, ...]
    trainable: bool | None = None


Chains = Sequence[Sequence[Unit]]
# How many units of each chain have been taken or passed over.
_Cursors = tuple[int, ...]
# A partial assignment: the last unit taken, and the trail before it.
_Trail = tuple[Unit, "_Trail"] | None


def owners(shapes: Sequence[Shape], chains: Chains, *, as_configured: bool) -> list[str] | None:
    """Return the weight for each of an optimizer's shapes; None unless just one assignment fits.

    Args:
        as_configured: whether to go by the units' `trainable` first.
    """
    trails: list[_Trail] | None = []
    if as_configured:
        unfrozen = [[unit for unit in chain if unit.trainable is not False] for chain in chains]
        trails = _assignments(shapes, unfrozen)
    if trails == []:  # A layer may have been frozen, or thawed, since the optimizer was built.
        undecided = [[unit._replace(trainable=None) for unit in chain] for chain in chains]
        trails = _assignments(shapes, undecided)
    if trails is None or len(trails) != 1:
        return None
    return _names(trails[0])


def _assignments(shapes: Sequence[Shape], chains: Chains) -> list[_Trail] | None:
    """Return assignments that fit, enough to show if there are several; None on giving up.

    This goes through the shapes from first to last. For each number of shapes that are explained,
    it keeps every state of the chains that explains them, with the ways to get there.
    """
    chains = [chain for chain in chains if chain]
    weights_before = [[0, *accumulate(len(unit.names) for unit in chain)] for chain in chains]
    untrained = sum(counts[-1] for counts in weights_before) - len(shapes)
    reached: list[dict[_Cursors, list[_Trail]]] = [{} for _ in range(len(shapes) + 1)]
    reached[0][(0,) * len(chains)] = [None]
    steps = 0
    for start, states in enumerate(reached[:-1]):
        for cursors, trails in states.items():
            behind = sum(counts[at] for counts, at in zip(weights_before, cursors, strict=True))
            may_pass_over = untrained - (behind - start)
            for index, chain in enumerate(chains):
                for at, unit in _next_units(chain, cursors[index], may_pass_over):
                    steps += 1
                    end = start + len(unit.shapes)
                    if tuple(shapes[start:end]) != unit.shapes:
                        continue
                    steps += len(chains)
                    advanced = (*cursors[:index], at + 1, *cursors[index + 1 :])
                    ways = reached[end].setdefault(advanced, [])
                    ways += [(unit, trail) for trail in trails[: _AMBIGUOUS - len(ways)]]
                if steps > _MOST_STEPS:
                    return None
    return [
        trail
        for cursors, trails in reached[-1].items()
        if not _leaves_out_a_trained_unit(chains, cursors)
        for trail in trails
    ]


def _next_units(
    chain: Sequence[Unit], start: int, may_pass_over: int
) -> Iterator[tuple[int, Unit]]:
    """Yield each unit that can come next, with its index. A trained one is never passed over."""
    for at in range(start, len(chain)):
        if may_pass_over < 0:
            return
        yield at, chain[at]
        if chain[at].trainable:
            return
        may_pass_over -= len(chain[at].names)


def _leaves_out_a_trained_unit(chains: Chains, cursors: _Cursors) -> bool:
    left = (unit for chain, at in zip(chains, cursors, strict=True) for unit in chain[at:])
    return any(unit.trainable for unit in left)


def _names(trail: _Trail) -> list[str]:
    """Return the weights of an assignment, from first to last."""
    units = []
    while trail is not None:
        unit, trail = trail
        units.append(unit)
    return [name for unit in reversed(units) for name in unit.names]
