"""DTensors, of which each rank holds one box. Nothing here talks to another rank."""

import sys
from math import prod
from typing import Any

import torch

from ckptfmt._model.errors import UnsupportedError
from ckptfmt._model.pieces import Box


def is_sharded(value: Any) -> bool:
    # The module is slow to import, and is there already if any of its tensors is.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local(live: Any) -> torch.Tensor:
    """This rank's own memory of any tensor."""
    own: torch.Tensor = live.detach().to_local() if is_sharded(live) else live
    return own


def box_of(live: Any, name: str = "a tensor") -> Box:
    if any(placement.is_partial() for placement in live.placements):
        raise UnsupportedError(
            f"{name} is a partial sum on each rank; redistribute it first or, if it is a "
            "gradient, pass gradients=False"
        )
    if live.device_mesh.get_coordinate() is None:
        return Box((0,) * live.ndim, (0,) * live.ndim)
    chunks = live.__create_chunk_list__()
    if len(chunks) != 1 or chunks[0].sizes != local(live).shape or _is_interleaved(live):
        raise UnsupportedError(f"this rank's part of {name} is not one block: {live.placements}")
    return Box(tuple(chunks[0].offsets), tuple(chunks[0].sizes))


def _is_interleaved(live: Any) -> bool:
    """A strided shard is a block only once the later dimensions of the mesh have cut it."""
    cuts = list(zip(live.placements, live.device_mesh.shape, strict=True))
    return any(
        getattr(own, "split_factor", 1)
        not in (1, prod(n for later, n in cuts[at + 1 :] if getattr(later, "dim", None) == own.dim))
        for at, (own, _) in enumerate(cuts)
        if hasattr(own, "dim")
    )


def empty_like(template: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    """Sharded like the template if it has that shape, and otherwise replicated on its mesh."""
    from torch.distributed.tensor import DTensor, Replicate

    if shape == template.shape:
        return torch.empty_like(template.detach(), dtype=dtype)
    mesh, whole = template.device_mesh, torch.empty(shape, dtype=dtype, device=template.device)
    return DTensor.from_local(whole, mesh, [Replicate()] * mesh.ndim, run_check=False)


def check_no_hidden_gradients(module: torch.nn.Module) -> None:
    """FSDP keeps to itself the gradients that it has been told not to reduce yet."""
    states = (own._get_fsdp_state() for own in module.modules() if hasattr(own, "_get_fsdp_state"))  # type: ignore[operator]
    for state in states:
        for group in getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]:
            held = [getattr(group, "_partial_reduce_output", None)]
            for parameter in getattr(group, "fsdp_params", ()):
                whole = getattr(parameter, "_unsharded_param", None)
                held += [parameter.unsharded_accumulated_grad, getattr(whole, "grad", None)]
            if any(gradient is not None for gradient in held):
                raise UnsupportedError(
                    "FSDP holds gradients that it has not reduced; save after a backward pass "
                    "with gradient sync on, or pass gradients=False to leave them out"
                )
