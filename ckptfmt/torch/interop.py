"""What the trainers' and Keras's adapters use of this one. It is no part of the public API."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from io import BytesIO
from typing import Any

import numpy as np
import torch

from ckptfmt._files import io
from ckptfmt._frameworks.torch.assembly import assemble
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.tree import is_leaf, rebuild
from ckptfmt.torch import _memory, _pipeline, _plateaus, _rng, _tensors
from ckptfmt.torch._built_schedulers import BuiltSchedulers as BuiltSchedulers
from ckptfmt.torch._dump import view_of


def checkpoint_from(saved: Mapping[str, Any]) -> tuple[Checkpoint, bool]:
    """Return a view of a dict that is meant for `torch.save`, and whether to trust its records."""
    return view_of(saved)


def as_pickled(value: Any) -> Any:
    """Return the inert record of what `torch.save` writes for any object."""
    buffer = BytesIO()
    torch.save({"object": [value]}, buffer)
    buffer.seek(0)
    return assemble(io.read(buffer).checkpoint, objects=True)["object"][0]


def as_loaded(checkpoint: Checkpoint, device: torch.device) -> Any:
    """Return what `torch.load` would. The tensors that were on an accelerator go to `device`."""
    return _tensors.from_tree(assemble(checkpoint), (), device, keep_records=True)


def using_device_of(tensor: torch.Tensor) -> AbstractContextManager[None]:
    """Return the context in which a tensor may be copied to or from its device."""
    return _memory.using_device(tensor.device)


def global_generators() -> dict[str, Any]:
    """Return the states of Python's, NumPy's and torch's global generators."""
    return _rng.global_state()


def global_generators_as_arrays() -> dict[str, Any]:
    """Return the same, with NumPy's arrays in place of tensors."""

    def as_array(value: Any) -> Any:
        return value.numpy() if torch.is_tensor(value) else value

    state: dict[str, Any] = rebuild(_rng.global_state(), ("state",), as_array, atoms=False)
    return state


def set_global_generators(state: Mapping[str, Any]) -> None:
    """Set the global generators. Their states may have NumPy's arrays in place of tensors."""

    def as_tensor(value: Any) -> Any:
        return torch.tensor(value, device="cpu") if type(value) is np.ndarray else value

    def is_final(value: Any) -> bool:
        return is_leaf(value) or torch.is_tensor(value)

    _rng.set_global_state(
        rebuild(dict(state), ("state",), as_tensor, is_final=is_final, atoms=False)
    )


def loader_generators(loaders: Iterable[Any]) -> list[dict[str, Any]]:
    """Return the states of the generators inside each data loader."""
    return [_pipeline.generator_states(loader) for loader in loaders]


def set_loader_generators(loaders: Iterable[Any], states: Iterable[Mapping[str, Any]]) -> None:
    """Set the generators inside each data loader that has a saved state."""
    for loader, state in zip(loaders, states, strict=False):
        _pipeline.set_generator_states(loader, state)


def plateaus_lead(plateau: Any, first: float, rate: float) -> bool:
    """Tell whether a ReduceLROnPlateau can take a first learning rate to this one."""
    return _plateaus.leads(plateau, first, rate)
