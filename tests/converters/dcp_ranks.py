"""One of two processes that save distributed checkpoints, and what they should hold."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.utils._pytree import tree_map_only

import ckptfmt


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


def plain_run(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 7), nn.Linear(7, 7))
    return model, lambda: torch.optim.AdamW(model.parameters(), lr=0.01 * (seed + 1))


def train(model, optimizer, steps):
    """Both ranks get the same batches, so their mean gradient is that of one process."""
    for step in steps:
        batch = torch.randn(4, 5, generator=torch.Generator().manual_seed(step))
        model(batch).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def go_on_from_torch_save(mesh, folder):
    """Save the weights of a plain run, and of its FSDP2 sequel, which only stock torch loads."""
    model, make_optimizer = plain_run(0)
    train(model, optimizer := make_optimizer(), range(3))
    if dist.get_rank() == 0:
        saved = {"model": model.state_dict(), "optim": optimizer.state_dict(), "step": 3}
        torch.save(saved, folder / "plain.pt")
        ckptfmt.convert(folder / "plain.pt", folder / "converted", format="dcp", fsync=False)
    dist.barrier()
    train(model, optimizer, range(3, 6))

    sequel, make_optimizer = plain_run(1)
    fully_shard(sequel, mesh=mesh)
    weights, slots = get_state_dict(sequel, optimizer := make_optimizer())
    state = {"model": weights, "optim": slots, "step": 0}
    dcp.load(state, checkpoint_id=folder / "converted")
    set_state_dict(sequel, optimizer, model_state_dict=weights, optim_state_dict=state["optim"])
    train(sequel, optimizer, range(state["step"], 6))
    save({"plain": model.state_dict(), "sequel": sequel.state_dict()}, folder / "later")


def main(folder, rank):
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    save(fsdp(mesh), folder / "fsdp")
    save(axes(mesh), folder / "axes")
    go_on_from_torch_save(mesh, folder)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
