"""Which rows of a table a folded lookup took, when the table has been trained on since."""

import numpy as np

from ckptfmt._match.graph.values import without_repeats
from ckptfmt._match.recipes import Recipe, Weights
from ckptfmt._model.arithmetic import widened
from ckptfmt._model.graph import Place
from ckptfmt._rules.steps import Broadcast, Reshape, Slice

_CLEARLY_NEARER = 0.6
_MOST_ROWS = 20_000


def nearest_rows(place: Place, weights: Weights) -> Recipe | None:
    """The exporter names the table. The rows must be consecutive, and clearly the nearest."""
    table = weights.get(place.folded_from[0]) if len(place.folded_from) == 1 else None
    shape = place.tensor.shape
    if table is None or table.ndim != 2 or len(shape) < 3 or table.shape[1] != shape[-1]:
        return None
    core = without_repeats(place.tensor.numpy())
    rows, offered = widened(core).reshape(-1, core.shape[-1]), widened(table.numpy())
    starts = len(offered) - len(rows) + 1
    if not 1 < starts <= _MOST_ROWS:
        return None
    probe = rows[:16]
    distances = [np.square(offered[at : at + len(probe)] - probe).sum() for at in range(starts)]
    best, second = map(int, np.argsort(distances)[:2])
    if not distances[best] < _CLEARLY_NEARER * distances[second]:
        return None
    steps = (
        Slice(best, best + len(rows)),
        Reshape(core.shape),
        *[Broadcast(shape)] * (core.shape != shape),
    )
    recipe = Recipe(place.folded_from, steps, "the exporter's metadata, and the nearest rows")
    return recipe.fitted(weights, place.tensor)
