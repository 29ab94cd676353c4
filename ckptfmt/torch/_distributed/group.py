"""The ranks of a process group, and which group a run belongs to."""

import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ckptfmt._live.arguments import named_optimizers
from ckptfmt._live.ranks import ALONE, Ranks
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import CheckpointError, UnsupportedError, warn
from ckptfmt._native.sharing import Sharing
from ckptfmt.torch._sharding import is_partitioned, is_sharded, is_under_fsdp

T = TypeVar("T")

_PATIENCE_SECONDS = 60
_WAITING = (
    "still waiting for the other ranks. Every rank must call save or restore; to do so on one "
    "alone, pass the module that DistributedDataParallel wraps"
)
# An owner, such as a Manager → a process group → the owner's side channel for those ranks.
_SIDE_CHANNELS: WeakKeyDictionary[object, dict[Any, "Group"]] = WeakKeyDictionary()


class Group(Ranks):
    """The ranks of one of torch's process groups."""

    def __init__(self, group: Any, *, has_met: bool = False) -> None:
        self.group = group
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        # Until they have, a rank that waits may be the only one that makes the call.
        self._has_met = has_met

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        reminder = threading.Timer(_PATIENCE_SECONDS, warn, [_WAITING])
        if not self._has_met:
            reminder.start()
        try:
            dist.all_gather_object(values, value, group=self.group)
        except RuntimeError as error:
            raise _lost_contact(error) from error
        finally:
            reminder.cancel()
        self._has_met = True
        return values

    def side_channel(self, owner: object) -> "Group":
        channels = _SIDE_CHANNELS.setdefault(owner, {})
        if self.group not in channels:
            group = dist.new_group(
                dist.get_process_group_ranks(self.group),
                backend="gloo",
                use_local_synchronization=self.size < dist.get_world_size(),
            )
            channels[self.group] = Group(group, has_met=True)
        return channels[self.group]

    def write(
        self,
        checkpoint: Checkpoint,
        path: str,
        *,
        fsync: bool,
        shard: int | None,
        sharing: Sharing | None = None,
    ) -> None:
        # torch.distributed.checkpoint is slow to import, and not in every build.
        from ckptfmt.torch._distributed.views import save_view

        try:
            save_view(
                checkpoint,
                path,
                self,
                self.group,
                fsync=fsync,
                max_shard_size=shard,
                sharing=sharing,
            )
        except RuntimeError as error:
            raise _lost_contact(error) from error


def ranks_of(values: Iterable[Any], optimizers: Any, process_group: Any) -> Ranks:
    """Return the ranks that hold these models, objects and optimizers between them."""
    if not _is_distributed():
        return ALONE
    modules = [submodule for module in _modules_in(values) for submodule in module.modules()]
    if any(type(module).__name__ == "FullyShardedDataParallel" for module in modules):
        raise UnsupportedError("FullyShardedDataParallel is not supported; use fully_shard")
    if process_group is not None:
        return Group(process_group)
    parameters = (parameter for module in modules for parameter in module._parameters.values())
    if any(map(is_under_fsdp, modules)) or any(map(is_sharded, parameters)):
        return Group(dist.group.WORLD)
    wrappers = [module for module in modules if isinstance(module, DistributedDataParallel)]
    wrappers += filter(is_partitioned, named_optimizers(optimizers).values())
    if not wrappers or dist.get_world_size(wrappers[0].process_group) == 1:
        return ALONE
    return Group(wrappers[0].process_group)


def place_of(ranks: Ranks) -> tuple[int, int]:
    """Return this process's rank and the number of ranks, even if no model is wrapped yet."""
    if ranks is ALONE and _is_distributed():
        return dist.get_rank(), dist.get_world_size()
    return ranks.rank, ranks.size


def _lost_contact(error: Exception) -> CheckpointError:
    return CheckpointError(f"another rank has stopped, or can't be reached: {error}")


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def _modules_in(values: Iterable[Any]) -> Iterator[torch.nn.Module]:
    """Yield the values that are modules, and the modules in those that are dicts."""
    for value in values:
        members = value.values() if isinstance(value, Mapping) else [value]
        yield from (member for member in members if isinstance(member, torch.nn.Module))
