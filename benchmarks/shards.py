"""Whether memory and speed hold as a sharded checkpoint grows from 1.5 GB to 15 GB.

`ckptfmt convert` and `ckptfmt validate` run as whole processes, from a cold cache, and the
conversion syncs its output. It needs 32 GB of free disk.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

import ckptfmt
from benchmarks import disk, processes
from benchmarks.timing import Sample, race

_TENSOR_BYTES, _SHARD_BYTES = 25_000_000, 500_000_000
_LAYERS = (20, 200)
_MOMENTS = ("exp_avg", "exp_avg_sq")
# What the machine itself makes of ten times the bytes.
_CONTROL = "cp and sync"
_MOST_MEGABYTES, _LEAST_RATIO = 250, 0.8


def make(folder: Path, layers: int, scale: float) -> None:
    """Each tensor is a window of one random array, so all differ, and none takes memory."""
    size = round(_TENSOR_BYTES * scale / 4)
    pool = np.random.default_rng(0).random(size + 3 * layers, np.float32)
    windows = (pool[start : start + size] for start in range(3 * layers))
    weights = {f"layers.{index}.weight": next(windows) for index in range(layers)}
    slots = {name: {moment: next(windows) for moment in _MOMENTS} for name in weights}
    optimizer = ckptfmt.Optimizer(algorithm="adamw", step=1, slots=slots)
    checkpoint = ckptfmt.Checkpoint(weights=weights, optimizers={"main": optimizer}, step=1)
    ckptfmt.save(checkpoint, folder, max_shard_size=round(_SHARD_BYTES * scale))


def attempt(command: str, source: Path, scale: float, checking: bool) -> Sample:
    out = disk.clear(source.parent / "out") / "converted"
    disk.evict(source)
    if command == _CONTROL:
        return processes.run("sh", "-c", 'cp -r --reflink=never "$0" "$1" && sync', source, out)
    arguments = {
        "convert": (out, "--to", "safetensors", "--max-shard-size", round(_SHARD_BYTES * scale)),
        "validate": (),
    }
    sample = processes.run(*processes.CKPTFMT, command, source, *arguments[command])
    if checking and command == "convert":
        assert ckptfmt.diff(source, out).equal
    return sample


def main(folder: Path, scale: float, rounds: int) -> None:
    sources = [folder / f"layers-{layers}" for layers in _LAYERS]
    for source, layers in zip(sources, _LAYERS, strict=True):
        make(source, layers, scale)
    sizes = [sum(file.stat().st_size for file in disk.files(source)) / 1e9 for source in sources]
    print("| Command |", *(f"{size:.3g} GB |" for size in sizes), "Ratio of speeds | Met |")
    print("|---|---|---|---|---|")
    for command in ("convert", "validate", _CONTROL):
        attempts = {source: partial(attempt, command, source, scale) for source in sources}
        samples = race(attempts, rounds).values()
        seconds = [median(sample.seconds for sample in runs) for runs in samples]
        peaks = [max(sample.megabytes for sample in runs) for runs in samples]
        speeds = [size / time for size, time in zip(sizes, seconds, strict=True)]
        cells = [f"{s:.2f} GB/s in {peak:.0f} MB |" for s, peak in zip(speeds, peaks, strict=True)]
        ratio = speeds[1] / speeds[0]
        is_met = ratio >= _LEAST_RATIO and max(peaks) <= _MOST_MEGABYTES
        verdict = "" if command == _CONTROL else "yes" if is_met else "no"
        print(f"| {command} |", *cells, f"{ratio:.2f} | {verdict} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.shards", description=__doc__)
    parser.add_argument("--rounds", type=int, default=1, help="after one to warm up and check")
    parser.add_argument("--scale", type=float, default=1, help="of the tensors and the shards")
    parser.add_argument("--folder", help="where to write, on a real disk; by default, in TMPDIR")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        main(Path(scratch), options.scale, options.rounds)
