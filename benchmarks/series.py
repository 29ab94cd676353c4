"""Peak resident memory of `average` and `report`, on five saves of 1.5 GB.

Usage: python -m benchmarks.series [FOLDER]. The saves are sparse files, so it needs 2 GB there.
"""

import json
import struct
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import processes

# A third of the bytes are in one weight.
SIZES = {"embed.weight": 125_000_000} | {f"h.{index}.w": 5_000_000 for index in range(50)}


def make_save(path: Path, seed: int) -> None:
    """Write a safetensors file in which each tensor begins with noise, and goes on as a hole."""
    header, end = {}, 0
    for name, size in SIZES.items():
        start, end = end, end + 4 * size
        header[name] = {"dtype": "F32", "shape": [size // 1000, 1000], "data_offsets": [start, end]}
    text, random = json.dumps(header).encode(), np.random.default_rng(seed)
    with path.open("wb") as file:
        data_start = file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(data_start + end)
        for entry in header.values():
            file.seek(data_start + entry["data_offsets"][0])
            file.write(random.normal(size=100_000).astype("<f4").tobytes())


def main(folder: Path) -> None:
    saves = [folder / f"{seed}.safetensors" for seed in range(5)]
    for seed, path in enumerate(saves):
        make_save(path, seed)
    for command, output in (("average", "mean.ckptfmt"), ("report", "report.html")):
        sample = processes.run(*processes.CKPTFMT, command, *saves, "-o", folder / output)
        print(f"{command}: {sample.megabytes:.0f} MB", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as scratch:
        main(Path(scratch))
