"""Working out which weight each of an optimizer's positions belongs to.

Each group is taken to list its parameters in the order of the model's weights, and no weight
to be in two groups. Every assignment that fits the shapes is considered, and a position gets
a name only if all of them agree.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import chain, permutations

from ckptfmt._model.strides import Shape

# The name is None for a tensor that may be trained, but is no weight.
Candidate = tuple[str | None, Shape]
# How far each group has got.
Progress = tuple[int, ...]

# The progress before a weight, the group that takes it if any does, and the progress after.
Move = tuple[Progress, int | None, Progress]

# Past these, so many partial assignments fit that a unique one is not worth looking for.
_MOST_MODELS = 5
_MOST_STEPS = 300_000
_STEPS_PER_WEIGHT = 20


def possible_owners(
    groups: Sequence[Sequence[Shape | None]], models: Sequence[Sequence[Candidate]]
) -> list[set[str | None]]:
    """Return, for each position, the weights that it may belong to.

    A shape of None fits any weight. The sets are empty if nothing fits, or too much to tell.
    """
    owners: list[set[str | None]] = [set() for group in groups for _ in group]
    if len(models) > _MOST_MODELS:
        return owners
    # The order of several models in a file says nothing of their order in the optimizer.
    for order in permutations(models):
        links = _Search(groups, list(chain(*order))).links()
        if links is None:
            return [set() for _ in owners]
        for position, name in links:
            owners[position].add(name)
    return owners


class _Search:
    """A walk over the weights, which gives each to the next position of some group, or to none."""

    def __init__(self, groups: Sequence[Sequence[Shape | None]], weights: list[Candidate]) -> None:
        self._groups, self._weights = groups, weights
        self._goal = tuple(map(len, groups))
        self._total = sum(self._goal)
        # shape → group → the positions that need it
        self._needs: dict[Shape | None, dict[int, list[int]]] = defaultdict(dict)
        for group, shapes in enumerate(groups):
            for position, shape in enumerate(shapes):
                self._needs[shape].setdefault(group, []).append(position)

    def links(self) -> set[tuple[int, str | None]] | None:
        """Return each position and weight that are paired in some complete assignment.

        The result is None if there are too many assignments to look at.
        """
        shapes_left = Counter(shape for _, shape in self._weights)
        reached: set[Progress] = {(0,) * len(self._groups)}
        layers: list[list[Move]] = []
        budget = _MOST_STEPS + _STEPS_PER_WEIGHT * len(self._weights)
        for index, (_, shape) in enumerate(self._weights):
            shapes_left[shape] -= 1
            layer = []
            for before in reached:
                for group, after in self._moves(before, shape):
                    budget -= 1 + len(after) // 8
                    can_finish = self._total - sum(after) < len(self._weights) - index
                    if can_finish and self._still_needed(after, shape) <= shapes_left[shape]:
                        layer.append((before, group, after))
                if budget < 0:
                    return None
            layers.append(layer)
            reached = {after for _, _, after in layer}
        return self._trace_back(layers, reached & {self._goal})

    def _moves(self, progress: Progress, shape: Shape) -> list[tuple[int | None, Progress]]:
        """Return each group that can take a weight of this shape next, with the progress then."""
        moves: list[tuple[int | None, Progress]] = [(None, progress)]
        for group in self._needs[shape].keys() | self._needs[None].keys():
            at = progress[group]
            if at < self._goal[group] and self._groups[group][at] in (shape, None):
                moves.append((group, (*progress[:group], at + 1, *progress[group + 1 :])))
        return moves

    def _still_needed(self, progress: Progress, shape: Shape) -> int:
        """Count the positions still to come that need a weight of this shape."""
        return sum(
            len(positions) - bisect_left(positions, progress[group])
            for group, positions in self._needs[shape].items()
        )

    def _trace_back(
        self, layers: list[list[Move]], alive: set[Progress]
    ) -> set[tuple[int, str | None]]:
        """Return the positions and weights that are paired on some way to the `alive` ends."""
        starts = [sum(self._goal[:group]) for group in range(len(self._goal))]
        links = set()
        for layer, (name, _) in zip(reversed(layers), reversed(self._weights), strict=True):
            moves = [(before, group) for before, group, after in layer if after in alive]
            for before, group in moves:
                if group is not None:
                    links.add((starts[group] + before[group], name))
            alive = {before for before, _ in moves}
        return links
