"""How each library saves the workload and restores it, in its quickest ordinary way."""

import logging
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import xxhash

import ckptfmt.torch
from benchmarks import disk
from benchmarks.workload import Workload
from ckptfmt._model.blob import CHUNK
from ckptfmt._storage.threads import for_each

# Returns once a background save is complete, with the path that it wrote.
Wait = Callable[[], Path]


@dataclass
class Library:
    run: Workload

    def save(self, path: Path, fsync: bool) -> None:
        """For a library that writes one file, and leaves durability to its user."""
        self.write(path)
        if fsync:
            disk.sync(path, path.parent)

    def write(self, path: Path) -> None:
        raise NotImplementedError

    def restore(self, path: Path) -> None:
        raise NotImplementedError

    def start_saving(self, path: Path) -> Wait:
        raise NotImplementedError

    def arrays(self) -> dict[str, object]:
        """Views of the live tensors, for a library that doesn't know torch."""
        return {name: tensor.numpy() for name, tensor in self.run.tensors().items()}


@dataclass
class Ours(Library):
    verify: bool = True
    _manager: ckptfmt.Manager | None = None

    def save(self, path: Path, fsync: bool) -> None:
        ckptfmt.torch.save(path, self.run.model, self.run.optimizer, fsync=fsync)

    def restore(self, path: Path) -> None:
        ckptfmt.torch.restore(path, self.run.model, self.run.optimizer, verify=self.verify)

    def start_saving(self, path: Path) -> Wait:
        manager = self._manager = self._manager or ckptfmt.Manager(path, background=True)
        ckptfmt.torch.save(manager, self.run.model, self.run.optimizer)
        return lambda: manager.path(manager.steps()[-1])


class Raw(Library):
    """The bytes alone, through plain system calls on one thread."""

    def write(self, path: Path) -> None:
        with path.open("wb") as file:
            for array in self.arrays().values():
                file.write(array)

    def restore(self, path: Path) -> None:
        with path.open("rb") as file:
            for array in self.arrays().values():
                file.readinto(array)


class CheckThenCopy(Raw):
    """The least that a restore costs if it must verify all before it changes anything.

    It maps the file, and has no header to parse and no names to pair.
    """

    def restore(self, path: Path) -> None:
        file, pairs, start = np.memmap(path, mode="r").view(np.ndarray), [], 0
        for array in self.arrays().values():
            live = array.reshape(-1).view("u1")
            stored, start = file[start : start + live.size], start + live.size
            pairs += [
                (live[n : n + CHUNK], stored[n : n + CHUNK]) for n in range(0, live.size, CHUNK)
            ]
        for_each(lambda pair: xxhash.xxh3_64_intdigest(pair[1]), pairs)
        for_each(lambda pair: np.copyto(*pair), pairs)


@dataclass
class Safetensors(Library):
    backend: str = "mmap"

    def write(self, path: Path) -> None:
        safetensors.torch.save_file(self.run.tensors(), path)

    def restore(self, path: Path) -> None:
        self.run.fill(safetensors.torch.load_file(path, backend=self.backend))


class Torch(Library):
    def write(self, path: Path) -> None:
        torch.save(self.run.tensors(), path)

    def restore(self, path: Path) -> None:
        self.run.fill(torch.load(path, mmap=True))


class Ztensor(Library):
    """It always syncs its file."""

    def write(self, path: Path) -> None:
        import ztensor

        with ztensor.Writer(str(path)) as writer:
            for name, array in sorted(self.arrays().items()):
                writer.add(name, array.reshape(-1).view("u1"), array.shape, "f32")

    def restore(self, path: Path) -> None:
        import ztensor

        with ztensor.open(str(path)) as source:
            self.run.fill({name: torch.from_dlpack(tensor) for name, tensor in source.items()})


class Dcp(Library):
    """torch.distributed.checkpoint, in one process."""

    @cached_property
    def _dcp(self):
        import torch.distributed.checkpoint as dcp

        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        return dcp

    def save(self, path: Path, fsync: bool) -> None:
        threads = torch.get_num_threads()
        writer = self._dcp.FileSystemWriter(path, sync_files=fsync, thread_count=threads)
        self._dcp.save(self.run.tensors(), storage_writer=writer, no_dist=True)
        if fsync:
            disk.sync(path, path.parent)

    def restore(self, path: Path) -> None:
        self._dcp.load(self.run.tensors(), checkpoint_id=path, no_dist=True)

    @cached_property
    def _stager(self):
        """One for all saves keeps its memory, as a Manager does. The rest is for GPUs."""
        staging = self._dcp.staging
        return staging.DefaultStager(staging.StagingOptions(False, False, False, False))

    def start_saving(self, path: Path) -> Wait:
        future = self._dcp.async_save(
            self.run.tensors(), checkpoint_id=path, async_stager=self._stager, no_dist=True
        )
        return lambda: future.result() and path


class Orbax(Library):
    """It always syncs its data. Compression is off, since random values don't shrink."""

    @cached_property
    def _checkpointer(self):
        import orbax.checkpoint as ocp

        logging.getLogger("absl").setLevel(logging.ERROR)
        return ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler(use_compression=False))

    def save(self, path: Path, fsync: bool) -> None:
        self.start_saving(path)()
        disk.sync(path, path.parent)

    def restore(self, path: Path) -> None:
        self.run.fill(self._checkpointer.restore(path))

    def start_saving(self, path: Path) -> Wait:
        self._checkpointer.save(path, self.arrays())
        return lambda: self._checkpointer.wait_until_finished() or path
