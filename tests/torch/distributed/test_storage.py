"""The storage writer and reader, under torch.distributed.checkpoint's own calls."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_state_dict,
)

import ckptfmt
from ckptfmt.torch import StorageReader, StorageWriter
from tests.s3 import ONE_SERVER
from tests.torch.distributed.training import Run, assert_equal, stored

pytestmark = [ONE_SERVER, pytest.mark.filterwarnings("ignore:torch.distributed is")]


def state_of(run, flattened=False):
    options = StateDictOptions(flatten_optimizer_state_dict=flattened)
    weights, slots = get_state_dict(run.model, run.optimizer, options=options)
    rank = dist.get_rank()
    local = {
        "rng": torch.get_rng_state(),
        "position": (rank, torch.tensor(rank)),
        f"rank{rank}": rank,
    }
    return {"model": weights, "optimizer": slots, "own": local}


def save(kind, path, flattened, in_background):
    run = Run(kind).train(3)
    state = state_of(run, flattened)
    if in_background:
        group = dist.new_group(backend="gloo")
        dcp.async_save(state, storage_writer=StorageWriter(path), process_group=group).result()
    else:
        dcp.save(state, storage_writer=StorageWriter(path))
    return run.values(), torch.get_rng_state().tolist()


def load(kind, path, flattened):
    run = Run(kind, seed=1)
    state = state_of(run, flattened)
    state["own"]["position"] = None
    if dist.get_rank() == 2:
        del state["own"]["rank2"]
    resized = pytest.warns(ckptfmt.CheckpointWarning, match="2 ranks saved this run and 3")
    with resized if dist.get_world_size() == 3 else torch.no_grad():
        dcp.load(state, storage_reader=StorageReader(path))
    options = StateDictOptions(flatten_optimizer_state_dict=flattened)
    parts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
    set_state_dict(run.model, run.optimizer, **parts, options=options)
    assert state["own"]["position"] == (dist.get_rank() % 2,) * 2
    return run.values(), state["own"]["rng"].tolist()


@pytest.mark.parametrize(
    ("kind", "flattened", "in_background"),
    [("fsdp", False, False), ("fsdp", True, True), ("ddp", False, False), ("tp", False, False)],
)
def test_every_rank_gets_its_own_back(on_ranks, tmp_path, kind, flattened, in_background):
    saved = on_ranks(2, save, kind, tmp_path, flattened, in_background)
    assert_equal(stored(tmp_path), saved[0][0])
    assert ckptfmt.load(tmp_path).step == 3
    for size, expected in ((2, saved), (3, [*saved, saved[0]]))[: 1 + (kind == "fsdp")]:
        loaded = on_ranks(size, load, kind, tmp_path, flattened)
        for (values, rng), (its_values, its_rng) in zip(loaded, expected, strict=True):
            assert_equal(values, its_values)
            assert rng == its_rng


def save_unlike(path):
    state = {"model": {"w": torch.full((100_000,), float(dist.get_rank()))}}
    with pytest.raises(dcp.CheckpointException, match="'model.w' differs between the ranks"):
        dcp.save(state, storage_writer=StorageWriter(path))
    return True


def test_large_tensors_that_differ_are_not_taken_for_replicas(on_ranks, tmp_path):
    assert on_ranks(2, save_unlike, tmp_path / "run") == [True, True]
    assert not list(tmp_path.iterdir())


def test_a_new_optimizer_is_not_loaded_without_its_slots(tmp_path):
    old, new = Run(None).train(1), Run(None)
    dcp.save({"optimizer": old.optimizer.state_dict()}, storage_writer=StorageWriter(tmp_path))
    with pytest.raises(dcp.CheckpointException, match="without 'optimizer.state.0.step'"):
        dcp.load({"optimizer": new.optimizer.state_dict()}, storage_reader=StorageReader(tmp_path))


def test_keys_that_the_planner_made_text_are_pointed_out(tmp_path):
    with pytest.warns(ckptfmt.CheckpointWarning, match="'scheduler.milestones'"):
        dcp.save({"scheduler": Run(None).scheduler}, storage_writer=StorageWriter(tmp_path))


def test_a_flipped_bit_or_another_dtype_is_refused(tmp_path):
    dcp.save({"w": torch.ones(4)}, storage_writer=StorageWriter(tmp_path))
    with pytest.raises(dcp.CheckpointException, match="saved as float32, not torch.float16"):
        dcp.load({"w": torch.zeros(4).half()}, storage_reader=StorageReader(tmp_path))
    [shard] = tmp_path.glob("shard-*")
    shard.write_bytes(shard.read_bytes()[:-1] + b"\xbf")
    with pytest.raises(dcp.CheckpointException, match="'w' is damaged"):
        dcp.load({"w": (live := torch.zeros(4))}, storage_reader=StorageReader(tmp_path))
    assert not live.any()


def test_the_reader_takes_any_format(tmp_path):
    old, new = Run(None).train(1), Run(None, seed=1)
    torch.save({"model": old.model.state_dict()}, tmp_path / "run.pt")
    dcp.load({"model": new.model}, storage_reader=StorageReader(tmp_path / "run.pt"))
    torch.testing.assert_close(new.model.state_dict(), old.model.state_dict(), rtol=0, atol=0)
