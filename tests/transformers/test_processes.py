"""A Trainer, and a loop of Accelerate's, on two processes."""

import gc
import os
import warnings

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch.utils.data import DataLoader

import ckptfmt.torch
from ckptfmt.transformers import Checkpointer, latest
from tests.converters.helpers import anatomy
from tests.torch.distributed.conftest import on_ranks  # noqa: F401
from tests.transformers.runs import Kill, Killed, outcome, trainer

pytestmark = pytest.mark.xdist_group("transformers")


def describe_ranks():
    """Accelerate reads these, and then takes the group that is already there."""
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")


def stock_and_resumed(folder, background):
    describe_ranks()
    gc.freeze()
    warnings.filterwarnings("ignore", "skipped .* did not finish")
    settings = {"per_device_train_batch_size": 2, "save_total_limit": 1}
    stock = trainer(folder / "stock", save_strategy="no", **settings)
    assert stock.args.world_size == 2
    expected = outcome(stock)
    for kill in (Kill(3), Kill(8, "on_save")):
        checkpointer = Checkpointer(background=background)
        with pytest.raises(Killed):
            trainer(folder, kill, checkpointer, **settings).train(latest(folder))
        checkpointer.wait()
        dist.barrier()
    assert latest(folder) == str(folder / "checkpoint-6")
    actual = outcome(
        trainer(folder, Checkpointer(background=background), **settings), latest(folder)
    )
    assert latest(folder) == str(folder / "checkpoint-10")
    return actual == expected


@pytest.mark.parametrize("background", [False, True], ids=["foreground", "background"])
def test_a_trainer_on_two_processes_ends_as_a_stock_one(on_ranks, tmp_path, background):  # noqa: F811
    assert on_ranks(2, stock_and_resumed, tmp_path, background) == [True, True]


def accelerate_loop(folder, seed, stop=None):
    """The manual's recipe, with a scheduler: two epochs of five batches on each process."""
    torch.manual_seed(seed + dist.get_rank())
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    assert accelerator.num_processes == 2
    model = torch.nn.Sequential(torch.nn.Dropout(0.3), torch.nn.Linear(4, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    loader = DataLoader(torch.arange(80.0).view(20, 4), 2, shuffle=True)
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
    objects = {"scheduler": scheduler, "loader": ckptfmt.torch.ResumableLoader(loader)}
    with ckptfmt.Manager(folder, keep_last=1) as manager:
        restored = ckptfmt.torch.resume(manager, model, optimizer, **objects)
        for epoch in range(restored.epoch if restored else 0, 2):
            for batch in objects["loader"]:
                with accelerator.accumulate(model):
                    accelerator.backward(model(batch).square().mean())
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
                if accelerator.sync_gradients:
                    ckptfmt.torch.save(manager, model, optimizer, epoch=epoch, **objects)
                    if manager.steps() == [stop]:
                        return None
    return anatomy([model.state_dict(), optimizer.state_dict()])


def unbroken_and_resumed(folder):
    describe_ranks()
    expected = accelerate_loop(folder / "unbroken", 0)
    for seed, stop in enumerate([1, 3, 5]):
        assert accelerate_loop(folder / "resumed", seed, stop) is None
    return accelerate_loop(folder / "resumed", 9) == expected


def test_the_accelerate_recipe_resumes_exactly_on_two_processes(on_ranks, tmp_path):  # noqa: F811
    assert on_ranks(2, unbroken_and_resumed, tmp_path) == [True, True]
