"""DTensors, of which each rank holds one box. Nothing here talks to another rank."""

import sys
from collections.abc import Iterator
from math import prod
from typing import Any

import torch

from ckptfmt._model.errors import UnsupportedError
from ckptfmt._model.pieces import Box


def is_sharded(value: Any) -> bool:
    # The module is slow to import, and is there already if any of its tensors is.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def is_on_every_rank(live: Any) -> bool:
    return bool(live.device_mesh.size() == torch.distributed.get_world_size())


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


def is_under_fsdp(module: torch.nn.Module) -> bool:
    """Its parameters may not show it, for they are whole after a forward pass."""
    return hasattr(module, "_get_fsdp_state")


def check_no_hidden_gradients(module: torch.nn.Module) -> None:
    if any(_hidden_gradients(module)):
        raise UnsupportedError(
            "FSDP holds gradients that it has not reduced; save after a backward pass with "
            "gradient sync on, or pass gradients=False to leave them out"
        )


def drop_hidden_gradients(module: torch.nn.Module) -> None:
    for holder, attribute in _hidden_gradients(module):
        setattr(holder, attribute, None)


def _hidden_gradients(module: Any) -> Iterator[tuple[Any, str]]:
    """Where FSDP keeps the gradients that it has been told not to reduce yet."""
    for state in (own._get_fsdp_state() for own in module.modules() if is_under_fsdp(own)):
        for group in getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]:
            places = [(group, "_partial_reduce_output")]
            for parameter in getattr(group, "fsdp_params", ()):
                whole = getattr(parameter, "_unsharded_param", None)
                places += [(parameter, "unsharded_accumulated_grad"), (whole, "grad")]
            yield from (own for own in places if getattr(*own, None) is not None)


def is_partitioned(optimizer: Any) -> bool:
    """Whether it is a ZeroRedundancyOptimizer, of which each rank has some parameters' slots."""
    return hasattr(optimizer, "consolidate_state_dict") and hasattr(optimizer, "optim")


def own_partition(optimizer: Any) -> Any:
    """This rank's optimizer, with the settings that a scheduler has given to the whole."""
    if not is_partitioned(optimizer):
        return optimizer
    optimizer._sync_param_groups(optimizer.param_groups, optimizer.optim.param_groups)
    return optimizer.optim


def share_settings(optimizer: Any) -> None:
    """Give the whole the settings that were restored into this rank's optimizer."""
    if is_partitioned(optimizer):
        optimizer._sync_param_groups(optimizer.optim.param_groups, optimizer.param_groups)
