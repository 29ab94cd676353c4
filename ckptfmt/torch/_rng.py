"""Random generators. Their states are lists and tensors, which `weights_only=True` accepts."""

import random
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from ckptfmt._model.errors import warn

# How to read a state, and how to set it.
Accessors = tuple[Callable[[], Any], Callable[[Any], object]]


def accessors(value: Any) -> Accessors | None:
    """For a generator of Python's, NumPy's or torch's; None for anything else."""
    if isinstance(value, torch.Generator):
        return value.get_state, value.set_state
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
    state = {
        "python": random.getstate(),
        "numpy": _listed(np.random.get_state(legacy=False)),
        "torch": torch.get_rng_state(),
    }
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        state["cuda"] = torch.cuda.get_rng_state_all()
    if torch.backends.mps.is_available():
        state["mps"] = torch.mps.get_rng_state()
    return state


def moved_since(state: Mapping[str, Any]) -> set[str]:
    """The names of the CPU's global generators that are no longer in this state."""
    now = global_state()
    moved = {name for name in ("python", "numpy") if now[name] != state[name]}
    return moved if torch.equal(now["torch"], state["torch"]) else moved | {"torch"}


def set_global_state(state: Mapping[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    saved, present = state.get("cuda", []), torch.cuda.device_count()
    if saved and len(saved) != present:
        warn(f"the run had {len(saved)} CUDA devices and now has {present}, so it won't be exact")
    for device, own in enumerate(saved[:present]):
        torch.cuda.init()  # type: ignore[no-untyped-call]  # Or a pending seed would follow this.
        torch.cuda.set_rng_state(own, device)
    if "mps" in state and torch.backends.mps.is_available():
        torch.mps.set_rng_state(state["mps"])
