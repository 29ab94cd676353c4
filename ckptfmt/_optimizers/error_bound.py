"""How far apart the next step of two rules can be, where they differ in their epsilon.

Each steps by rate * N / (root + e), where e is what its epsilon amounts to. The steps then differ
by rate * (|N| / (root + e_source)) * (|e_source - e_target| / (root + e_target)). The checkpoint
gives the least that the root can become, and with that a bound on both factors that holds
whatever the next gradient is.
"""

from collections.abc import Mapping

import numpy as np

from ckptfmt._frameworks.algorithms import Algorithm, StepBounds
from ckptfmt._frameworks.forms import Impossible, UpdateRule
from ckptfmt._model.dtypes import Array
from ckptfmt._model.roles import Role
from ckptfmt._model.statistics import runs
from ckptfmt._model.tensor import Tensor


def next_step_error(
    algorithm: Algorithm,
    source: UpdateRule,
    target: UpdateRule,
    slots: Mapping[Role, Tensor],
    step: int,
) -> float:
    """Return the most by which the weight that has these slots can differ, per unit of the rate."""
    if algorithm.step_bounds is None:
        raise Impossible("the two put epsilon in different places, to no known bound")
    worst = 0.0
    for parts in zip(*map(runs, slots.values()), strict=True):
        values = {role: np.abs(part).astype(float) for role, part in zip(slots, parts, strict=True)}
        with np.errstate(all="ignore"):
            errors = _errors(source, target, algorithm.step_bounds(source, values, step + 1))
            worst = max(worst, float(np.nan_to_num(errors).max()))
    return worst


def _errors(source: UpdateRule, target: UpdateRule, bounds: StepBounds) -> Array:
    """Return the bound for each element."""
    source_least, source_most = _epsilon_range(source, bounds)
    target_least, target_most = _epsilon_range(target, bounds)
    gap = np.maximum(source_most - target_least, target_most - source_least)
    source_step = bounds.kept / _least_denominator(source, bounds) + bounds.gain
    return np.asarray(source_step * gap / _least_denominator(target, bounds))


def _epsilon_range(rule: UpdateRule, bounds: StepBounds) -> tuple[float, Array | float]:
    """Return the least and the most that epsilon adds to the root."""
    epsilon = rule.setting("epsilon")
    match rule.epsilon_place:
        case "inside the root":
            return 0.0, epsilon / (np.sqrt(bounds.floor**2 + epsilon) + bounds.floor)
        case "inside the maximum":
            return rule.setting("beta2") * epsilon, epsilon
        case "before the bias correction":
            return epsilon / bounds.correction, epsilon / bounds.correction
    return epsilon, epsilon


def _least_denominator(rule: UpdateRule, bounds: StepBounds) -> Array:
    if rule.epsilon_place == "inside the root":
        return np.asarray(np.sqrt(bounds.floor**2 + rule.setting("epsilon")))
    least, _ = _epsilon_range(rule, bounds)
    return bounds.floor + least
