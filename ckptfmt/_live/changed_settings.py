"""Wording the settings that a user has changed since the save, so that none goes back unseen."""

import math
from collections.abc import Sequence
from typing import Any

from ckptfmt._model.findings import Caution, Remedy
from ckptfmt._model.options import option

# Where a save has the settings that its optimizers were built with.
BUILT_WITH = "built_with"

_MOST_SHOWN = 6
_REMEDIES = (
    Remedy("goes on with yours", (option("hyperparameters", "keep"),)),
    Remedy("takes the saved ones in silence", (option("hyperparameters", "restore"),)),
)


def put_back(holder: str, changes: Sequence[str]) -> Caution:
    """Return the warning that a restore undoes these changes."""
    return Caution(f"{holder} goes back to its saved settings: {listed(changes)}", _REMEDIES)


def listed(changes: Sequence[str]) -> str:
    """Join the first few distinct changes, for a message."""
    distinct = list(dict.fromkeys(changes))
    more = f", and {len(distinct) - _MOST_SHOWN} more" if len(distinct) > _MOST_SHOWN else ""
    return ", ".join(distinct[:_MOST_SHOWN]) + more


def change(name: str, present: Any, saved: Any) -> str:
    """Describe one setting that differs from the saved one."""
    old, new = (f"{value:.7g}" if isinstance(value, float) else value for value in (saved, present))
    return f"{name} was {old} and is {new} here"


def differ(first: Any, second: Any) -> bool:
    """Tell whether two plain settings differ by more than a rounding to single precision."""
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) != len(second) or any(map(differ, first, second))
    if isinstance(first, float) and isinstance(second, float):
        return not math.isclose(first, second, rel_tol=1e-7)
    return bool(first != second)
