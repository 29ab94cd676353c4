"""What a slot means, whatever a framework calls it."""

from enum import StrEnum

from ckptfmt._model.optimizer import Optimizer


class Role(StrEnum):
    STEP = "step"
    MOMENTUM = "momentum"
    FIRST_MOMENT = "first_moment"
    SECOND_MOMENT = "second_moment"
    MAX_SECOND_MOMENT = "max_second_moment"
    INFINITY_NORM = "infinity_norm"
    SQUARED_SUM = "squared_sum"
    SQUARED_UPDATE = "squared_update"
    MOMENTUM_PRODUCT = "momentum_product"
    ROW_FACTOR = "row_factor"
    COLUMN_FACTOR = "column_factor"
    AVERAGE = "average"
    MASTER = "master"
    GRADIENT = "gradient"


# Averaged weights are the slots of an optimizer with this algorithm.
AVERAGING = "average"


def role_of(optimizer: Optimizer, slot: str) -> str | None:
    return optimizer.roles.get(slot, Role.STEP if slot == "step" else None)
