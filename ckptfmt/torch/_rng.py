"""Random generators. Their states are lists and tensors, which `weights_only=True` accepts."""

import random
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from ckptfmt._model.errors import warn
from ckptfmt._model.tree import rebuild

# How to read a state, and how to set it.
Accessors = tuple[Callable[[], Any], Callable[[Any], object]]


def accessors(value: Any) -> Accessors | None:
    """For a generator of Python's, NumPy's or torch's; None for anything else."""
    if isinstance(value, torch.Generator):
        return value.get_state, value.set_state
    if isinstance(value, random.Random):
        return value.getstate, value.setstate
    if isinstance(value, np.random.RandomState):
        return lambda: _listed(value.get_state(legacy=False)), value.set_state
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return lambda: _listed(bits.state), lambda state: setattr(bits, "state", state)
    return None


def _listed(state: Any) -> Any:
    return rebuild(state, (), lambda v: v.tolist() if isinstance(v, np.ndarray) else v)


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
