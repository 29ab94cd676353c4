"""Ways in which ranks could come to disagree, or to take a part for the whole."""

import os
import shutil
import threading

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

import ckptfmt
import ckptfmt.torch
from ckptfmt import CheckpointWarning, Manager, RefusedError
from tests.s3 import ONE_SERVER
from tests.torch.distributed.training import Run, assert_equal, stored

pytestmark = ONE_SERVER


def save_from_two_meshes(path):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("stage", "data"))
    torch.manual_seed(dist.get_rank() // 2)
    model = fully_shard(torch.nn.Linear(4, 4), mesh=mesh["data"])
    with pytest.raises(ckptfmt.CheckpointError, match="on one device mesh than on another"):
        ckptfmt.torch.save(path, model)
    with pytest.raises(dcp.CheckpointException, match="on one device mesh than on another"):
        dcp.save({"model": model}, storage_writer=ckptfmt.torch.StorageWriter(path))
    ckptfmt.torch.save(path, {f"stage{dist.get_rank() // 2}": model})
    ckptfmt.torch.restore(path, {f"stage{dist.get_rank() // 2}": model})
    return list(ckptfmt.load(path).weights)


def test_layers_of_one_name_on_two_meshes_are_not_mixed(on_ranks, tmp_path):
    names = [f"stage{stage}.{name}" for stage in "01" for name in ("weight", "bias")]
    assert on_ranks(4, save_from_two_meshes, tmp_path) == [names] * 4


def destroy_too_soon(folder):
    run, manager = Run("ddp"), Manager(folder, keep_last=1, background=True)
    run.train(1).save(manager)
    manager.wait()
    destroyed, prepare = threading.Event(), manager._write
    manager._write = lambda *arguments: (destroyed.wait(), prepare(*arguments))
    run.train(1).save(manager)
    dist.destroy_process_group()
    destroyed.set()
    with pytest.raises(ckptfmt.CheckpointError, match="destroyed during a background save"):
        manager.wait()
    return manager.steps()


def test_a_save_that_outlives_its_process_group_replaces_nothing(on_ranks, tmp_path):
    assert on_ranks(2, destroy_too_soon, tmp_path) == [[1], [1]]


def restore_unlike(folder):
    run = Run("fsdp")
    for name in "01":
        run.train(1).save(folder / name)
    with pytest.raises(RefusedError, match=r"different checkpoints, of the steps \[1, 2\]"):
        run.restore(folder / str(dist.get_rank()))
    with pytest.raises(FileNotFoundError, match="absent.toml"):
        run.restore(folder / "0", rules=folder / "absent.toml" if dist.get_rank() else None)
    return True


def test_ranks_that_restore_different_things_all_refuse(on_ranks, tmp_path):
    assert on_ranks(2, restore_unlike, tmp_path) == [True, True]


def save_after_evaluating(folder):
    run = Run("fsdp").train(1)
    with Manager(folder / "a", background=True) as a, Manager(folder / "b", background=True) as b:
        for manager in (a, b):
            with torch.no_grad():
                run.model.eval()(torch.ones(2, 5))
            run.save(manager)
    return run.values()


def test_two_background_managers_after_a_forward_pass(on_ranks, tmp_path):
    values = on_ranks(2, save_after_evaluating, tmp_path)[0]
    for name in "ab":
        assert_equal(stored(Manager(tmp_path / name).path(1)), values)


def roll_back(path):
    run = Run("fsdp").train(1)
    run.save(path)
    expected = run.train(1).values()
    run.model.set_requires_gradient_sync(False)
    run.model(torch.full((2, 5), torch.nan)).sum().backward()
    run.model.set_requires_gradient_sync(True)
    run.restore(path)
    return run.train(1).values(), expected


def test_a_restore_drops_gradients_that_fsdp_has_not_reduced(on_ranks, tmp_path):
    for pair in on_ranks(2, roll_back, tmp_path):
        assert_equal(*pair)


def grow_with_a_dict(path):
    run = Run("ddp")
    parts = {"scheduler": run.scheduler, "loader": run.loader}
    with pytest.warns(CheckpointWarning) as seen:
        ckptfmt.torch.restore(path, run.model, run.optimizer, parts=parts)
    return run.scheduler.last_epoch, run.loader.position, str(seen[0].message)


def test_growing_from_one_process_spares_only_the_loader(on_ranks, tmp_path):
    run = Run(None).train(3)
    parts = {"scheduler": run.scheduler, "loader": run.loader}
    ckptfmt.torch.save(tmp_path / "run", run.model, run.optimizer, parts=parts)
    for epoch, position, said in on_ranks(2, grow_with_a_dict, tmp_path / "run"):
        assert (epoch, position) == (3, 0)
        assert "from 1 to 2" in said


def partition(path):
    def zero(parameters, lr):
        return ZeroRedundancyOptimizer(list(parameters), torch.optim.Adam, lr=lr)

    run = Run("ddp", optimizer=zero).train(2)
    run.save(path)
    expected = run.train(4).values()
    run = Run("ddp", seed=1, optimizer=zero)
    run.restore(path)
    return run.train(4).values(), expected


def test_a_zero_redundancy_optimizer(on_ranks, tmp_path):
    for pair in on_ranks(2, partition, tmp_path):
        assert_equal(*pair)
    checkpoint = ckptfmt.load(tmp_path)
    trained = {name for name, kind in checkpoint.kinds.items() if kind == "parameter"}
    assert checkpoint.optimizers["main"].slots.keys() == trained - checkpoint.aliases.keys()


def save_at(path, steps):
    Run("fsdp").train(steps).save(path)


def test_saving_over_links_spares_what_they_lead_to(on_ranks, tmp_path):
    on_ranks(2, save_at, tmp_path / "a", 1)
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=os.symlink)
    on_ranks(2, save_at, tmp_path / "b", 2)
    assert [ckptfmt.load(tmp_path / name).step for name in "ab"] == [1, 2]
    assert all(ckptfmt.validate(tmp_path / name) for name in "ab")
