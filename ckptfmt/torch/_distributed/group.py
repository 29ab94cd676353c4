"""The ranks of a process group."""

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
from ckptfmt.torch._sharding import is_partitioned, is_sharded, is_under_fsdp

T = TypeVar("T")

_PATIENCE_SECONDS = 60
_WAITING = (
    "still waiting for the other ranks. Every rank must call save or restore; to do so on one "
    "alone, pass the module that DistributedDataParallel wraps"
)
_ASIDES: WeakKeyDictionary[object, dict[Any, "Group"]] = WeakKeyDictionary()


class Group(Ranks):
    def __init__(self, group: Any) -> None:
        self.group, self._has_met = group, False
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        reminder = threading.Timer(_PATIENCE_SECONDS, warn, [_WAITING])
        if not self._has_met:
            reminder.start()
        try:
            dist.all_gather_object(values, value, group=self.group)
        except RuntimeError as error:
            raise lost_contact(error) from error
        finally:
            reminder.cancel()
        self._has_met = True
        return values

    def side_channel(self, owner: object) -> "Group":
        asides = _ASIDES.setdefault(owner, {})
        if self.group not in asides:
            new = dist.new_group(
                dist.get_process_group_ranks(self.group),
                backend="gloo",
                use_local_synchronization=self.size < dist.get_world_size(),
            )
            asides[self.group] = Group(new)
            asides[self.group]._has_met = True
        return asides[self.group]

    def write(self, checkpoint: Checkpoint, path: str, *, fsync: bool, shard: int | None) -> None:
        from ckptfmt.torch._distributed.views import save_view

        save_view(checkpoint, path, self, fsync=fsync, max_shard_size=shard)


def lost_contact(error: Exception) -> CheckpointError:
    return CheckpointError(f"another rank has stopped, or can't be reached: {error}")


def ranks_of(values: Iterable[Any], optimizers: Any, process_group: Any) -> Ranks:
    """Those that hold these models, objects and optimizers between them."""
    if not (dist.is_available() and dist.is_initialized()):
        return ALONE
    modules = [inner for module in _modules(values) for inner in module.modules()]
    if any(type(module).__name__ == "FullyShardedDataParallel" for module in modules):
        raise UnsupportedError("FullyShardedDataParallel is not supported; use fully_shard")
    if process_group is not None:
        return Group(process_group)
    parameters = (own for module in modules for own in module._parameters.values())
    if any(map(is_under_fsdp, modules)) or any(map(is_sharded, parameters)):
        return Group(dist.group.WORLD)
    wrappers = [own for own in modules if isinstance(own, DistributedDataParallel)]
    wrappers += filter(is_partitioned, named_optimizers(optimizers).values())
    if not wrappers or dist.get_world_size(wrappers[0].process_group) == 1:
        return ALONE
    return Group(wrappers[0].process_group)


def place_of(ranks: Ranks) -> tuple[int, int]:
    """This process's rank, and their number, even if a model isn't wrapped yet."""
    if ranks is ALONE and dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return ranks.rank, ranks.size


def _modules(values: Iterable[Any]) -> Iterator[torch.nn.Module]:
    for value in values:
        members = value.values() if isinstance(value, Mapping) else [value]
        yield from (member for member in members if isinstance(member, torch.nn.Module))
