"""Very many small tensors, without fsync and from a warm cache.

We and the baseline go from a dict of torch tensors to a file, and back to such a dict. DCP and
Orbax would take minutes, and are left out.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch

import ckptfmt
from benchmarks import disk
from benchmarks.results import OURS, TEN_TIMES, Result
from benchmarks.setting import Setting
from benchmarks.timing import Sample, race, timed
from benchmarks.workload import Tensors

_COUNT, _SHAPE = 100_000, (8, 8)
_BASELINE = "safetensors.torch"
# The most that ten times the tensors may take, over ten times the time.
_LINEAR = 1.25


class _Way(NamedTuple):
    save: Callable[[Any, Path], object]
    load: Callable[[Path], Any]
    wrap: Callable[[np.ndarray], Any] = torch.from_numpy


def _save(tensors: Tensors, path: Path) -> None:
    weights = {name: tensor.numpy() for name, tensor in tensors.items()}
    ckptfmt.save(ckptfmt.Checkpoint(weights=weights), path, fsync=False)


def _load(path: Path) -> Tensors:
    """Every value is read and verified."""
    with ckptfmt.load(path) as checkpoint:
        return {
            name: torch.from_numpy(tensor.numpy()) for name, tensor in checkpoint.weights.items()
        }


def small(setting: Setting) -> Iterator[Result]:
    peers = {
        "torch": _Way(torch.save, torch.load),
        "safetensors.numpy": _Way(
            safetensors.numpy.save_file, safetensors.numpy.load_file, np.asarray
        ),
    }
    ways = {
        OURS: _Way(_save, _load),
        _BASELINE: _Way(safetensors.torch.save_file, safetensors.torch.load_file),
        **setting.peers(peers),
    }
    few = max(1, round(_COUNT * setting.scale / 10))
    many = 10 * few
    attempts = {
        (name, count, job): partial(attempt, way, count, setting.folder / f"{name}-{count}")
        for name, way in ways.items()
        for count in ((many, few) if name == OURS else (many,))
        for job, attempt in (("Save", _saving), ("Load", _loading))
    }
    samples = race(attempts, setting.rounds)

    def both(name: str, count: int, times: int = 1) -> list[Sample]:
        rounds = zip(samples[name, count, "Save"], samples[name, count, "Load"], strict=True)
        return [Sample((save.seconds + load.seconds) * times) for save, load in rounds]

    together = {name: both(name, many) for name in ways}
    yield Result(f"Save and load {many:,} small tensors", together, _BASELINE, 0.7)
    baseline = f"{TEN_TIMES} {few:,}"
    growth = {OURS: both(OURS, many), baseline: both(OURS, few, 10)}
    yield Result(f"Growth from {few:,} to {many:,} tensors", growth, baseline, _LINEAR)


def _tensors(way: _Way, count: int) -> dict[str, Any]:
    """Made anew for each attempt, lest the garbage collector walk them during all the others."""
    values = np.random.default_rng(0).standard_normal((count, *_SHAPE), np.float32)
    return {f"experts.{index}.weight": way.wrap(array.copy()) for index, array in enumerate(values)}


def _saving(way: _Way, count: int, folder: Path, checking: bool) -> Sample:
    """Loading checks it."""
    return timed(way.save, _tensors(way, count), disk.clear(folder) / "saved")


def _loading(way: _Way, count: int, folder: Path, checking: bool) -> Sample:
    if checking:
        loaded, saved = way.load(folder / "saved"), _tensors(way, count)
        assert all(np.array_equal(loaded[name], saved[name]) for name in saved), folder.name
        del loaded, saved
    return timed(way.load, folder / "saved")
