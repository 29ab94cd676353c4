"""Random generators. Their states are lists and tensors, which `weights_only=True` accepts."""

from collections.abc import Mapping
from typing import Any

import torch

from ckptfmt._live import generators
from ckptfmt._live.generators import Accessors
from ckptfmt._model.errors import warn

# The key of the CPU's generator. Each kind of device has its type for a key, and a list of states.
_CPU = "torch"
# There is only one such device, and its state is stored bare.
_MPS = "mps"
_BUILT_IN_ACCELERATORS = ("cuda", _MPS, "xpu", "mtia", "hpu")


def accessors(value: Any) -> Accessors | None:
    """Return how to get and set a Python, NumPy or torch generator; None for anything else."""
    if isinstance(value, torch.Generator):
        return value.get_state, value.set_state
    return generators.accessors(value)


def cpu_state() -> dict[str, Any]:
    """Return the states of Python's, NumPy's and torch's global generators for the CPU."""
    return {**generators.global_state(), _CPU: torch.get_rng_state()}


def moved_since(state: Mapping[str, Any]) -> set[str]:
    """Return the names of the CPU's global generators that are no longer in this state."""
    now = cpu_state()
    moved = {name for name in now if name != _CPU and now[name] != state[name]}
    if not torch.equal(now[_CPU], state[_CPU]):
        moved.add(_CPU)
    return moved


def global_state() -> dict[str, Any]:
    """Return the states of the CPU's global generators, and of every accelerator in use."""
    state = cpu_state()
    for kind, backend in _backends().items():
        if _is_in_use(backend):
            states = [backend.get_rng_state(index) for index in range(backend.device_count())]
            state[kind] = states[0] if kind == _MPS else states
    return state


def set_global_state(state: Mapping[str, Any]) -> None:
    """Set the generators that a `global_state` has. Warn if the devices are not the same."""
    generators.set_global_state(state)
    if _CPU in state:  # Another framework's run has none.
        torch.set_rng_state(state[_CPU])
    for kind, saved in state.items():
        states = [saved] if kind == _MPS else saved
        if isinstance(states, list) and states and all(map(torch.is_tensor, states)):
            _set_device_states(kind, states)


def _set_device_states(kind: str, states: list[torch.Tensor]) -> None:
    backend: Any = _backends().get(kind)
    present = backend.device_count() if backend is not None and backend.is_available() else 0
    if present != len(states):
        warn(
            f"the run had {len(states)} {kind.upper()} devices and now has {present}, so it won't "
            "be exact"
        )
    if present and hasattr(backend, "init"):
        backend.init()  # Or a seed that waits for the device's first use would follow the state.
    for index, state in enumerate(states[:present]):
        backend.set_rng_state(state, index)


def _backends() -> dict[str, Any]:
    """Return torch's module for each kind of accelerator that has generators, by device type."""
    kinds = [*_BUILT_IN_ACCELERATORS, torch._C._get_privateuse1_backend_name()]
    modules = {kind: vars(torch).get(kind) for kind in kinds}
    return {kind: module for kind, module in modules.items() if hasattr(module, "get_rng_state")}


def _is_in_use(backend: Any) -> bool:
    """Tell whether a backend has started. Reading its generators would start it otherwise."""
    if hasattr(backend, "is_initialized"):
        return bool(backend.is_initialized())
    return bool(backend.is_available())
