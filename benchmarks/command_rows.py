"""The commands as whole processes, from the interpreter's start to its exit."""

import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import onnx
import safetensors.torch
import torch

from benchmarks import disk, processes
from benchmarks.libraries import Ours
from benchmarks.processes import CKPTFMT
from benchmarks.results import OURS, Result
from benchmarks.setting import Setting
from benchmarks.timing import Sample, race
from benchmarks.workload import digests

_SCRIPT = Path(__file__).parent / "scripts" / "convert.py"
_MOST_MEGABYTES = 150
# A run of a tenth of a second is cheap to repeat, and easily disturbed.
_SHORT_RUNS_A_ROUND = 3


def to_safetensors(setting: Setting) -> Iterator[Result]:
    """ztensor takes no part: it can't read an optimizer's state dict."""
    samples = _converting(setting, "safetensors", _safetensors_values)
    yield Result("Convert .pt to safetensors", samples, "script", 0.35, _MOST_MEGABYTES)


def to_onnx(setting: Setting) -> Iterator[Result]:
    samples = _converting(setting, "onnx", _onnx_values)
    yield Result("Convert .pt to ONNX", samples, "script", 0.3, _MOST_MEGABYTES)


def inspect(setting: Setting) -> Iterator[Result]:
    Ours(setting.run).save(native := setting.folder / "run.ckptfmt", fsync=True)
    files = {"a native file": native, "a .pt file": _torch_file(setting)}
    imports = {"import numpy": "numpy", **setting.peers({"import torch": "torch"})}
    commands = {kind: (*CKPTFMT, "inspect", path) for kind, path in files.items()}
    commands |= {
        name: (sys.executable, "-c", f"import {module}") for name, module in imports.items()
    }
    attempts = {name: lambda _, line=line: processes.run(*line) for name, line in commands.items()}
    samples = race(attempts, setting.rounds * _SHORT_RUNS_A_ROUND)
    for kind in files:
        shown = {OURS: samples[kind], **{name: samples[name] for name in imports}}
        yield Result(f"Inspect {kind}", shown, "import numpy", 2)


def _torch_file(setting: Setting) -> Path:
    run, path = setting.run, setting.folder / "run.pt"
    torch.save({"model": run.model.state_dict(), "optimizer": run.optimizer.state_dict()}, path)
    disk.evict(path)
    disk.preload(path)
    return path


def _converting(
    setting: Setting, format: str, values: Callable[[Path], Iterable[torch.Tensor]]
) -> dict[str, list[Sample]]:
    commands = {
        OURS: (*CKPTFMT, "convert", "--no-fsync"),
        "script": (sys.executable, _SCRIPT, f"to_{format}"),
        **setting.peers({"dd": ("sh", "-c", 'dd if="$0" of="$1" bs=4194304')}),
    }
    source = _torch_file(setting)
    wanted = set(digests(tensor for tensor in setting.run.tensors().values() if tensor.ndim))

    def attempt(name: str, checking: bool) -> Sample:
        path = disk.clear(setting.folder / "out") / f"out.{format}"
        disk.preload(source)
        sample = processes.run(*commands[name], source, path)
        if checking and name != "dd":  # Each names the moments in its own way.
            assert wanted <= set(digests(values(path))), f"{name} lost values"
        return sample

    return race({name: partial(attempt, name) for name in commands}, setting.rounds)


def _safetensors_values(path: Path) -> Iterable[torch.Tensor]:
    return safetensors.torch.load_file(path).values()


def _onnx_values(path: Path) -> Iterable[torch.Tensor]:
    initializers = onnx.load(path).graph.initializer
    return (torch.tensor(onnx.numpy_helper.to_array(tensor)) for tensor in initializers)
