"""Frozen weights: shared between a Manager's saves, or left out of a save."""

import os
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import ckptfmt
import ckptfmt.torch as ct
from ckptfmt import Checkpoint, CheckpointWarning, InvalidFileError, Manager, RefusedError

pytestmark = pytest.mark.filterwarnings("error::ckptfmt.CheckpointWarning")


class Run:
    """A frozen base of 1 MB, with running statistics, under a head that is trained."""

    def __init__(self, base=0, head=0):
        torch.manual_seed(base)
        layers = nn.Sequential(nn.Linear(500, 500), nn.BatchNorm1d(500)).requires_grad_(False)
        torch.manual_seed(head)
        self.model = nn.Sequential(layers, nn.Linear(500, 1))
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.base, self.step = layers[0].weight, 0

    def train(self):
        self.step += 1
        self.model(torch.randn(4, 500)).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def save(self, destination, **options):
        self.train()
        ct.save(destination, self.model, self.optimizer, step=self.step, **options)
        return self.fingerprint()

    def restore(self, source, **options):
        restored = ct.restore(source, self.model, self.optimizer, **options)
        self.step = restored.step
        return restored

    def fingerprint(self):
        return ckptfmt.fingerprint(ct.capture(self.model))


def space(folder):
    files = [path.stat() for path in folder.rglob("*") if path.is_file()]
    return sum({file.st_ino: file.st_size for file in files}.values())


def largest(save):
    return max(save.iterdir(), key=lambda path: path.stat().st_size)


def rot(path):
    """Flip a bit in place, and leave the file's time as it was."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(before.st_size // 2)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def cut_short(path):
    os.truncate(path, 1000)


def stored(manager):
    manager.wait()
    return [ckptfmt.fingerprint(manager.path(step)) for step in manager.steps()]


@pytest.mark.parametrize("options", [{}, {"background": True}, {"max_shard_size": "300KB"}])
def test_frozen_weights_take_their_space_once_across_restarts(tmp_path, options):
    expected, sizes = [], []
    for _ in range(2):
        run = Run()
        with Manager(tmp_path, **options) as manager:
            if manager.steps():
                run.restore(manager)
            expected += [run.save(manager), run.save(manager)]
        sizes.append(space(tmp_path))
    assert stored(manager) == expected
    assert 10**6 < sizes[0] < sizes[1] < 1.2 * 10**6


def test_a_save_can_be_copied_alone_and_outlives_the_others(tmp_path):
    run, manager = Run(), Manager(tmp_path / "run", keep_last=1)
    expected = [run.save(manager) for _ in range(3)][-1]
    assert os.listdir(manager.folder) == [manager.path(3).name]
    shutil.copytree(manager.path(3), tmp_path / "copy")
    shutil.rmtree(manager.folder)
    other = Run(base=1)
    other.restore(tmp_path / "copy")
    assert other.fingerprint() == expected


def test_a_run_that_trains_every_weight_gets_files(tmp_path):
    run, manager = Run(), Manager(tmp_path)
    run.model.requires_grad_().register_buffer("mask", torch.ones(1000, 1000))
    for _ in range(3):
        run.save(manager)
    assert [path.is_file() for path in tmp_path.iterdir()] == [True] * 3


def test_sharing_can_be_turned_off(tmp_path):
    manager = Manager(tmp_path, share_frozen=False)
    Run().save(manager)
    assert manager.path(1).is_file()


def test_a_frozen_weight_that_changes_is_saved_as_it_is(tmp_path):
    run, manager = Run(), Manager(tmp_path)
    changes = [
        lambda: None,
        lambda: run.base.data[300, 7].add_(1),
        lambda: None,
        lambda: None,
        lambda: run.base.requires_grad_(True),
        lambda: run.base.requires_grad_(False),
        lambda: None,
    ]
    expected = []
    for change in changes:
        change()
        expected.append(run.save(manager))
    assert stored(manager) == expected
    assert largest(manager.path(3)).samefile(largest(manager.path(4)))


def test_a_frozen_weight_that_changes_with_every_step_goes_into_a_file(tmp_path):
    run, manager = Run(), Manager(tmp_path)
    for _ in range(3):
        run.base.data.mul_(0.99)
        run.save(manager)
    assert [manager.path(step).is_file() for step in (2, 3)] == [True, True]


def test_a_step_that_is_saved_again_keeps_its_shards(tmp_path):
    run, manager = Run(), Manager(tmp_path)
    for _ in range(3):
        run.step = 0
        expected = run.save(manager)
    assert stored(manager) == [expected]
    assert space(tmp_path) < 1.1 * 10**6
    assert not list(tmp_path.rglob(".*"))


def test_a_shared_weight_that_is_nan_stays_a_fault(tmp_path):
    run, manager = Run(), Manager(tmp_path)
    run.model.spare = nn.ParameterList([nn.Parameter(torch.tensor(np.nan), requires_grad=False)])
    for step in (1, 2):
        ct.save(manager, run.model, step=step)
    with pytest.warns(CheckpointWarning, match="no healthy"):
        assert manager.load().step == 2


@pytest.mark.parametrize("has_optimizer", [True, False])
def test_plain_checkpoints_share_what_does_not_change(tmp_path, has_optimizer):
    manager, base = Manager(tmp_path), np.arange(250_000, dtype="f4")
    for step in range(5):
        head = np.full(4, step, "f4")
        optimizer = ckptfmt.Optimizer(slots={"head": {"momentum_buffer": head + 1}})
        optimizers = {"main": optimizer} if has_optimizer else {}
        weights = {"base": base, "head": head}
        manager.save(Checkpoint(weights=weights, optimizers=optimizers, step=step))
    # Without an optimizer, only the second save shows what is frozen.
    assert space(tmp_path) // 10**6 == (1 if has_optimizer else 2)
    assert np.array_equal(manager.load().weights["base"], base)


def test_a_disk_without_links_gets_whole_saves(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    run, manager = Run(), Manager(tmp_path)
    assert [run.save(manager), run.save(manager)] == stored(manager)


@pytest.mark.parametrize("damage", [rot, cut_short])
def test_the_next_save_mends_a_shared_shard_in_all_saves(tmp_path, damage):
    run, manager = Run(), Manager(tmp_path, keep_last=3)
    expected = [run.save(manager) for _ in range(3)]
    damage(largest(manager.path(1)))
    with pytest.warns(CheckpointWarning, match="damaged in 3 saves"):
        expected.append(run.save(manager))
    assert stored(manager) == expected[1:]
    assert space(tmp_path) < 1.2 * 10**6


@pytest.mark.parametrize("damage", [rot, cut_short])
def test_a_resume_mends_a_shared_shard_from_the_same_base_only(tmp_path, damage):
    run, manager = Run(), Manager(tmp_path)
    expected = [run.save(manager) for _ in range(2)]
    damage(largest(manager.path(1)))
    with pytest.warns(CheckpointWarning, match="skipped"), pytest.raises(InvalidFileError):
        Run(base=1).restore(Manager(tmp_path))
    resumed = Run(head=1)
    with pytest.warns(CheckpointWarning, match="damaged in 2 saves"):
        assert resumed.restore(Manager(tmp_path)).step == 2
    assert resumed.fingerprint() == expected[-1]
    assert stored(manager) == expected


@pytest.mark.parametrize("name", ["a.ckptfmt", "a.safetensors", "a.pt"])
def test_a_save_that_skips_resumes_exactly_on_its_base(tmp_path, name):
    run, resumed = Run(), Run(head=1)
    run.save(tmp_path / name, frozen="skip")
    assert space(tmp_path) < 50_000
    run.train()
    restored = resumed.restore(tmp_path / name)
    resumed.train()
    assert (resumed.fingerprint(), restored.state) == (run.fingerprint(), {})


@pytest.mark.parametrize("options", [{}, {"missing": "keep", "extra": "ignore"}])
def test_another_base_is_refused_by_name(tmp_path, options):
    Run().save(tmp_path / "a", frozen="skip")
    other = Run(head=1)
    other.base.data[499, 499] += 1
    before = other.fingerprint()
    with pytest.raises(RefusedError, match=r"other values for '0\.0\.weight';"):
        other.restore(tmp_path / "a", **options)
    assert other.fingerprint() == before


def test_a_base_of_another_dtype_or_with_fewer_layers_is_refused(tmp_path):
    Run().save(tmp_path / "a", frozen="skip")
    other = Run()
    other.model[0][0].half()
    with pytest.raises(RefusedError, match=r"was 'float32\[500, 500\]', and is 'float16"):
        other.restore(tmp_path / "a")
    other.model[0][0] = nn.Identity()
    with pytest.raises(RefusedError, match=r"0\.0\.weight +frozen weight"):
        ct.restore(tmp_path / "a", other.model, optimizer="ignore")


@pytest.mark.parametrize("change", ["edit", "train"])
def test_a_weight_that_is_no_longer_the_bases_is_not_skipped(tmp_path, change):
    run, manager = Run(), Manager(tmp_path)
    run.save(manager, frozen="skip")
    if change == "edit":
        run.base.data.mul_(2)
    else:
        run.base.requires_grad_(True)
        run.train()
        run.base.requires_grad_(False)
    for _ in range(2):
        expected = run.save(manager, frozen="skip")
        run = Run(head=1)
        run.restore(manager)
        assert run.fingerprint() == expected


def test_a_save_that_skips_is_no_model_until_its_base_is_reset_from_it(tmp_path):
    run, save, base = Run(), tmp_path / "a.ckptfmt", tmp_path / "base.safetensors"
    safetensors.torch.save_file(run.model.state_dict(), base)
    expected = run.save(save, frozen="skip")
    report = ckptfmt.validate(save)
    assert [(finding.id, finding.tensor) for finding in report.findings] == [
        ("hollow", "0.0.weight")
    ]
    with pytest.raises(RefusedError, match="left out"):
        ckptfmt.convert(save, tmp_path / "model.safetensors", weights_only=True)
    with pytest.raises(ckptfmt.UsageError, match="whole model"):
        run.save(tmp_path / "model.safetensors", frozen="skip", weights_only=True)
    ckptfmt.reset(base, save, tmp_path / "model.safetensors", optimizer="ignore")
    assert ckptfmt.fingerprint(tmp_path / "model.safetensors") == expected
    assert ckptfmt.validate(tmp_path / "model.safetensors")


def test_a_peft_model_with_a_new_head_resumes_under_another_seed(tmp_path):
    import peft

    def build(seed):
        model = Run(head=seed).model
        config = peft.LoraConfig(r=2, target_modules=["0.0"], modules_to_save=["1"])
        return peft.get_peft_model(nn.Sequential(model[0][:1], model[1]), config)

    model, resumed = build(1), build(2)
    ct.save(tmp_path / "a", model, frozen="skip")
    ct.restore(tmp_path / "a", resumed)
    assert space(tmp_path) < 50_000
    assert ckptfmt.fingerprint(ct.capture(resumed)) == ckptfmt.fingerprint(ct.capture(model))


def test_tied_and_wholly_frozen_weights_are_skipped():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).requires_grad_(False)
    model[1].weight = model[0].weight
    captured = ct.capture(model, frozen="skip")
    assert not captured.weights
    assert len(ct.restore(captured, model).report.assigned) == 4


def test_frozen_may_also_name_an_object(tmp_path):
    model, teacher = nn.Linear(2, 2), nn.Linear(2, 2)
    ct.save(tmp_path / "a", model, frozen=teacher)
    assert "frozen.weight" in ckptfmt.load(tmp_path / "a").weights
    with pytest.raises(ckptfmt.UsageError, match="skip"):
        ct.save(tmp_path / "a", model, frozen="skp")


@pytest.mark.parametrize("place", ["keyword", "model"])
def test_a_copy_that_follows_the_model_is_not_skipped(place):
    def build():
        run = Run()
        copy = nn.Linear(3, 3).requires_grad_(False)
        nn.init.constant_(copy.weight, next(values))
        if place == "model":
            return {"model": {"student": run.model, "teacher": copy}}, copy
        return {"model": run.model, "slow": copy}, copy

    values = iter([1, 2])
    (saved, copy), (resumed, other) = build(), build()
    captured = ct.capture(**saved, frozen="skip")
    assert not any(name.endswith("0.0.weight") for name in captured.weights)
    ct.restore(captured, **resumed)
    assert torch.equal(other.weight, copy.weight)


@pytest.mark.parametrize("width", [4, 64])
def test_a_momentum_copy_of_any_name_is_stored_by_the_first_save(width):
    def build():
        torch.manual_seed(0)
        base, fast, slow = (nn.Linear(width, width) for _ in range(3))
        slow.load_state_dict(fast.state_dict())
        return nn.ModuleList([base.requires_grad_(False), fast, slow.requires_grad_(False)])

    model, resumed = build(), build()
    base, fast, slow = model
    optimizer = torch.optim.AdamW(fast.parameters(), 0.005)
    for _ in range(10):
        fast(base(torch.randn(4, width))).sum().backward()
        optimizer.step()
        for copy, weight in zip(slow.parameters(), fast.parameters(), strict=True):
            copy.data.lerp_(weight.data, 0.01)
    captured = ct.capture(model, frozen="skip")
    assert width < 64 or "0.weight" not in captured.weights
    ct.restore(captured, resumed)
    assert ckptfmt.fingerprint(ct.capture(resumed)) == ckptfmt.fingerprint(ct.capture(model))


def test_a_momentum_copy_of_a_frozen_layer_is_stored_once_it_has_drifted():
    def build():
        return nn.ModuleList([Run().model, Run().model.requires_grad_(False)])

    model, resumed = build(), build()
    model[0][1].weight.data += 0.01
    for weight, copy in zip(*(part.parameters() for part in model), strict=True):
        copy.data = 0.99 * copy.data + 0.01 * weight.data
    assert not torch.equal(model[1][0][0].weight, resumed[1][0][0].weight)
    ct.restore(ct.capture(model, frozen="skip"), resumed)
    assert ckptfmt.fingerprint(ct.capture(resumed)) == ckptfmt.fingerprint(ct.capture(model))


def test_ema_pytorchs_average_is_stored_and_its_view_of_the_base_is_not():
    from ema_pytorch import EMA

    model = Run().model
    stored = ct.capture(model, ema=EMA(model), frozen="skip").weights
    assert [name for name in stored if name.endswith("0.0.weight")] == ["ema.ema_model.0.0.weight"]


@pytest.mark.parametrize(
    ("kind", "is_shared", "steps", "is_stored"),
    [
        (torch.optim.SGD, False, 1, True),
        (torch.optim.SGD, True, 1, True),
        (torch.optim.AdamW, False, 0, True),
        (torch.optim.AdamW, True, 1, True),
        (torch.optim.AdamW, True, 0, False),
    ],
)
def test_a_weight_that_an_optimizer_may_have_trained_is_stored(kind, is_shared, steps, is_stored):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    optimizers = [kind(part.parameters()) for part in ([model] if is_shared else model)]
    for _ in range(steps):
        model(torch.ones(2)).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    model[1].requires_grad_(False)
    assert ("1.weight" in ct.capture(model, optimizers, frozen="skip").weights) == is_stored
