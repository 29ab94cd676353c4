"""A Trainer, and a loop of Accelerate's, on two processes."""

import gc
import os
import warnings

import pytest
import torch.distributed as dist

from ckptfmt.transformers import Checkpointer, latest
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
