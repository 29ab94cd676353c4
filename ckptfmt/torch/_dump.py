"""`dump` and `load`, which stand in for `torch.save` and `torch.load`."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from ckptfmt._files import io, registry
from ckptfmt._frameworks.torch import memory_order
from ckptfmt._frameworks.torch.assembly import assemble
from ckptfmt._frameworks.torch.layout import to_checkpoint
from ckptfmt._frameworks.torch.vocabulary import PARAMETER, REQUIRES_GRAD
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import UnsupportedError, UsageError, quote_names, warn
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.tree import walk
from ckptfmt._native.format import FORMAT as NATIVE
from ckptfmt._storage.files import Location
from ckptfmt._storage.parallel_reads import read_all
from ckptfmt._storage.sizes import Size
from ckptfmt.converters.torch import FORMAT as TORCH
from ckptfmt.torch import _sharding, _tensors
from ckptfmt.torch._memory import memory_of, synchronize
from ckptfmt.torch._trees import Builder, Storer

MapLocation = str | int | torch.device | Mapping[str, Any] | Callable[[Any, str], Any] | None

# The start of the tag that names the device that a tensor was on.
_DEVICE_TAG = "on "


def dump(
    obj: Any,
    f: Location,
    *,
    format: str | None = None,
    fsync: bool = True,
    max_shard_size: Size | None = None,
) -> None:
    """Save a nested object, as `torch.save` does. If this fails, the old file is still there.

    Args:
        f: a path, a URL or a binary file object.
        format: the format's name; by default the path's suffix decides, or it is torch's.
        fsync, max_shard_size: as for `ckptfmt.save`.
    """
    checkpoint, is_trusted = view_of(obj)
    default = TORCH if max_shard_size is None else NATIVE  # torch's has no shards.
    io.save(
        checkpoint,
        f,
        format=registry.for_output(f, format, default).name,
        fsync=fsync,
        max_shard_size=max_shard_size,
        trust_records=is_trusted,
    )


def view_of(obj: Any) -> tuple[Checkpoint, bool]:
    """Return an object as if it were read from a torch file, and whether to trust its records."""
    if isinstance(obj, torch.nn.Module | torch.optim.Optimizer):
        raise UsageError(
            f"a {type(obj).__name__} is code, which is never saved; pass its state_dict()"
        )
    tied: dict[object, tuple[Tensor, torch.Tensor]] = {}
    devices: set[torch.device] = set()

    def view(live: torch.Tensor) -> Tensor:
        if _sharding.is_sharded(live):
            raise UnsupportedError("a DTensor is in no one process; use ckptfmt.torch.save")
        tensor = _tensors.lazy(live, "a tensor")
        # The live one is kept, so that no other gets its place.
        tensor, _ = tied.setdefault(_tensors.place_in_memory(live), (tensor, live))
        devices.add(live.device)
        return tensor._tagged(_tags_of(live))

    storer = Storer(view)
    tree = storer.store(obj, ("obj",))
    for device in devices:
        synchronize(device)
    return to_checkpoint(tree).checkpoint, storer.is_trusted


def _tags_of(live: torch.Tensor) -> list[str]:
    tags = _tensors.placement_tags(live)
    if not live.is_cpu:
        tags.append(f"{_DEVICE_TAG}{live.device}")
    if isinstance(live, torch.nn.Parameter):
        tags.append(PARAMETER)
    if live.requires_grad:
        tags.append(REQUIRES_GRAD)
    return tags


def load(
    f: Location | Checkpoint,
    map_location: MapLocation = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
    verify: bool = True,
    assume: io.Assume = None,
) -> Any:
    """Read a file of any format as `torch.load` would, checked, and without running anything.

    Args:
        f: a path, a URL, a binary file object or a Checkpoint.
        map_location: as for `torch.load`. By default, a tensor goes to the device that it was
            dumped from if there is such a device, and otherwise to the CPU.
        weights_only, mmap: accepted, so that a call of `torch.load` needs no other change.
        verify, assume: as for `ckptfmt.load`.
    """
    with io.opened(f, verify=verify, assume=assume) as read:
        return to_torch(assemble(read.checkpoint), map_location)


def to_torch(value: Any, map_location: MapLocation = None) -> Any:
    """Return a checkpoint's tensor as torch's, or a copy of a tree of them, such as its weights."""
    if isinstance(value, Checkpoint):
        value = assemble(value)
    reader = _TensorReader(map_location)
    reader.read_ahead([leaf for _, leaf in walk(value, (), atoms=False) if type(leaf) is Tensor])
    builder = Builder(reader.read, keep_records=True)
    live = builder.build(value, ("obj",))
    if builder.unbuilt:
        warn(
            f"{quote_names(dict.fromkeys(builder.unbuilt))}: nothing is imported or run on a "
            "file's word, so these come as their data or as inert records. A config or a tensor "
            "subclass comes as itself if you import its class first"
        )
    return live


class _TensorReader:
    """Reads the tensors of one tree. Those that are tied share their memory again."""

    def __init__(self, map_location: MapLocation) -> None:
        self._map_location = map_location
        self._values: dict[object, torch.Tensor] = {}
        self._uses: dict[object, torch.Tensor] = {}

    def read_ahead(self, tensors: list[Tensor]) -> None:
        """Read on all the cores whatever needs no second copy."""
        jobs = []
        for tensor in tensors:
            is_direct = self._device(tensor).type == "cpu" and not memory_order.axis_order(tensor)
            if is_direct and tensor._identity not in self._values:
                live = self._values[tensor._identity] = _tensors.allocate(tensor)
                jobs.append((tensor._blob, memory_of(live)))
        read_all(jobs)

    def read(self, tensor: Tensor) -> torch.Tensor:
        identity, tags = tensor._identity, tensor._tags
        if identity not in self._values:
            order = memory_order.axis_order(tensor)
            self._values[identity] = _tensors.read_onto(tensor, self._device(tensor), order)
        if (identity, tags) not in self._uses:
            live = self._values[identity]
            requires_grad = REQUIRES_GRAD in tags and tensor.dtype.inexact
            if PARAMETER in tags:
                live = torch.nn.Parameter(live, requires_grad)
            elif requires_grad:
                live = live.detach().requires_grad_()
            self._uses[identity, tags] = live
        return self._uses[identity, tags]

    def _device(self, tensor: Tensor) -> torch.device:
        places = (tag for tag in tensor._tags if tag.startswith(_DEVICE_TAG))
        saved = next(places, "cpu").removeprefix(_DEVICE_TAG)
        chosen: Any = self._map_location
        if isinstance(chosen, Mapping):
            chosen = chosen.get(saved)
        elif callable(chosen):
            chosen = getattr(
                chosen(torch.empty(0, device=_tensors.CPU).untyped_storage(), saved), "device", None
            )
        return _if_present(saved) if chosen is None else torch.device(chosen)


def _if_present(name: str) -> torch.device:
    """Return the accelerator of this name if the machine has it, and otherwise the CPU."""
    kind, _, index = name.partition(":")
    if kind in ("cuda", "mps", "xpu") and index.isdecimal():
        backend = getattr(torch, kind)
        if backend.is_available() and int(index) < backend.device_count():
            return torch.device(kind, int(index))
    return _tensors.CPU
