"""How far apart the next step of two rules can be, where they differ in their epsilon.

Each steps by rate * N / (root + e), where e is what its epsilon amounts to. The steps then differ
by rate * (|N| / (root + e_source)) * (|e_source - e_target| / (root + e_target)). The checkpoint
gives the least that the root can become, and with that a bound on both factors that holds
whatever the next gradient is.
"""

from collections.abc import Mapping

import numpy as np

from ckptfmt._model.dtypes import Array
from ckptfmt._model.roles import Role
from ckptfmt._model.statistics import runs
from ckptfmt._model.tensor import Tensor
from ckptfmt._optimizers.update_rule import UpdateRule


def next_step_error(
    source: UpdateRule, target: UpdateRule, slots: Mapping[str, Tensor], step: int
) -> float:
    """The most by which a weight can differ, per unit of the rate. `slots` is by role."""
    worst = 0.0
    for parts in zip(*map(runs, slots.values()), strict=True):
        own = {role: np.abs(part).astype(float) for role, part in zip(slots, parts, strict=True)}
        with np.errstate(all="ignore"):
            worst = max(worst, float(np.nan_to_num(_bound(source, target, own, step + 1)).max()))
    return worst


def _bound(source: UpdateRule, target: UpdateRule, slots: Mapping[str, Array], t: int) -> Array:
    beta1, beta2 = source.beta1, source.beta2
    correction = (1 - beta2**t) ** 0.5 if source.algorithm == "adam" else 1.0
    # |N| is at most `kept`, which the next gradient has no part in, plus `gain` times the root.
    kept: Array | float = 0.0
    if source.algorithm == "adagrad":
        floor, gain = np.sqrt(slots[Role.SQUARED_SUM]), 1.0
    elif source.algorithm == "rmsprop":
        kept = slots.get(Role.FIRST_MOMENT, 0.0)
        floor = np.sqrt(beta2 * np.maximum(slots[Role.SECOND_MOMENT] - kept**2, 0))
        gain = ((1 - beta2) * (beta2 if source.centered else 1)) ** -0.5
    elif source.algorithm == "adamax":
        inside = source.epsilon * (source.epsilon_place == "inside the maximum")
        floor = beta2 * np.maximum(slots[Role.INFINITY_NORM] - inside, 0)
        kept, gain = beta1 * slots[Role.FIRST_MOMENT] / (1 - beta1**t), (1 - beta1) / (1 - beta1**t)
    else:
        square = np.maximum(beta2 * slots[Role.SECOND_MOMENT], slots.get(Role.MAX_SECOND_MOMENT, 0))
        floor = np.sqrt(square) / correction
        kept = beta1 * slots[Role.FIRST_MOMENT] / (1 - beta1**t)
        gain = (1 - beta1) / (1 - beta1**t) * correction / (1 - beta2) ** 0.5
    (least, most), (its_least, its_most) = (
        _amount(own, floor, correction) for own in (source, target)
    )
    gap = np.maximum(most - its_least, its_most - least)
    return np.asarray(
        (kept / _denominator(source, floor, least) + gain)
        * gap
        / _denominator(target, floor, its_least)
    )


def _amount(
    rule: UpdateRule, floor: Array, correction: float
) -> tuple[Array | float, Array | float]:
    """The least and the most that epsilon adds to a root of at least `floor`."""
    if rule.epsilon_place == "inside the root":
        return 0.0, rule.epsilon / (np.sqrt(floor**2 + rule.epsilon) + floor)
    if rule.epsilon_place == "inside the maximum":
        return rule.beta2 * rule.epsilon, rule.epsilon
    amount = rule.epsilon / (
        correction if rule.epsilon_place == "before the bias correction" else 1
    )
    return amount, amount


def _denominator(rule: UpdateRule, floor: Array, least: Array | float) -> Array:
    is_inside = rule.epsilon_place == "inside the root"
    return np.asarray(np.sqrt(floor**2 + rule.epsilon) if is_inside else floor + least)
