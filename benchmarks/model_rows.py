"""Saving and loading a model alone: 120 weights of 4 MB."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from torch import nn

import ckptfmt.torch
from benchmarks import disk
from benchmarks.results import OURS, Result
from benchmarks.setting import Setting
from benchmarks.timing import Sample, race, timed
from benchmarks.workload import digests

_COUNT, _WIDTH = 120, 1024
_BASELINE = "safetensors"
# These runs are short, and so are cheap to repeat and easily disturbed.
_RUNS_A_ROUND = 2


class _Way(NamedTuple):
    save: Callable[[Path, nn.Module], object]
    load: Callable[[Path, nn.Module], object]


_OURS = _Way(partial(ckptfmt.torch.save, fsync=False), ckptfmt.torch.restore)
_SAFETENSORS = _Way(
    lambda path, model: safetensors.torch.save_file(model.state_dict(), path),
    lambda path, model: model.load_state_dict(safetensors.torch.load_file(path)),
)
_TORCH = _Way(
    lambda path, model: torch.save(model.state_dict(), path),
    lambda path, model: model.load_state_dict(torch.load(path, mmap=True)),
)


def model(setting: Setting) -> Iterator[Result]:
    width = max(2, round(_WIDTH * setting.scale**0.5))
    layers = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(_COUNT)))
    expected = digests(layers.state_dict().values())
    ways = {OURS: _OURS, _BASELINE: _SAFETENSORS, **setting.peers({"torch": _TORCH})}

    def saving(name: str, checking: bool) -> Sample:
        return timed(ways[name].save, disk.clear(setting.folder / name) / "saved", layers)

    def loading(prepare: Callable[[Path], None], name: str, checking: bool) -> Sample:
        path = setting.folder / name / "saved"
        if checking:
            disk.evict(path)
            for weight in layers.state_dict().values():
                weight.zero_()
        prepare(path)
        sample = timed(ways[name].load, path, layers)
        if checking:
            assert digests(layers.state_dict().values()) == expected, f"{name} lost values"
        return sample

    jobs = (
        (f"Save {_COUNT} weights without fsync", saving, 0.95),
        (f"Restore {_COUNT} weights, cold", partial(loading, disk.evict), 1.0),
        (f"Restore {_COUNT} weights, warm", partial(loading, disk.preload), 1.35),
    )
    for job, attempt, target in jobs:
        attempts = {name: partial(attempt, name) for name in ways}
        yield Result(job, race(attempts, setting.rounds * _RUNS_A_ROUND), _BASELINE, target)
