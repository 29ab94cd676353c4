"""Four processes that each torch.save their own DTensors, and what those make together."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._pytree import tree_map_only


def save(folder, files):
    """Save objects, each under a pattern for its file's name, and all their whole tensors."""
    folder.mkdir(exist_ok=True)
    for pattern, saved in files.items():
        torch.save(saved, folder / pattern.format(dist.get_rank()))
    whole = tree_map_only(DTensor, DTensor.full_tensor, list(files.values()))
    if dist.get_rank() == 0:
        torch.save(whole, folder.with_suffix(".pt"))


def network():
    """Seven rows are split unevenly, and one row leaves three ranks with nothing."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(5, 8), nn.Linear(8, 7), nn.Linear(7, 7), nn.Linear(7, 7), nn.Linear(7, 1)
    )
    model[3].weight = model[2].weight
    model.register_buffer("seen", torch.tensor(0))
    return model


def trained(model, mesh):
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    for _ in range(2):
        model(torch.randn(4, 5)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 2}


def main(rank, folder):
    store = dist.FileStore(str(folder / "store"), 4)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=4)
    line = init_device_mesh("cpu", (4,))
    square = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))

    run = trained(network(), line)
    save(folder / "plain", {"rank{}.pt": run | {"loader": {"position": 10 + rank}}})
    apart = {
        "model_world_size_4_rank_{}.pt": run["model"],
        "optim_world_size_4_rank_{}.pt": run["optimizer"],
        "extra_state_world_size_4_rank_{}.pt": {"lr_scheduler": {"last_epoch": 2}, "rng": rank},
    }
    save(folder / "apart", apart)
    save(folder / "hybrid", {"step2-{:03}.pt": trained(network(), square)})
    plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
    parallel = parallelize_module(network(), square["tensor"], plan)
    save(folder / "parallel", {"rank_{}_of_4.pt": trained(parallel, square["data"])})

    placements = {
        "twice.weight": [Shard(0), Shard(0)],
        "crossed.weight": [Shard(1), Shard(0)],
        "copies.weight": [Replicate(), Replicate()],
    }
    values = torch.randn(7, 5).bfloat16()
    tensors = {name: distribute_tensor(values, square, how) for name, how in placements.items()}
    save(folder / "axes", {"{}.pt": tensors})
    save(folder / "partial", {"{}.pt": {"w": DTensor.from_local(values, line, [Partial()])}})
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.optim.AdamW([torch.zeros(1)])  # Its slow imports are then shared by the ranks.
    torch.multiprocessing.start_processes(main, [Path(sys.argv[1])], 4, start_method="fork")
