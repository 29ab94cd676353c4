"""`save`, `restore` and the Manager, called on every rank."""

import json
import os
import re
import signal
import subprocess
import sys
import warnings

import onnx
import pytest
import safetensors
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial

import ckptfmt
import ckptfmt.torch
from ckptfmt import CheckpointError, CheckpointWarning, Manager
from ckptfmt._storage import leases
from ckptfmt._storage.files import FileBlob
from tests.s3 import ONE_SERVER
from tests.torch.distributed.training import Net, Run, assert_equal, stored, whole

# One launcher serves them all, beside the one object store.
pytestmark = ONE_SERVER


def tree(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def stop_midway(kind, path, optimizer=torch.optim.AdamW):
    run = Run(kind, optimizer=optimizer).train(3)
    run.save(path, rank=dist.get_rank())
    return run.values(), run.train(4).values()


def resume(kind, path, optimizer=torch.optim.AdamW):
    run = Run(kind, seed=1, optimizer=optimizer)
    restored = run.restore(path)
    assert (restored.step, restored.state) == (3, {"rank": dist.get_rank()})
    return run.train(4).values()


@pytest.mark.parametrize(
    ("kind", "size", "optimizer"),
    [
        ("fsdp", 2, torch.optim.AdamW),
        ("fsdp", 2, torch.optim.Adagrad),
        ("ddp", 2, torch.optim.AdamW),
        ("tp", 2, torch.optim.AdamW),
        ("hsdp", 4, torch.optim.AdamW),
        ("fsdp+tp", 4, torch.optim.AdamW),
    ],
)
def test_a_resume_in_new_processes_is_exact(on_ranks, tmp_path, kind, size, optimizer):
    ranks = on_ranks(size, stop_midway, kind, tmp_path, optimizer)
    assert_equal(stored(tmp_path), ranks[0][0])
    resumed = on_ranks(size, resume, kind, tmp_path, optimizer)
    for (_, uninterrupted), actual in zip(ranks, resumed, strict=True):
        assert_equal(actual, uninterrupted)
    report = ckptfmt.validate(tmp_path, resumable=True, strict=True)
    assert report, report.findings


@pytest.fixture(scope="module")
def fsdp(on_ranks, tmp_path_factory):
    """A folder that two ranks saved, and the first one's values."""
    path = tmp_path_factory.mktemp("fsdp") / "run.ckptfmt"
    return path, on_ranks(2, stop_midway, "fsdp", path)[0][0]


def load_resized(kind, path):
    run = Run(kind, seed=1)
    before = torch.get_rng_state()
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always", CheckpointWarning)
        run.restore(path)
    values, kept_rng = run.values(), torch.equal(before, torch.get_rng_state())
    run.train(1)
    return values, kept_rng, " ".join(str(warning.message) for warning in seen)


@pytest.mark.parametrize(
    ("kind", "size"), [("fsdp", 1), ("fsdp", 3), ("tp", 4), ("ddp", 3), (None, 1)]
)
def test_any_number_of_ranks_loads_it_and_is_told_what_is_not_exact(on_ranks, fsdp, kind, size):
    path, expected = fsdp
    ranks = on_ranks(size, load_resized, kind, path) if kind else [load_resized(None, path)]
    for rank, (values, kept_rng, said) in enumerate(ranks):
        if rank == 1:  # It has its own running statistics.
            values |= {name: expected[name] for name in values if "running" in name}
        assert_equal(values, expected)
        assert kept_rng == (rank >= 2)
        assert f"2 ranks saved this run and {size} resume it" in said
        assert all(name in said for name in ("global_rng", "norm.running_mean", "'loader'"))


def test_it_converts_to_one_onnx_file_without_torch(fsdp, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('there is no torch')")
    command = [sys.executable, "-m", "ckptfmt", "convert", fsdp[0], "run.onnx"]
    subprocess.run(command, cwd=tmp_path, check=True)
    initializers = onnx.load(tmp_path / "run.onnx").graph.initializer
    arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in initializers}
    assert_equal({name: arrays[name] for name in fsdp[1]}, fsdp[1])
    assert ckptfmt.diff(fsdp[0], tmp_path / "run.onnx").equal


def test_each_rank_writes_its_own_pieces(fsdp):
    files = [dict(safetensors.deserialize(p.read_bytes())) for p in sorted(fsdp[0].glob("shard-*"))]
    assert [header["first.weight"]["shape"] for header in files] == [[4, 5], [3, 5]]
    assert ["last.weight" in header for header in files] == [True, False]
    assert sum("optimizers/main/up.bias/step" in header for header in files) == 1
    assert not any("twin.weight" in header for header in files)


def test_replicas_are_written_once_and_shared_out(on_ranks, tmp_path):
    on_ranks(2, stop_midway, "ddp", tmp_path)
    first, second = (
        dict(safetensors.deserialize(p.read_bytes())) for p in tmp_path.glob("shard-*")
    )
    assert first.keys() & second.keys() <= {
        "norm.running_mean",
        "norm.running_var",
        "state/global_rng/torch",
        "state/loader/epoch_start/global/torch",
    }
    assert all(any(key.endswith("exp_avg") for key in header) for header in (first, second))


def read_own_part(path):
    torch.manual_seed(0)
    model = torch.distributed.fsdp.fully_shard(
        torch.nn.Linear(500, 1000), mesh=init_device_mesh("cpu", (2,))
    )
    ckptfmt.torch.save(path, model)
    leases._MOST_LEASES = 0  # What is mapped would not be counted.
    sizes, read = [], FileBlob.read_into
    FileBlob.read_into = lambda *a: (sizes.append(len(a[1])), read(*a))
    ckptfmt.torch.restore(path, model)
    return sum(sizes)


def test_a_rank_reads_only_its_own_pieces(on_ranks, tmp_path):
    # Half of two megabytes, which may be read once to check it and once to keep it.
    assert all(10**6 < size < 2.1 * 10**6 for size in on_ranks(2, read_own_part, tmp_path))


def accumulate(path, stops):
    run = Run("ddp").train(2)
    with run.model.no_sync():
        run.backward()
    if stops:
        run.save(path)
        run = Run("ddp", seed=1)
        run.restore(path)
    return run.train(2).values()


def test_each_rank_keeps_its_own_pending_gradients(on_ranks, tmp_path):
    for pair in zip(*(on_ranks(2, accumulate, tmp_path, stops) for stops in (0, 1)), strict=True):
        assert_equal(*pair)


def restore_changed(path):
    run = Run("fsdp", seed=1)
    with pytest.warns(CheckpointWarning) if dist.get_rank() else warnings.catch_warnings():
        run.restore(path)
    return run.values()["norm.running_mean"]


def test_a_ranks_own_values_give_way_to_a_reset(on_ranks, fsdp, tmp_path):
    ckptfmt.reset(fsdp[0], ckptfmt.torch.capture(Net()), tmp_path, optimizer="ignore")
    assert not any(mean.any() for mean in on_ranks(2, restore_changed, tmp_path))


def fail_to_save(path, fault):
    run, is_faulty, options = Run("fsdp").train(1), dist.get_rank() == 1, {}

    def disk_full(*_):
        raise OSError(28, "No space left on device")

    if fault == "disk" and is_faulty:
        os.pwrite = disk_full
    elif fault == "manifest" and not is_faulty:
        replace = os.replace
        os.replace = lambda old, new: (disk_full if new.endswith(".json") else replace)(old, new)
    elif fault == "object" and is_faulty:
        options["odd"] = object()
    elif fault == "step":
        options["step"] = dist.get_rank()
    elif fault == "path":
        path = path / str(dist.get_rank())
    elif fault == "format":
        options["format"] = "torch"
    elif fault == "parameter":
        options["own"] = torch.nn.Parameter(torch.full((2,), float(dist.get_rank())))
    elif fault == "partial":
        mesh = run.model.first.weight.device_mesh
        options["total"] = DTensor.from_local(torch.ones(2), mesh, [Partial()])
    elif fault == "unreduced":
        run.model.set_requires_gradient_sync(False)
        run.backward()
    with pytest.raises(CheckpointError) as caught:
        run.save(path, **options)
    return type(caught.value), str(caught.value)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("disk", "on rank 1: .*No space left"),
        ("manifest", "No space left"),
        ("object", "odd is a builtins.object"),
        ("step", "the step differs on rank 1"),
        ("path", "must all save to one path"),
        ("format", "native format"),
        ("parameter", "the parameter 'own' differs"),
        ("partial", "partial sum"),
        ("unreduced", "gradients that it has not reduced"),
    ],
)
def test_a_failure_on_one_rank_raises_on_all_and_commits_nothing(
    on_ranks, tmp_path, fault, message
):
    ckptfmt.torch.save(tmp_path, Net(), max_shard_size=1000)
    before = tree(tmp_path)
    (kind, first), (other, second) = on_ranks(2, fail_to_save, tmp_path, fault)
    assert kind is other
    assert re.search(message, first), first
    assert re.search(message, second), second
    after = tree(tmp_path)
    # If the commit itself fails, it may have happened, so the new shards are left for the next.
    assert before.items() <= after.items() if fault == "manifest" else before == after


def fail_to_restore(path):
    run = Run("fsdp", seed=1).train(1)
    before, rng = run.values(), torch.get_rng_state()
    with pytest.raises(ckptfmt.InvalidFileError, match="damaged"):
        run.restore(path)
    assert_equal(run.values(), before)
    return run.scheduler.last_epoch, torch.equal(rng, torch.get_rng_state())


def test_damage_to_one_ranks_piece_changes_no_rank(on_ranks, fsdp, tmp_path):
    for path, data in tree(fsdp[0]).items():
        if path.name.startswith("shard-00001"):
            piece = fsdp[1]["first.weight"][4:].tobytes()
            data = data.replace(piece, piece[::-1])
        (tmp_path / path.name).write_bytes(data)
    assert on_ranks(2, fail_to_restore, tmp_path) == [(1, True)] * 2


def manage(folder, background):
    run = Run("fsdp")
    with Manager(folder, keep_last=2, background=background, max_shard_size=900) as manager:
        for _ in range(4):
            run.train(1).save(manager)
        expected = run.train(2).values()
    run = Run("fsdp", seed=1)
    assert run.restore(manager).step == 4
    assert_equal(run.train(2).values(), expected)
    return manager.steps()


@pytest.mark.parametrize("background", [False, True])
def test_a_manager(on_ranks, tmp_path, background):
    assert on_ranks(2, manage, tmp_path, background) == [[3, 4]] * 2
    assert len(os.listdir(tmp_path)) == 2


def test_a_manager_on_an_object_store(on_ranks, s3):
    assert on_ranks(2, manage, s3 / "run", True) == [[3, 4]] * 2
    assert {name.split("/")[1] for name in s3.names()} == {f"step-0000000{n}.ckptfmt" for n in "34"}


def be_killed(folder, victim, function, call):
    run, manager = Run("fsdp").train(1), Manager(folder, keep_last=1)
    run.save(manager)
    real, calls = getattr(os, function), iter(range(1, 1000))

    def deadly(*arguments):
        if next(calls) == call:
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*arguments)

    values = run.values()
    run.train(1)
    if dist.get_rank() == victim:
        setattr(os, function, deadly)
    with pytest.raises(CheckpointError, match="another rank has stopped"):
        run.save(manager)
    return values


def carry_on(folder):
    run, manager = Run("fsdp", seed=1), Manager(folder, keep_last=1)
    step, values = run.restore(manager).step, run.values()
    run.train(2).save(manager)
    return step, values


@pytest.mark.parametrize(
    ("victim", "function", "call"),
    [(1, "pwrite", 1), (1, "replace", 1), (1, "fsync", 2), (0, "pwrite", 2), (0, "replace", 2)],
)
def test_a_killed_rank_leaves_the_previous_save_the_newest(
    on_ranks, tmp_path, victim, function, call
):
    ranks = on_ranks(2, be_killed, tmp_path, victim, function, call)
    assert ranks[victim] is None
    assert Manager(tmp_path).steps() == [1]
    step, values = on_ranks(2, carry_on, tmp_path)[1 - victim]
    assert step == 1
    assert_equal(values, ranks[1 - victim])
    assert os.listdir(tmp_path) == ["step-00000003.ckptfmt"]


def skip_damaged(folder):
    run, manager = Run("fsdp"), Manager(folder)
    for _ in range(2):
        run.train(1).save(manager)
    if dist.get_rank() == 0:
        path = max(manager.path(2).glob("shard-*"))
        path.write_bytes(path.read_bytes()[:-1] + b"?")
    with pytest.warns(CheckpointWarning, match="skipped"):
        return run.restore(manager).step


def test_all_ranks_skip_a_damaged_save(on_ranks, tmp_path):
    assert on_ranks(2, skip_damaged, tmp_path) == [1, 1]


class Shadow:
    def __init__(self, model):
        self.copies = [2 * parameter.detach() for parameter in model.parameters()]

    def state_dict(self):
        return {"copies": self.copies}

    def load_state_dict(self, state):
        self.copies = state["copies"]


def keep_sharded_objects(path):
    old, new = Run("fsdp").model, Run("fsdp", seed=1).model
    saved = Shadow(old)
    ckptfmt.torch.save(path, old, shadow=saved, listed=Shadow(old).copies)
    ckptfmt.torch.restore(
        path, new, shadow=(shadow := Shadow(new)), listed=(listed := Shadow(new).copies)
    )
    for copies in (shadow.copies, listed):
        assert [tensor.placements for tensor in copies] == [
            tensor.placements for tensor in saved.copies
        ]
        assert_equal(*(dict(enumerate(map(whole, tensors))) for tensors in (copies, saved.copies)))
    with pytest.raises(ckptfmt.UnsupportedError, match="sharded run"):
        ckptfmt.torch.capture(old)
    return True


def test_objects_that_hold_sharded_tensors(on_ranks, tmp_path):
    assert on_ranks(2, keep_sharded_objects, tmp_path) == [True, True]


def save_stages(path):
    torch.manual_seed(dist.get_rank())
    stage = torch.nn.ModuleDict({f"stage{dist.get_rank()}": torch.nn.Linear(2, 2)})
    optimizer = torch.optim.Adam(stage.parameters())
    sum(parameter.sum() for parameter in stage.parameters()).backward()
    optimizer.step()
    for call in (ckptfmt.torch.save, ckptfmt.torch.restore):
        call(path, stage, optimizer, process_group=dist.group.WORLD)
    return {name: whole(value) for name, value in stage.state_dict().items()}


def test_ranks_that_hold_different_layers(on_ranks, tmp_path):
    first, second = on_ranks(2, save_stages, tmp_path)
    checkpoint = ckptfmt.load(tmp_path)
    assert_equal(
        {name: tensor.numpy() for name, tensor in checkpoint.weights.items()}, first | second
    )
    [group] = checkpoint.optimizers["main"].groups
    assert list(group.parameters) == list(checkpoint.optimizers["main"].slots) == [*first, *second]


def grow(path):
    run = Run("fsdp", seed=1)
    with pytest.warns(CheckpointWarning):
        run.restore(path)
    run.train(1).save(path)
    return run.values()


def test_a_run_of_one_process_grows_into_its_own_path(on_ranks, tmp_path):
    Run(None).train(2).save(path := tmp_path / "run")
    assert_equal(on_ranks(2, grow, path)[0], stored(path))
    assert json.loads((path / "ckptfmt.json").read_text())["step"] == 3
    assert os.listdir(tmp_path) == ["run"]
