"""One of two processes that save distributed checkpoints, and what they should hold."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.utils._pytree import tree_map_only


def save(saved, folder):
    dcp.save(saved, checkpoint_id=folder)
    whole = tree_map_only(DTensor, DTensor.full_tensor, saved)
    if dist.get_rank() == 0:
        torch.save(whole, folder.with_suffix(".pt"))


def fsdp(mesh):
    """Seven rows are split as four and three, and one row leaves a rank with nothing."""
    model = nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 7), nn.Linear(7, 7), nn.Linear(7, 1))
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        model(torch.randn(4, 5)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    weights, slots = get_state_dict(model, optimizer)
    return {"model": weights, "optim": slots, "epoch": 1}


def axes(mesh):
    tensors = {
        "columns.weight": (torch.randn(3, 7), Shard(1)),
        "middle.weight": (torch.randn(2, 5, 3).bfloat16(), Shard(1)),
        "last.weight": (torch.randn(2, 3, 5, dtype=torch.float64), Shard(2)),
        "narrow.weight": (torch.randn(4, 1), Shard(1)),
        "copies.weight": (torch.randn(3, 2), Replicate()),
        # Larger than the blocks in which chunks are put together, by rows and within a row.
        "tall.weight": (torch.randn(1500, 1001), Shard(1)),
        "wide.weight": (torch.randn(2, 1_200_001), Shard(1)),
    }
    return {"model": {n: distribute_tensor(t, mesh, [how]) for n, (t, how) in tensors.items()}}


def main(folder, rank):
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    save(fsdp(mesh), folder / "fsdp")
    save(axes(mesh), folder / "axes")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
