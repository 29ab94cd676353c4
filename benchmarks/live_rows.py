"""Saving and restoring a live model and its optimizer."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks import disk
from benchmarks.libraries import (
    CheckThenCopy,
    Dcp,
    Library,
    Orbax,
    Ours,
    Raw,
    Safetensors,
    Torch,
    Ztensor,
)
from benchmarks.results import OURS, Result
from benchmarks.setting import Setting
from benchmarks.timing import Attempt, Sample, race, timed
from benchmarks.workload import Workload

Libraries = Mapping[str, Callable[[Workload], Library]]

_WRITERS = {"torch.save": Torch, "DCP": Dcp}
_ALWAYS_DURABLE = {"Orbax": Orbax, "ztensor": Ztensor}
_READERS = {
    "raw read": Raw,
    "bare check and copy": CheckThenCopy,
    "safetensors by pread": partial(Safetensors, backend="pread"),
    "torch.load": Torch,
    "DCP": Dcp,
    "Orbax": Orbax,
    "ztensor": Ztensor,
}


def durable(setting: Setting) -> Iterator[Result]:
    peers = setting.peers({"safetensors": Safetensors, **_WRITERS, **_ALWAYS_DURABLE})
    samples = _saving(setting, {OURS: Ours, "raw write": Raw, **peers}, fsync=True)
    yield Result("Durable save", samples, "raw write", 1.05)


def unsynced(setting: Setting) -> Iterator[Result]:
    peers = setting.peers({"raw write": Raw, **_WRITERS})
    samples = _saving(setting, {OURS: Ours, "safetensors": Safetensors, **peers}, fsync=False)
    yield Result("Save without fsync", samples, "safetensors", 0.95)


def cold(setting: Setting) -> Iterator[Result]:
    libraries = {OURS: Ours, "safetensors": Safetensors, **setting.peers(_READERS)}
    samples = _restoring(setting, libraries, disk.evict)
    yield Result("Verified restore, cold cache", samples, "safetensors", 1.0)


def warm(setting: Setting) -> Iterator[Result]:
    ours = {OURS: Ours, "unverified": partial(Ours, verify=False)}
    libraries = {**ours, "safetensors": Safetensors, **setting.peers(_READERS)}
    samples = _restoring(setting, libraries, disk.preload)
    unverified = {OURS: samples.pop("unverified"), "safetensors": samples["safetensors"]}
    yield Result("Verified restore, warm cache", samples, "safetensors", 1.35)
    yield Result("Unverified restore, warm cache", unverified, "safetensors")


def stall(setting: Setting) -> Iterator[Result]:
    def attempt(name: str, library: Library, checking: bool) -> Sample:
        path, started = disk.clear(setting.folder) / "saved", []
        sample = timed(lambda: started.append(library.start_saving(path)))
        if checking:  # As training would, while the save is under way.
            setting.run.wipe()
        saved = started.pop()()
        if checking:
            _check(name, library, saved)
        return sample

    libraries = {OURS: Ours, **setting.peers({"DCP": Dcp, "Orbax": Orbax})}
    attempts = {name: partial(attempt, name, make(setting.run)) for name, make in libraries.items()}
    # Into memory that has been written to before, so that no page faults.
    pairs = [(tensor.clone(), tensor) for tensor in setting.run.tensors().values()]
    attempts["memory copy"] = _copying(torch.Tensor.copy_, pairs)
    if setting.with_peers:
        arrays = [(copy.numpy(), tensor.numpy()) for copy, tensor in pairs]
        attempts["memcpy on one thread"] = _copying(np.copyto, arrays)
    yield Result("Stall of a background save", race(attempts, setting.rounds), "memory copy", 1.15)


def _saving(setting: Setting, libraries: Libraries, *, fsync: bool) -> dict[str, list[Sample]]:
    def attempt(name: str, library: Library, checking: bool) -> Sample:
        path = disk.clear(setting.folder) / "saved"
        sample = timed(library.save, path, fsync)
        if checking:
            _check(name, library, path)
        return sample

    attempts = {name: partial(attempt, name, make(setting.run)) for name, make in libraries.items()}
    return race(attempts, setting.rounds)


def _restoring(
    setting: Setting, libraries: Libraries, prepare: Callable[[Path], None]
) -> dict[str, list[Sample]]:
    def attempt(name: str, library: Library, checking: bool) -> Sample:
        path = setting.folder / name
        if checking:
            library.save(path, fsync=True)
            # How a file was written decides the size of its cached pages, so all start afresh.
            disk.evict(path)
            setting.run.wipe()
        prepare(path)
        sample = timed(library.restore, path)
        if checking:
            setting.run.check(name)
        return sample

    attempts = {name: partial(attempt, name, make(setting.run)) for name, make in libraries.items()}
    return race(attempts, setting.rounds)


def _copying(copy: Callable[..., object], pairs: list[tuple]) -> Attempt:
    return lambda checking: timed(lambda: [copy(*pair) for pair in pairs])


def _check(name: str, library: Library, path: Path) -> None:
    library.run.wipe()
    library.restore(path)
    library.run.check(name)
