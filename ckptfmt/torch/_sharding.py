"""DTensors, FSDP and ZeRO, as far as one rank sees them. Nothing here talks to another rank."""

import sys
from collections.abc import Iterator
from math import prod
from typing import Any

import torch

from ckptfmt._model.errors import UnsupportedError
from ckptfmt._model.pieces import Box


def is_sharded(value: Any) -> bool:
    """Tell whether a value is a DTensor."""
    # The module is slow to import, and is there already if any of its tensors is.
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return dtensor is not None and isinstance(value, dtensor)


def is_on_every_rank(live: Any) -> bool:
    """Tell whether a DTensor's mesh is the whole world."""
    return bool(live.device_mesh.size() == torch.distributed.get_world_size())


def local(live: Any) -> torch.Tensor:
    """Return this rank's part of a DTensor, or any other tensor as it is."""
    part: torch.Tensor = live.detach().to_local() if is_sharded(live) else live
    return part


def box_of(live: Any, name: str = "a tensor") -> Box:
    """Return where this rank's part of a DTensor lies in the whole. It may be empty."""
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
    """Tell whether a DTensor has a strided shard that the mesh's later axes don't make a block."""
    cuts = list(zip(live.placements, live.device_mesh.shape, strict=True))
    for index, (placement, _) in enumerate(cuts):
        split_factor = getattr(placement, "split_factor", 1)
        if split_factor == 1:
            continue
        later_cuts = [
            count
            for later, count in cuts[index + 1 :]
            if getattr(later, "dim", None) == placement.dim
        ]
        if split_factor != prod(later_cuts):
            return True
    return False


def empty_like(template: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    """Return a DTensor that is sharded like the template, or replicated if their shapes differ."""
    from torch.distributed.tensor import DTensor, Replicate

    if shape == template.shape:
        return torch.empty_like(template.detach(), dtype=dtype)
    mesh, whole = template.device_mesh, torch.empty(shape, dtype=dtype, device=template.device)
    return DTensor.from_local(whole, mesh, [Replicate()] * mesh.ndim, run_check=False)


def is_under_fsdp(module: torch.nn.Module) -> bool:
    """Tell whether `fully_shard` was applied. After a forward pass, parameters don't show it."""
    return hasattr(module, "_get_fsdp_state")


def check_no_hidden_gradients(module: torch.nn.Module) -> None:
    """Refuse a module for which FSDP holds gradients that a save would not see."""
    if any(_hidden_gradients(module)):
        raise UnsupportedError(
            "FSDP holds gradients that it has not reduced; save after a backward pass with "
            "gradient sync on, or pass gradients=False to leave them out"
        )


def drop_hidden_gradients(module: torch.nn.Module) -> None:
    """Clear the gradients that FSDP holds, which would be added to the restored run's."""
    for holder, attribute in _hidden_gradients(module):
        setattr(holder, attribute, None)


def _hidden_gradients(module: Any) -> Iterator[tuple[Any, str]]:
    """Yield each object and attribute in which FSDP has a gradient that it has not reduced yet."""
    for submodule in module.modules():
        if not is_under_fsdp(submodule):
            continue
        state = submodule._get_fsdp_state()
        for group in getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]:
            places = [(group, "_partial_reduce_output")]
            for parameter in getattr(group, "fsdp_params", ()):
                whole = getattr(parameter, "_unsharded_param", None)
                places += [(parameter, "unsharded_accumulated_grad"), (whole, "grad")]
            for holder, attribute in places:
                if getattr(holder, attribute, None) is not None:
                    yield holder, attribute


def is_partitioned(optimizer: Any) -> bool:
    """Tell whether it is a ZeroRedundancyOptimizer: each rank has some parameters' slots."""
    return hasattr(optimizer, "consolidate_state_dict") and hasattr(optimizer, "optim")


def local_optimizer(optimizer: Any) -> Any:
    """Return this rank's optimizer, with the settings that a scheduler has given to the whole."""
    if not is_partitioned(optimizer):
        return optimizer
    optimizer._sync_param_groups(optimizer.param_groups, optimizer.optim.param_groups)
    return optimizer.optim


def share_settings(optimizer: Any) -> None:
    """Give a partitioned optimizer the settings that were restored into this rank's."""
    if is_partitioned(optimizer):
        optimizer._sync_param_groups(optimizer.optim.param_groups, optimizer.param_groups)
