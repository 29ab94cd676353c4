"""Python's and NumPy's random generators. Their states hold lists, and no arrays."""

import random
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

# Where a checkpoint's state has the global generators.
GLOBAL_RNG = "global_rng"

# How to read a state, and how to set it.
Accessors = tuple[Callable[[], Any], Callable[[Any], object]]


def accessors(value: Any) -> Accessors | None:
    """For a generator of Python's or NumPy's; None for anything else."""
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return value.getstate, value.setstate
    if isinstance(value, np.random.RandomState):
        return lambda: _listed(value.get_state(legacy=False)), value.set_state
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return lambda: _listed(bits.state), lambda state: setattr(bits, "state", state)
    return None


def _listed(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _listed(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def global_state() -> dict[str, Any]:
    return {"python": random.getstate(), "numpy": _listed(np.random.get_state(legacy=False))}


def set_global_state(state: Mapping[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
