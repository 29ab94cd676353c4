"""Python's and NumPy's random generators. Their states hold lists, and no arrays."""

import random
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

# Where a checkpoint's state has the global generators.
GLOBAL_RNG = "global_rng"

# A function that reads an object's state, and one that sets it.
Accessors = tuple[Callable[[], Any], Callable[[Any], object]]


def accessors(value: Any) -> Accessors | None:
    """Return the accessors of a generator of Python's or NumPy's; None for anything else."""
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return value.getstate, value.setstate
    if isinstance(value, np.random.RandomState):
        return lambda: _with_lists(value.get_state(legacy=False)), value.set_state
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return lambda: _with_lists(bits.state), lambda state: setattr(bits, "state", state)
    return None


def global_state() -> dict[str, Any]:
    """Return the state of both global generators."""
    return {"python": random.getstate(), "numpy": _with_lists(np.random.get_state(legacy=False))}


def set_global_state(state: Mapping[str, Any]) -> None:
    """Set both global generators."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])


def _with_lists(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _with_lists(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state
