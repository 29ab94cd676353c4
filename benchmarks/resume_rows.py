"""A resume in a new process, to the end of its first step: a mapped file defers its cost."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import safetensors.torch
import torch

import ckptfmt
import ckptfmt.torch
from benchmarks import disk, processes
from benchmarks.results import OURS, Result, fastest
from benchmarks.setting import Setting
from benchmarks.timing import Sample, race


def resume(setting: Setting) -> Iterator[Result]:
    paths = _saved_by_each(setting)
    results = set()

    def attempt(name: str, prepare: Callable[[Path], None], checking: bool) -> Sample:
        prepare(paths[name])
        script = ("-m", "benchmarks.scripts.resume", name, paths[name], setting.scale)
        seconds, result = processes.output_of(sys.executable, *script).split()
        results.add(result)
        assert len(results) == 1, f"{name} ended with other weights"
        return Sample(float(seconds))

    for cache, prepare in (("cold", disk.evict), ("warm", disk.preload)):
        # How a file was first read decides the size of its cached pages, so all start afresh.
        for path in paths.values():
            disk.evict(path)
        samples = race({name: partial(attempt, name, prepare) for name in paths}, setting.rounds)
        yield Result(f"Resume in a new process, {cache}", samples, fastest(samples), 0.7)


def _saved_by_each(setting: Setting) -> dict[str, Path]:
    run, folder = setting.run, setting.folder
    optimizer = torch.optim.AdamW(run.model.parameters(), fused=True)
    optimizer.state = run.optimizer.state
    ckptfmt.torch.save(ckptfmt.Manager(folder / "run"), run.model, optimizer)
    safetensors.torch.save_file(run.tensors(), folder / "run.safetensors")
    saved = {"model": run.model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(saved, folder / "run.pt")
    return {
        OURS: folder / "run",
        "safetensors": folder / "run.safetensors",
        "torch.load(mmap=True)": folder / "run.pt",
        **setting.peers({"torch.load": folder / "run.pt"}),
    }
