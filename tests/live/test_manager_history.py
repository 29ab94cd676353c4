"""What a Manager makes of a run's history: rollbacks, other runs, NaN, damage and old folders."""

import os
import shutil
import uuid

import ml_dtypes
import numpy as np
import pytest
import torch

import ckptfmt
import ckptfmt.torch
from ckptfmt import Checkpoint, CheckpointWarning, DType, Manager, Origin
from ckptfmt._files.runs.health import find_faults
from ckptfmt._native import folder_writer

pytestmark = pytest.mark.filterwarnings("error::ckptfmt.CheckpointWarning")


def at(step, value=1.0, **state):
    return Checkpoint(weights={"w": np.full(100, value, "f4")}, step=step, state=state)


def filled(folder, steps, **rules):
    manager = Manager(folder, **rules)
    for step in steps:
        manager.save(at(step))
    return manager


def without_records(folder, checkpoints):
    """Write a folder as releases did whose saves had no record: plain files, named by step."""
    for checkpoint in checkpoints:
        ckptfmt.save(checkpoint, folder / f"step-{checkpoint.step:08}.ckptfmt")


def flip_last_byte(path):
    written, data = path.stat().st_mtime, path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    os.utime(path, (written + 1, written + 1))


@pytest.fixture(params=["files", "shards", "object store"])
def new_manager(request, tmp_path):
    folder = f"memory://{uuid.uuid4().hex}" if request.param == "object store" else tmp_path
    shard_size = None if request.param == "files" else 300
    return lambda **rules: Manager(folder, max_shard_size=shard_size, **rules)


def test_abandoned_saves_are_not_resumed_and_go_once_they_are_passed(new_manager):
    manager = new_manager(keep_last=2)
    for step in (800, 900):
        manager.save(at(step))
    manager.load(step=800).close()
    manager.save(at(850))
    assert (new_manager().load().step, manager.steps()) == (850, [800, 850, 900])
    for step in (950, 1000):
        manager.save(at(step))
    assert sorted(manager._run.listing()) == ["step-00000950.ckptfmt", "step-00001000.ckptfmt"]


def test_a_rollback_outlives_the_save_that_made_it(new_manager):
    manager = new_manager()
    for step in (1, 3, 2):
        manager.save(at(step))
    manager.delete(2)
    assert new_manager().load().step == 1
    manager.delete(1)
    with pytest.warns(CheckpointWarning, match="abandoned by a rollback"):
        assert new_manager().load().step == 3
    with pytest.raises(FileNotFoundError, match="no save of step 1"):
        manager.delete(1)
    with pytest.raises(FileNotFoundError, match="no save of step 2 here; the steps are 3"):
        manager.load(step=2)


def test_a_second_run_saves_beside_the_first(new_manager):
    first, second = new_manager(), new_manager(keep_last=1)
    for step in (1, 2, 3):
        first.save(at(step, run="first"))
    with pytest.warns(CheckpointWarning, match="starts a new run"):
        second.save(at(1, run="second"))
    assert ckptfmt.load(second.save(at(2, run="second"))).state == {"run": "second"}
    assert ckptfmt.load(first.folder).state == {"run": "second"}
    second.save(at(4, run="second"))
    runs = [ckptfmt.load(second.path(step)).state["run"] for step in second.steps()]
    assert runs == ["first", "first", "first", "second"]


def test_a_warm_start_is_a_new_run(tmp_path):
    filled(tmp_path, [10, 20])
    manager = Manager(tmp_path, keep_last=1)
    manager.load().close()
    with pytest.warns(CheckpointWarning, match="starts a new run"):
        manager.save(at(5))
    manager.save(at(30))
    assert manager.steps() == [10, 20, 30]


def test_the_best_of_another_run_is_warned_of(tmp_path):
    Manager(tmp_path).save(at(1, loss=1))
    manager = Manager(tmp_path, metric="loss")
    manager.save(at(2, loss=2))
    with pytest.warns(CheckpointWarning, match="another run"):
        assert manager.load_best().step == 1


RESTARTS = {
    "load": lambda manager, *live: manager.load(),
    "restore": ckptfmt.torch.restore,
    "resume": ckptfmt.torch.resume,
    "restore a path": lambda manager, *live: ckptfmt.torch.restore(manager.path(2), *live),
    "restore the folder": lambda manager, *live: ckptfmt.torch.restore(manager.folder, *live),
}


@pytest.fixture
def live():
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


@pytest.mark.parametrize("has_records", [True, False])
@pytest.mark.parametrize("restart", RESTARTS)
def test_pruning_goes_on_after_a_restart(tmp_path, live, restart, has_records):
    first = Manager(tmp_path)
    for step in (1, 2):
        ckptfmt.torch.save(first if has_records else first.path(step), *live, step=step)
    manager = Manager(tmp_path, keep_last=2)
    RESTARTS[restart](manager, *live)
    ckptfmt.torch.save(manager, *live, step=3)
    assert manager.steps() == [2, 3]


def test_a_restore_by_path_may_come_before_the_manager(tmp_path, live):
    first = Manager(tmp_path)
    for step in (1, 2, 4):
        ckptfmt.torch.save(first, *live, step=step)
    ckptfmt.torch.restore(first.path(2), *live)
    manager = Manager(tmp_path, keep_last=1)
    ckptfmt.torch.save(manager, *live, step=3)
    assert (manager.steps(), Manager(tmp_path).load().step) == ([3, 4], 3)


def test_a_look_or_a_failed_restore_continues_nothing(tmp_path, live):
    first = Manager(tmp_path, metric="loss")
    for step in (1, 2):
        ckptfmt.torch.save(first, *live, step=step, loss=1)
    ckptfmt.load(first.path(2))
    manager = Manager(tmp_path, keep_last=1)
    assert ckptfmt.validate(tmp_path).ok
    assert manager.load_best().step == 1
    with pytest.raises(ckptfmt.RefusedError):
        ckptfmt.torch.restore(manager, torch.nn.Linear(3, 3), live[1])
    with pytest.warns(CheckpointWarning, match="never pruned"):
        manager.save(at(3))
    assert manager.steps() == [1, 2, 3]


@pytest.mark.parametrize("name", ["", "step-00000002.ckptfmt"])
def test_a_load_by_path_adopts_no_run_and_says_so_once(tmp_path, name):
    filled(tmp_path, [1, 2])
    manager = Manager(tmp_path, keep_last=1)
    ckptfmt.load(tmp_path / name).close()
    with pytest.warns(CheckpointWarning, match=r"never pruned.*load\(\)"):
        manager.save(at(2, 7))
    manager.save(at(3, 7))
    assert manager.steps() == [1, 2, 3]
    assert ckptfmt.load(manager.path(2)).weights["w"][0] == 1


@pytest.mark.parametrize("by_path", [False, True])
@pytest.mark.parametrize("use", ["fresh", "ignore", "teacher", "wider", "deeper"])
def test_a_warm_start_or_a_student_leaves_a_run_of_bare_weights_alone(tmp_path, live, use, by_path):
    model, optimizer = live
    ckptfmt.torch.save(Manager(tmp_path), model, step=1)
    manager = Manager(tmp_path, keep_last=1)
    options = {"optimizer": use} if use in ("fresh", "ignore") else {}
    ckptfmt.torch.restore(tmp_path if by_path else manager, model, **options)
    students = {
        "teacher": (model, optimizer),
        "wider": (torch.nn.Linear(2, 3),),
        "deeper": (torch.nn.Sequential(model),),
    }
    for step in (2, 3):
        ckptfmt.torch.save(manager, *students.get(use, (model,)), step=step)
    assert manager.steps() == [1, 3]


@pytest.mark.parametrize("steps", [[1], [1, 2, 3]])
def test_saves_that_lost_their_manifests_are_neither_ignored_nor_deleted(tmp_path, live, steps):
    manager = Manager(tmp_path, max_shard_size=100)
    for step in steps:
        ckptfmt.torch.save(manager, *live, step=step)
    for manifest in tmp_path.glob("*/ckptfmt.json"):
        manifest.unlink()
    shards = set(tmp_path.glob("*/*"))
    manager = Manager(tmp_path, keep_last=1, max_shard_size=100)
    with pytest.warns(CheckpointWarning, match="skipped"), pytest.raises(ckptfmt.InvalidFileError):
        ckptfmt.torch.resume(manager, *live)
    for step in (1, 4):
        manager.save(at(step))
    assert shards < set(tmp_path.glob("*/*"))


def test_the_last_save_is_not_deleted_for_having_lost_its_manifest(tmp_path):
    manager = Manager(tmp_path, keep_last=2, max_shard_size=100)
    for step in (1, 2):
        manager.save(at(step))
    (manager.path(2) / "ckptfmt.json").unlink()
    shards = set(manager.path(2).iterdir())
    Manager(tmp_path, keep_last=2).save(at(3))
    assert shards
    assert set(tmp_path.glob("*/*")) >= shards


def test_a_first_save_that_was_killed_before_its_manifest_is_no_loss(tmp_path, live, monkeypatch):
    def copy_and_stop(*arguments):
        shutil.copytree(tmp_path / "run", tmp_path / "killed")
        raise KeyboardInterrupt

    manager = Manager(tmp_path / "run", max_shard_size=100)
    with monkeypatch.context() as patch:
        patch.setattr(folder_writer, "_describe_pieces", copy_and_stop)
        with pytest.raises(KeyboardInterrupt):
            manager.save(at(1))
    assert not os.listdir(manager.folder)
    manager = Manager(tmp_path / "killed")
    assert list(manager.path(1).glob("shard-*"))
    assert ckptfmt.torch.resume(manager, *live) is None
    manager.save(at(2))
    assert os.listdir(manager.folder) == [manager.path(2).name]


def test_an_evaluation_is_no_rollback(tmp_path, live):
    manager = Manager(tmp_path, keep_last=3, metric="loss")
    for step in (1, 2, 3):
        ckptfmt.torch.save(manager, *live, step=step, loss=step)
    manager.load_best().close()
    ckptfmt.torch.restore(manager.path(1), *live)
    ckptfmt.torch.restore(manager, live[0], step=1, extra="ignore")
    ckptfmt.torch.save(manager, *live, step=4)
    assert manager.steps() == [2, 3, 4]


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_diverged_save_displaces_no_healthy_one(new_manager, value):
    manager = new_manager(keep_last=1, keep_best=1, metric="loss")
    manager.save(at(1, loss=5))
    for step in (1, 2, 3):
        with pytest.warns(CheckpointWarning, match="'w' has turned.*would take step 1"):
            manager.save(at(step, value, loss=0))
    assert manager.steps() == [1, 3]
    for load in (manager.load, manager.load_best):
        with pytest.warns(CheckpointWarning, match="skipped.*00003.*'w' has turned"):
            assert load().state == {"loss": 5}


def test_a_run_that_was_never_healthy_is_pruned_and_resumed(tmp_path):
    manager = Manager(tmp_path, keep_last=1)
    for step in (1, 2):
        manager.save(at(step, np.nan))
    with pytest.warns(CheckpointWarning, match="no healthy save"):
        assert (manager.steps(), manager.load().step) == ([2], 2)


def test_what_is_not_finite_by_design_stays_healthy(tmp_path):
    def masked(step, **more):
        weights = {"mask": np.array([0, -np.inf]), "unset": np.array(np.nan), "low": np.array(0.0)}
        kinds = {"unset": "buffer", "low": "buffer"}
        return Checkpoint(weights=weights | more, kinds=kinds, step=step)

    without_records(tmp_path, [masked(1)])
    manager = Manager(tmp_path, keep_last=1)
    manager.load().close()
    manager.save(masked(2))
    manager.save(masked(3, low=np.array(np.inf), added=np.array(-np.inf)))
    assert manager.steps() == [3]
    with pytest.warns(CheckpointWarning, match="'mask' has turned"):
        manager.save(masked(4, mask=np.array([np.nan, -np.inf])))


def test_a_mask_does_not_excuse_more_infinities(tmp_path):
    manager, weight = Manager(tmp_path, keep_last=1), np.array([-np.inf, 0, 0])
    manager.save(Checkpoint(weights={"w": weight}, step=1))
    weight[1] = np.inf
    with pytest.warns(CheckpointWarning, match="'w' has turned"):
        manager.save(Checkpoint(weights={"w": weight}, step=2))
    assert manager.steps() == [1, 2]


@pytest.mark.parametrize("dtype", [dtype for dtype in DType if dtype.inexact], ids=str)
def test_the_scan_agrees_with_numpy(dtype):
    numpy_type = dtype.numpy()
    if numpy_type.itemsize == 1:
        values = np.arange(2**dtype.bits, dtype="u1").view(numpy_type)
    else:
        largest = ml_dtypes.finfo(numpy_type).max
        values = np.array([0, largest, -largest, np.inf, -np.inf, np.nan, -np.nan], numpy_type)
    weights = {str(index): np.full(2, value, numpy_type) for index, value in enumerate(values)}
    with np.errstate(invalid="ignore"):
        expected = {
            name: "nan" if np.isnan(weight).any() else "inf"
            for name, weight in weights.items()
            if not np.isfinite(weight).all()
        }
    faults = find_faults(Checkpoint(weights=weights))
    assert {fault.weight: fault.kind for fault in faults} == expected


@pytest.mark.parametrize("index", [0, 2**20 - 1, 2**20, -1])
def test_the_scan_misses_no_part_of_a_large_weight(index):
    weight = np.zeros(2**21 + 2, "f4")
    weight[index] = np.nan
    weights = {"fine": np.ones(2**20, "f4"), "large": weight, "strided": weight.reshape(2, -1).T}
    assert [fault.weight for fault in find_faults(Checkpoint(weights=weights))] == [
        "large",
        "strided",
    ]


@pytest.mark.parametrize("restarts", [False, True])
def test_a_damaged_best_doesnt_cost_the_next_best(tmp_path, restarts):
    rules = {"keep_best": 1, "metric": "loss"}
    manager = Manager(tmp_path, **rules)
    for step in (1, 2):
        manager.save(at(step, loss=step))
    flip_last_byte(manager.path(1))
    if restarts:
        manager = Manager(tmp_path, **rules)
        manager.load().close()
    manager.save(at(3, loss=3))
    with pytest.warns(CheckpointWarning, match="skipped.*00001"):
        assert manager.load_best().step == 2


def test_a_damaged_save_is_replaced_when_the_run_gets_there_again(tmp_path):
    filled(tmp_path, [1, 2]).path(2).write_bytes(b"")
    manager = Manager(tmp_path)
    with pytest.warns(CheckpointWarning, match="skipped"):
        manager.load().close()
    assert manager.save(at(2)).name == "step-00000002.ckptfmt"


def test_damage_is_told_only_if_the_save_may_be_the_newer(tmp_path):
    manager = filled(tmp_path, [10, 20, 30])
    manager.path(10).write_bytes(b"")
    assert manager.load().step == 30
    with pytest.warns(CheckpointWarning, match="starts a new run"):
        filled(tmp_path, [5]).path(5).write_bytes(b"")
    with pytest.warns(CheckpointWarning, match="skipped.*00005"):
        assert manager.load().step == 30


def test_a_save_that_couldnt_be_read_for_a_while_doesnt_become_the_newest(tmp_path):
    manager = filled(tmp_path, [1, 2, 3, 4], keep_last=1)
    content = manager.path(4).read_bytes()
    manager.path(4).write_bytes(b"")
    filled(tmp_path, [5])
    manager.path(4).write_bytes(content)
    assert manager.load().step == 5


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_saves_without_records_are_judged_when_they_are_read(tmp_path, value):
    without_records(tmp_path, [at(1, loss=2), at(2, loss=3), at(3, value, loss=1)])
    manager = Manager(tmp_path, keep_best=1, metric="loss")
    with pytest.warns(CheckpointWarning, match="skipped.*00003"):
        assert manager.load().step == 2
    manager.save(at(4, loss=4))
    assert manager.steps() == [1, 4]


@pytest.mark.parametrize("step", [2, 7])
def test_a_save_that_was_put_there_by_hand_is_resumed(tmp_path, step):
    filled(tmp_path, [1, 2])
    without_records(tmp_path, [at(step, is_edited=True)])
    manager = Manager(tmp_path)
    assert manager.load().state == {"is_edited": True}
    manager.save(at(8))
    assert manager.load().step == 8


@pytest.mark.parametrize(
    "origin", [None, Origin("torch", {"a": 1}), Origin("other", [1]), Origin("ckptfmt", {"a": 1})]
)
def test_a_save_loads_as_it_was_given(tmp_path, origin):
    checkpoint = Checkpoint(weights={"w": np.ones(2)}, step=1, state={"a": 1}, origin=origin)
    ckptfmt.save(checkpoint, tmp_path / "plain")
    ckptfmt.convert(Manager(tmp_path).save(checkpoint), tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == (tmp_path / "plain").read_bytes()
