"""Random generators. Their states are lists and tensors, which `weights_only=True` accepts."""

from collections.abc import Mapping
from typing import Any

import torch

from ckptfmt._live import generators
from ckptfmt._live.generators import Accessors
from ckptfmt._model.errors import warn


def accessors(value: Any) -> Accessors | None:
    """For a generator of Python's, NumPy's or torch's; None for anything else."""
    if isinstance(value, torch.Generator):
        return value.get_state, value.set_state
    return generators.accessors(value)


def global_state() -> dict[str, Any]:
    state = {**generators.global_state(), "torch": torch.get_rng_state()}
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
    generators.set_global_state(state)
    if "torch" in state:  # Another framework's run has none.
        torch.set_rng_state(state["torch"])
    saved, present = state.get("cuda", []), torch.cuda.device_count()
    if saved and len(saved) != present:
        warn(f"the run had {len(saved)} CUDA devices and now has {present}, so it won't be exact")
    for device, own in enumerate(saved[:present]):
        torch.cuda.init()  # type: ignore[no-untyped-call]  # Or a pending seed would follow this.
        torch.cuda.set_rng_state(own, device)
    if "mps" in state and torch.backends.mps.is_available():
        torch.mps.set_rng_state(state["mps"])
