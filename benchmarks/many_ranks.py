"""The size and opening time of a checkpoint of 70B parameters from 1,024 ranks, simulated.

Usage: python -m benchmarks.many_ranks [FOLDER]. The manifest is written by the real code, and
so is one rank's shard. The other shards are sparse files of the right size, and hold nothing.
"""

import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import ckptfmt
from ckptfmt import Checkpoint, DType, Group, Optimizer, Tensor
from ckptfmt._live import generators, per_rank
from ckptfmt._model.flat import entries, slot_name
from ckptfmt._model.pieces import Box, Grid
from ckptfmt._model.tensor import filled
from ckptfmt._native import folder_writer, schema, shards
from ckptfmt._native.folder_writer import Written
from ckptfmt._storage.output import WriteOptions, writing

RANKS = 1024
MOMENTS = ("exp_avg", "exp_avg_sq")
TORCH_RNG = ("state/global_rng/torch", (5056,))


def shapes() -> dict[str, tuple[int, ...]]:
    """A decoder with the dimensions of Llama 3 70B."""
    width, inner, keys, words = 8192, 28672, 1024, 128256
    layer = {
        **{f"attention.{name}": (width, width) for name in ("q_proj", "o_proj")},
        **{f"attention.{name}": (keys, width) for name in ("k_proj", "v_proj")},
        **{f"mlp.{name}": (inner, width) for name in ("gate_proj", "up_proj")},
        "mlp.down_proj": (width, inner),
        **dict.fromkeys(("input_norm", "output_norm"), (width,)),
    }
    found = {"embedding": (words, width), "norm": (width,), "head": (words, width)}
    found |= {f"layers.{n}.{name}": shape for n in range(80) for name, shape in layer.items()}
    return {f"{name}.weight": shape for name, shape in found.items()}


def fsdp_grid(shape: tuple[int, ...]) -> Grid:
    rows = -(-shape[0] // RANKS)
    return Grid.in_runs(shape, rows * int(np.prod(shape[1:])))


def write(folder: Path) -> None:
    keys = {
        key: shape
        for name, shape in shapes().items()
        for key in (name, *(slot_name("main", name, slot) for slot in MOMENTS))
    }
    grids = {shape: fsdp_grid(shape) for shape in keys.values()}
    with writing(folder, WriteOptions(fsync=False)) as output:
        folder_writer.enter(output)
        pieces = {
            key: filled(DType.FLOAT32, grids[shape].box((0,) * len(shape)).shape, 1)
            for key, shape in keys.items()
        }
        pieces[TORCH_RNG[0]] = filled(DType.UINT8, TORCH_RNG[1], 1)
        listed = [shards.write(output, "00000-000", pieces)]
        for rank in range(1, RANKS):
            listed.append(
                schema.ShardEntry(f"shard-{rank:05}-000-{rank:016x}.ckptfmt", listed[0].size)
            )
            with open(folder / listed[-1].name, "wb") as file:
                file.truncate(listed[-1].size)
        names = [shard.name for shard in listed]

        def written(key: str, dtype: DType, grid: Grid, homes: list[str]) -> Tensor:
            blob = Written(dtype.nbytes(grid.shape), key, grid, homes[: grid.counts[0]])
            return Tensor._lazy(dtype, grid.shape, blob)

        def own_state(rank: int) -> Checkpoint:
            random.seed(rank)
            np.random.seed(rank)
            whole = Grid.around(TORCH_RNG[1], [])
            torch_rng = written(TORCH_RNG[0], DType.UINT8, whole, [names[rank]])
            rng = {**generators.global_state(), "torch": torch_rng}
            return Checkpoint(state={"global_rng": rng, "loader": {"position": 1000, "rank": rank}})

        tensors = {k: written(k, DType.FLOAT32, grids[s], names) for k, s in keys.items()}
        slots = {
            name: {
                "step": np.array(1000, "f4"),
                **{slot: tensors[slot_name("main", name, slot)] for slot in MOMENTS},
            }
            for name in shapes()
        }
        checkpoint = Checkpoint(
            weights={name: tensors[name] for name in shapes()},
            optimizers={
                "main": Optimizer(algorithm="adamw", groups=[Group(shapes())], slots=slots)
            },
            step=1000,
            state=per_rank.merged(map(own_state, range(RANKS)), lambda _: None).state,
        )
        folder_writer.write(checkpoint, output, listed)


def seconds(job) -> float:
    times = []
    for _ in range(5):
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main(folder: Path) -> None:
    write(folder)

    def open_and_read_a_piece() -> None:
        with ckptfmt.load(folder) as checkpoint:
            assert checkpoint.weights["norm.weight"][:8].all()

    with ckptfmt.load(folder) as checkpoint:
        parameters = sum(tensor.size for tensor in checkpoint.weights.values())
        tensors = [entry.tensor for entry in entries(checkpoint)]
    pieces = sum(len(list(t._blob.grid.cells(Box.whole(t.shape)))) for t in tensors)
    with open(min(folder.glob("shard-00000-000-*")), "rb") as shard:
        header = int.from_bytes(shard.read(8), "little")
    rows = {
        "parameters": f"{parameters / 1e9:.1f} billion",
        "tensor data": f"{sum(tensor.nbytes for tensor in tensors) / 1e9:.0f} GB",
        "pieces": f"{pieces:,}",
        "the manifest": f"{(folder / folder_writer.MANIFEST).stat().st_size / 1e6:.1f} MB",
        "one shard's header": f"{header / 1e6:.2f} MB",
        "opening": f"{seconds(lambda: ckptfmt.load(folder).close()):.2f} s",
        "opening, and reading from one shard": f"{seconds(open_and_read_a_piece):.2f} s",
    }
    print("| What | Figure |\n|---|---|")
    print("\n".join(f"| {what} | {figure} |" for what, figure in rows.items()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as scratch:
        main(Path(scratch))
