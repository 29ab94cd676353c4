"""The settings of the session that saved a file, as far as the user supplies them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from ckptfmt._model.errors import UsageError, quote_names
from ckptfmt._model.optimizer import Group, Optimizer
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.variant import UNEXPLAINED
from ckptfmt._storage.assumptions import Assumptions
from ckptfmt.converters.onnx.popart.algorithms import ALGORITHMS, NUMBERED, Algorithm
from ckptfmt.converters.onnx.popart.arithmetic import ADVANCING, saved_loss_scale
from ckptfmt.converters.onnx.popart.names import ADVANCED, STEP, has_nesterov


def completed(optimizer: Optimizer, assumed: Assumptions) -> Optimizer:
    """Stored state with what is assumed of it, and with the list of what still must be.

    What a manifest has recorded goes before an assumption, which may be meant for another file.
    """
    kinds = {
        slot
        for own in optimizer.slots.values()
        for slot, value in own.items()
        if slot in (*NUMBERED, STEP) and isinstance(value, Tensor)
    }
    name = _algorithm(optimizer, kinds, assumed)
    if name is None:
        return replace(optimizer, variant={**optimizer.variant, UNEXPLAINED: ["algorithm"]})
    algorithm = ALGORITHMS[name]
    groups = _groups(optimizer, algorithm, _evident(optimizer, name, kinds), assumed)
    uses_momentum = any(algorithm.slots[k].name == "momentum_buffer" for k in kinds - {STEP})
    needed = ADVANCING if ADVANCED in kinds else ("momentum",) * uses_momentum
    lacking = [key for key in needed if any(key not in g.hyperparameters for g in groups)]
    variant = {**algorithm.facts, **optimizer.variant}
    if algorithm.scaling:
        scale = _scale(optimizer, algorithm.scaling, assumed)
        if isinstance(scale, str):
            lacking.append(scale)
        else:
            variant[algorithm.scaling] = scale
    variant[UNEXPLAINED] = lacking
    return replace(optimizer, algorithm=name, groups=groups, variant=variant)


def _algorithm(optimizer: Optimizer, kinds: set[str], assumed: Assumptions) -> str | None:
    given = assumed.get("algorithm")
    if optimizer.algorithm in ALGORITHMS:
        return optimizer.algorithm
    if given is None:
        return "sgd" if kinds == {ADVANCED} else None
    fitting = [name for name, algorithm in ALGORITHMS.items() if algorithm.fits(kinds)]
    if str(given).lower() not in fitting:
        raise UsageError(
            f"--assume algorithm={given} doesn't go with the slots {quote_names(sorted(kinds))}; "
            f"they fit {quote_names(fitting, 20) or 'no algorithm of PopART'}"
        )
    return str(given).lower()


def _evident(optimizer: Optimizer, algorithm: str, kinds: set[str]) -> dict[str, Any]:
    """The hyperparameters that show in which slots there are."""
    if ADVANCED in kinds:
        return {"nesterov": has_nesterov(optimizer)}
    if algorithm.startswith("rmsprop"):
        return {"centered": "Accl2" in kinds} | ({} if "Accl3" in kinds else {"momentum": 0.0})
    return {}


def _groups(
    optimizer: Optimizer, algorithm: Algorithm, evident: dict[str, Any], assumed: Assumptions
) -> list[Group]:
    """Each group, split where its parameters are assumed to differ."""
    keys = ("lr", *algorithm.hyperparameters, "weight_decay")
    given = {key: _per_parameter(key, assumed.get(key), optimizer.parameters) for key in keys}
    groups = []
    for group in optimizer.groups:
        alike: dict[tuple[tuple[str, float], ...], list[str]] = {}
        for name in group.parameters:
            own = tuple((key, values[name]) for key, values in given.items() if name in values)
            alike.setdefault(own, []).append(name)
        for own, names in alike.items():
            settings = {**_with_betas(dict(own)), **evident, **group.hyperparameters}
            groups.append(Group(names, settings))
    return groups


def _with_betas(settings: dict[str, Any]) -> dict[str, Any]:
    betas = tuple(settings.pop(key) for key in ("beta1", "beta2") if key in settings)
    if len(betas) == 1:
        raise UsageError("--assume takes beta1 and beta2 together")
    return settings | ({"betas": betas} if betas else {})


def _per_parameter(key: str, given: Any, parameters: Sequence[str]) -> dict[str, float]:
    """`given` is a number, or a list such as "0.01,*.bias:0", in which the last match holds."""
    values: dict[str, float] = {}
    for item in () if given is None else str(given).split(","):
        pattern, _, text = item.strip().rpartition(":")
        names = [n for n in parameters if not pattern or n == pattern or fnmatchcase(n, pattern)]
        if pattern and not names:
            raise UsageError(
                f"in --assume {key}, {pattern!r} matches none of {quote_names(parameters)}"
            )
        values |= dict.fromkeys(names, _finite(key, text))
    return values


def _scale(optimizer: Optimizer, key: str, assumed: Assumptions) -> float | str:
    """The factor in the stored slots, or else the key that would have to be assumed."""
    # Loss scaling is undone before it reaches the slots, except by an option of Adam's.
    assumed.get("loss_scaling")  # So it may always be given.
    given = assumed.get(key)
    is_scaled = assumed.flag("scaled_state") if key == "loss_scaling" else True
    if known := saved_loss_scale(optimizer) or optimizer.variant.get(key):
        return float(known)
    if not is_scaled:
        return "scaled_state" if is_scaled is None else 1.0
    if given is not None and _finite(key, given) <= 0:
        raise UsageError(f"--assume {key} must be above 0")
    return key if given is None else float(given)


def _finite(key: str, text: Any) -> float:
    value = Assumptions({key: text}).number(key)
    if value is None or not math.isfinite(value):
        raise UsageError(f"--assume {key} must be finite")
    return value
