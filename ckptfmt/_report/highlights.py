"""What a report leads with: where values first turned non-finite, and what changed most."""

from dataclasses import dataclass

import numpy as np

from ckptfmt._checks.movement import PARTS
from ckptfmt._model.dtypes import Array
from ckptfmt._report.saves import Planned
from ckptfmt._report.survey import CHANGE, TURNED, Survey


@dataclass(frozen=True)
class NonFinite:
    """The first save in which values turned NaN or infinite.

    Attributes:
        save: its position among the report's saves.
        tensor: where it most likely began: of those that turned, the one that had changed most.
        others: how many more tensors turned in that save.
    """

    save: int
    step: int | None
    tensor: str
    others: int


@dataclass(frozen=True)
class LargestChange:
    """The weight with the largest relative change from one save to the next, which is `save`."""

    save: int
    step: int | None
    tensor: str
    relative: float


def ranking(survey: Survey) -> Array:
    """Return the rows' indexes: the earliest to turn non-finite first, then by largest change."""
    turned = survey.column(TURNED) > 0
    when = np.where(turned.any(axis=0), turned.argmax(axis=0), len(turned))
    parts = np.array([PARTS.index(row.part) for row in survey.rows], int)
    return np.lexsort((-_early_changes(survey).max(axis=0), parts, when))


def first_non_finite(survey: Survey, saves: list[Planned]) -> NonFinite | None:
    turned = survey.column(TURNED) > 0
    if not turned.any():
        return None
    save = int(turned.any(axis=1).argmax())
    name = survey.rows[ranking(survey)[0]].name
    return NonFinite(save, saves[save].step, name, int(turned[save].sum()) - 1)


def largest_change(survey: Survey, saves: list[Planned]) -> LargestChange | None:
    is_weight = np.array([row.part == "weight" for row in survey.rows], bool)
    changes = np.where(is_weight, _early_changes(survey), 0.0)
    if not changes.any():
        return None
    save, index = map(int, np.unravel_index(changes.argmax(), changes.shape))
    name = survey.rows[index].name
    return LargestChange(save, saves[save].step, name, float(changes[save, index]))


def _early_changes(survey: Survey) -> Array:
    """Return the changes by save and row, with zero where there is none.

    Once a weight is not finite it wrecks all the others, which tells nothing about the cause. So
    the changes in later saves count as zero too.
    """
    changes = np.nan_to_num(survey.column(CHANGE))
    is_weight = np.array([row.part == "weight" for row in survey.rows], bool)
    turned = survey.column(TURNED)[:, is_weight] > 0
    # What the first save has was not seen to turn, and may always have been so.
    wrecked = [save for save in range(1, len(turned)) if turned[save].any()]
    if wrecked:
        changes[wrecked[0] + 1 :] = 0
    return changes
