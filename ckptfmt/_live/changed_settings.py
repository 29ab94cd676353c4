"""Wording the settings that a user has changed since the save, so that none goes back unseen."""

import math
from collections.abc import Sequence
from typing import Any

from ckptfmt._model.compare import differences, same
from ckptfmt._model.errors import warn
from ckptfmt._model.findings import Caution, Finding, Remedy
from ckptfmt._model.options import option
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.tree import path_text

# Where a save has the settings that its optimizers were built with.
BUILT_WITH = "built_with"

_MOST_SHOWN = 6
_LONGEST_VALUE = 60
_REMEDIES = (
    Remedy("goes on with yours", (option("hyperparameters", "keep"),)),
    Remedy("takes the saved ones in silence", (option("hyperparameters", "restore"),)),
)


def put_back(holder: str, changes: Sequence[str]) -> list[Finding]:
    """Return the warning that a restore undoes these changes, if there are any."""
    return [Caution(_reason(holder, changes), _REMEDIES)] if changes else []


def warn_from_callback(holder: str, changes: Sequence[str]) -> None:
    """Warn that a trainer has undone these changes, if there are any."""
    if changes:
        warn(f"{_reason(holder, changes)}. On the callback, {'; '.join(map(str, _REMEDIES))}")


def _reason(holder: str, changes: Sequence[str]) -> str:
    return f"{holder} goes back to its saved settings: {listed(changes)}"


def listed(changes: Sequence[str]) -> str:
    """Join the first few distinct changes, for a message."""
    distinct = list(dict.fromkeys(changes))
    more = f", and {len(distinct) - _MOST_SHOWN} more" if len(distinct) > _MOST_SHOWN else ""
    return ", ".join(distinct[:_MOST_SHOWN]) + more


def between(present: Any, saved: Any, *path: str) -> list[str]:
    """Describe where two trees of settings differ. Their private fields don't count."""
    return [
        change(path_text(where) or "its value", new, old)
        for where, new, old in differences(present, saved, path)
        if not any(str(key).startswith("_") for key in where) and differ(new, old)
    ]


def change(name: str, present: Any, saved: Any) -> str:
    """Describe one setting that differs from the saved one."""
    return f"{name} was {_shown(saved)} and is {_shown(present)} here"


def _shown(setting: Any) -> str:
    value = _unboxed(setting)
    return f"{value:.7g}" if isinstance(value, float) else repr(value)[:_LONGEST_VALUE]


def differ(first: Any, second: Any) -> bool:
    """Tell whether two settings differ by more than a rounding to single precision."""
    values, others = leaves(first), leaves(second)
    return len(values) != len(others) or not all(map(_agree, values, others))


def _agree(first: Any, second: Any) -> bool:
    if not (isinstance(first, int | float) and isinstance(second, int | float)):
        return same(first, second)
    are_integers = isinstance(first, int) and isinstance(second, int)
    return first == second or (not are_integers and math.isclose(first, second, rel_tol=1e-7))


def leaves(setting: Any) -> list[Any]:
    """Return the values that a setting is made of, with numbers in place of tensors of one."""
    if isinstance(setting, list | tuple):
        return [leaf for item in setting for leaf in leaves(item)]
    return [_unboxed(setting)]


def _unboxed(value: Any) -> Any:
    """Return the number in any framework's array of one element, and other values as they are."""
    if not hasattr(value, "shape") or math.prod(value.shape) != 1:
        return value
    return (value.numpy() if isinstance(value, Tensor) else value).item()
