"""What a slot means, whatever a framework calls it."""

import re
from enum import StrEnum

from ckptfmt._model.optimizer import Optimizer


class Role(StrEnum):
    """The roles that section 5.2 of the spec defines."""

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
    MASTER_GRADIENT = "master_gradient"


FACTORS = {Role.ROW_FACTOR, Role.COLUMN_FACTOR}
# Slots with a value for each of their weight's.
ELEMENTWISE = set(Role) - FACTORS - {Role.STEP, Role.MOMENTUM_PRODUCT}
# Slots that exist only between a backward pass and the next update.
PENDING = (Role.GRADIENT, Role.MASTER_GRADIENT)

# Averaged weights are the slots of an optimizer with this algorithm.
AVERAGING = "average"


def is_average_name(name: str) -> bool:
    """Tell whether a copy of a model that goes by this name is taken to be its average."""
    return bool(re.search(r"(?i)(^|[_/.])(ema|swa|avg|averaged?)([_/.]|$)", name))


def role_of(optimizer: Optimizer, slot: str) -> str | None:
    """Return what a slot means, if that is known."""
    return optimizer.roles.get(slot, Role.STEP if slot == "step" else None)
