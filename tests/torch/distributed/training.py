"""A small run under each kind of parallelism."""

import random

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import ckptfmt.torch
from ckptfmt._model.flat import entries
from tests.required import is_met

if not is_met("torch>=2.8"):  # FSDP runs on the CPU once its stand-in for a stream has these.
    torch.cpu.Stream.record_event = lambda stream: torch.cpu.Event()
    torch.cpu.Stream.wait_event = lambda stream, event: None


class Net(nn.Module):
    """Seven rows split unevenly, and one row leaves all ranks but one with nothing."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.drop = nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Dropout(0.2)
        self.up, self.down = nn.Linear(7, 8), nn.Linear(8, 7)
        self.tied, self.twin, self.last = nn.Linear(7, 7), nn.Linear(7, 7), nn.Linear(7, 1)
        self.twin.weight = self.tied.weight

    def forward(self, x):
        x = self.drop(self.norm(self.first(x)))
        return self.last(self.twin(self.tied(self.down(self.up(x).relu()))))


def parallel(model, kind):
    size, plan = dist.get_world_size(), {"up": ColwiseParallel(), "down": RowwiseParallel()}
    if kind == "ddp":
        return DistributedDataParallel(model, broadcast_buffers=False)
    if kind == "tp":
        return parallelize_module(model, init_device_mesh("cpu", (size,)), plan)
    if kind == "fsdp":
        return fully_shard(model, mesh=init_device_mesh("cpu", (size,)))
    mesh = init_device_mesh("cpu", (size // 2, 2), mesh_dim_names=("outer", "inner"))
    if kind == "hsdp":
        return fully_shard(model, mesh=mesh)
    return fully_shard(parallelize_module(model, mesh["inner"], plan), mesh=mesh["outer"])


class Run:
    def __init__(self, kind, seed=0, optimizer=torch.optim.AdamW):
        torch.manual_seed(seed)
        self.model = parallel(Net(), kind) if kind else Net()
        self.optimizer = optimizer(self.model.parameters(), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [2, 5])
        # The ranks of a tensor-parallel group must see the same data, and draw the same numbers.
        rank, size = (dist.get_rank(), dist.get_world_size()) if kind else (0, 1)
        width = {"tp": size, "fsdp+tp": 2}.get(kind, 1)
        rank, size = rank // width, size // width
        data = torch.randn(96, 5, generator=torch.Generator().manual_seed(1))
        sampler = DistributedSampler(data, size, rank)
        self.loader = ckptfmt.torch.ResumableLoader(DataLoader(data, 3, sampler=sampler))
        self.batches = self._epochs()
        for reseed in (torch.manual_seed, random.seed, np.random.seed):
            reseed(100 * seed + rank)

    def _epochs(self):
        while True:
            yield from self.loader

    def backward(self):
        self.model(next(self.batches) * random.random()).square().mean().backward()

    def train(self, steps):
        for _ in range(steps):
            self.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.scheduler.step()
        return self

    def save(self, destination, **options):
        objects = {"scheduler": self.scheduler, "loader": self.loader}
        ckptfmt.torch.save(destination, self.model, self.optimizer, **objects, **options)

    def restore(self, source, **options):
        objects = {"scheduler": self.scheduler, "loader": self.loader}
        restored = ckptfmt.torch.restore(source, self.model, self.optimizer, **objects, **options)
        self.batches = self._epochs()
        return restored

    def values(self):
        """Every weight and slot, by flat name, gathered by torch."""
        model = getattr(self.model, "module", self.model)
        tensors = dict(model.state_dict())
        for name, parameter in model.named_parameters():
            for slot, value in self.optimizer.state.get(parameter, {}).items():
                tensors[f"optimizers/main/{name}/{slot}"] = value
        return {name: whole(value) for name, value in tensors.items()}


def stored(path):
    with ckptfmt.load(path) as checkpoint:
        return {e.name: e.tensor.numpy() for e in entries(checkpoint) if e.part != "state"}


def whole(value):
    return (value.full_tensor() if isinstance(value, DTensor) else value).detach().numpy().copy()


def assert_equal(a, b):
    assert a.keys() == b.keys()
    for name in a:
        np.testing.assert_array_equal(a[name], b[name], name, strict=True)
