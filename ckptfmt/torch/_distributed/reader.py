"""A storage reader for those who call torch.distributed.checkpoint themselves."""

import io
import os
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any

import torch
from torch.distributed.checkpoint import storage
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner, ReadItem
from torch.futures import Future

from ckptfmt._files import io as checkpoints
from ckptfmt._frameworks.torch.assembly import assemble
from ckptfmt._live import per_rank
from ckptfmt._live.ranks import ALONE
from ckptfmt._model.errors import RefusedError, quote_names, warn
from ckptfmt._model.pieces import Box
from ckptfmt._model.tensor import Tensor
from ckptfmt._model.tree import Path
from ckptfmt._storage.files import path_of
from ckptfmt._storage.parallel_reads import Reader
from ckptfmt.torch import _tensors
from ckptfmt.torch._distributed.group import place_of


class StorageReader(storage.StorageReader):
    """A reader with which `torch.distributed.checkpoint.load` takes a checkpoint of any format.

    Its keys are those that it has once it is converted to a torch file.

    Args:
        path: a path or a URL that every rank can reach.
        verify: whether to check tensor data against its checksums.
    """

    def __init__(self, path: str | os.PathLike[str], *, verify: bool = True) -> None:
        self._path, self._verify = path, verify
        self._values: dict[str, Any] = {}
        self._paths: dict[str, Path] = {}

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self._path = checkpoint_id or self._path

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return bool(path_of(checkpoint_id))

    def read_metadata(self) -> Metadata:
        """Open the checkpoint, and describe this rank's view of it."""
        rank, size = place_of(ALONE)
        view = per_rank.for_rank(checkpoints.load(self._path, verify=self._verify), rank)
        for message in view.caveats(size):
            warn(message)
        self._paths, self._values = {}, {}
        for path, value in _leaves(assemble(view.checkpoint)):
            name = ".".join(map(str, path))
            self._paths[name], self._values[name] = path, value
        self._values |= _settings_by_parameter(self._paths, self._values)
        described = {name: _described(value) for name, value in self._values.items()}
        return Metadata(described, planner_data=self._paths)

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        pass

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        """Refuse plans that load an optimizer without its slots, as a new one's state dict does."""
        wanted = {item.storage_index.fqn for plan in plans for item in plan.items}
        optimizers = {
            name.partition("param_groups.")[0] for name in wanted if "param_groups." in name
        }
        slot_prefixes = tuple(f"{prefix}state." for prefix in optimizers)
        # The planner asks for no empty tensor.
        held = (name for name, value in self._values.items() if getattr(value, "size", 1))
        if lost := [name for name in held if name.startswith(slot_prefixes) and name not in wanted]:
            raise RefusedError(
                f"the optimizer would be loaded without {quote_names(lost)}. Take its state dict "
                "from get_state_dict, or use ckptfmt.torch.restore. Nothing was changed."
            )
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        """Read and verify all of this rank's items, and only then put them into the state dict."""
        tensor_items, writes, pickled = [], [], []
        for item in plan.items:
            name = item.storage_index.fqn
            value = self._values[name]
            if type(value) is Tensor:
                tensor_items.append(item)
                writes.append(_write_for(item, value, planner.resolve_tensor(item).detach()))
            else:
                pickled.append((item, _pickled(value, name)))
        with closing(Reader()) as reader:
            _tensors.check_writes(writes, reader)
            _tensors.write(writes, reader)
        for item, (_, target) in zip(tensor_items, writes, strict=True):
            planner.commit_tensor(item, target)
        for item, data in pickled:
            planner.load_bytes(item, data)
        self._values = {}
        done: Future[None] = Future()
        done.set_result(None)
        return done


def _write_for(item: ReadItem, tensor: Tensor, target: torch.Tensor) -> tuple[Tensor, torch.Tensor]:
    """Pair the live tensor of an item with the box of the saved one that it asks for."""
    if target.dtype != _tensors.torch_dtype(tensor.dtype):
        name = item.storage_index.fqn
        raise RefusedError(f"{name!r} was saved as {tensor.dtype}, not {target.dtype}")
    box = Box(tuple(item.storage_offsets), tuple(item.lengths))
    return (tensor if box.shape == tensor.shape else tensor._box(box)), target


def _pickled(value: Any, name: str) -> io.BytesIO:
    """Return a value that is no tensor in the form that the planner takes."""
    data = io.BytesIO()
    torch.save(_tensors.from_tree(value, (name,), _tensors.CPU), data)
    data.seek(0)
    return data


def _leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield each value with its path, as the default planner flattens a state dict."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(item, (*path, str(key)))
    elif _has_parts(value):
        for index, item in enumerate(value):
            yield from _leaves(item, (*path, index))
    else:
        yield path, value


def _has_parts(value: Any) -> bool:
    """Tell whether it is a list that the planner takes apart."""
    return isinstance(value, list) and any(
        isinstance(item, Mapping | Tensor) or _has_parts(item) for item in value
    )


def _settings_by_parameter(paths: Mapping[str, Path], values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of a flattened optimizer, which has its settings for each parameter."""
    settings = {}
    for name, path in paths.items():
        if path[-3:-2] == ("param_groups",):
            *prefix, index, setting = map(str, path)
            for parameter in values.get(".".join([*prefix, index, "params"]), ()):
                if type(parameter) is str:
                    settings[".".join([*prefix, parameter, setting])] = values[name]
    return settings


def _described(value: Any) -> Any:
    """Return a value's metadata. A tensor is one chunk, since any box of it can be read."""
    if type(value) is not Tensor:
        return BytesStorageMetadata()
    size = torch.Size(value.shape)
    chunk = ChunkStorageMetadata(torch.Size([0] * len(size)), size)
    return TensorStorageMetadata(TensorProperties(_tensors.torch_dtype(value.dtype)), size, [chunk])
