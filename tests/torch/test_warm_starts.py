"""Going on from a save with another dtype, head, schedule or config."""

import argparse
import dataclasses
import io
import re

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from safetensors.torch import load_file
from torch import nn
from torch.optim import lr_scheduler as schedules
from torch.optim.swa_utils import AveragedModel

import ckptfmt
from ckptfmt import CheckpointWarning, DType, RefusedError, UsageError
from ckptfmt._reset.widening import widens
from ckptfmt.rules import Cast, Move
from ckptfmt.torch import restore, save
from tests.torch.runs import equal, mlp, run, same_slots, saved, train

pytestmark = pytest.mark.filterwarnings("error::ckptfmt.CheckpointWarning")


def test_widening_is_offered_only_where_every_value_survives():

    for narrow in (dtype for dtype in DType if dtype.bits <= 16 and dtype.kind != "bool"):
        codes = np.arange(2**narrow.bits).astype("u2" if narrow.bits == 16 else "u1")
        values = codes.view(narrow.numpy())
        for wide in (dtype for dtype in DType if widens(narrow, dtype)):
            with np.errstate(all="ignore"):
                exact = values.astype("f8")
                np.testing.assert_array_equal(exact.astype(wide.numpy()).astype("f8"), exact)


def test_a_half_precision_run_goes_on_in_float32_as_under_torch():
    model = mlp(0).bfloat16()
    _, optimizer = train(model, torch.optim.Adam(model.parameters()))
    average, resumed, judge = AveragedModel(model), run(1), run(2)
    restore(saved(model, optimizer, ema=average), *resumed, ema=(wide := AveragedModel(mlp(3))))
    judge[0].load_state_dict(model.state_dict())
    judge[1].load_state_dict(optimizer.state_dict())
    equal(wide.module.state_dict(), judge[0].state_dict())
    equal(train(*resumed)[0].state_dict(), train(*judge)[0].state_dict())
    with pytest.raises(RefusedError, match="is bfloat16.* in the target"):
        restore(saved(mlp(0)), model)


def test_a_widened_weight_takes_its_master():
    precise, resumed = mlp(0), run(1)
    restore(saved(mlp(0).bfloat16(), torch.optim.Adam(precise.parameters())), *resumed)
    equal(resumed[0].state_dict(), precise.state_dict())


@pytest.mark.parametrize(("name", "advice"), [("head", '"head"'), ("new", '["head", "new"]')])
@pytest.mark.parametrize("writer", ["ckptfmt", "torch"])
def test_a_new_head_takes_the_keyword_that_the_refusal_names(name, advice, writer):
    def build(name, outputs):
        model = nn.Sequential()
        model.add_module("body", nn.Linear(2, 4))
        model.add_module(name, nn.Linear(4, outputs))
        return model, torch.optim.Adam(model.parameters())

    original, (model, optimizer) = train(*build("head", 3)), build(name, 5)
    head, stream = model[1].weight.clone(), saved(*original)
    if writer == "torch":
        states = {"model": original[0].state_dict(), "optimizer": original[1].state_dict()}
        torch.save(states, stream := io.BytesIO())
    with pytest.raises(RefusedError, match=re.escape(f"keep={advice}")):
        restore(stream, model, optimizer)
    with pytest.raises(UsageError, match="'haed'"):
        restore(stream, model, optimizer, keep="haed")
    restore(stream, build(name, 5)[0], keep=["head", name])
    restore(stream, model, optimizer, keep=["head", name])
    equal((model[0].weight, model[1].weight), (original[0][0].weight, head))
    same_slots((original[0][0], original[1]), (model[0], optimizer))
    train(model, optimizer)


SCHEDULES = [
    lambda o, n: schedules.CosineAnnealingLR(o, n),
    lambda o, n: schedules.StepLR(o, n // 5),
    lambda o, n: schedules.OneCycleLR(o, o.defaults["lr"], total_steps=n),
    lambda o, n: schedules.LambdaLR(o, lambda step: 1 - step / n),
    lambda o, n: schedules.SequentialLR(
        o, [schedules.LinearLR(o, total_iters=2), schedules.CosineAnnealingLR(o, n)], [2]
    ),
    lambda o, n: schedules.ChainedScheduler([schedules.StepLR(o, 2), schedules.LinearLR(o, 1 / n)]),
]


def scheduled(make, rate, length, steps):
    model, optimizer = run(0, lambda parameters: torch.optim.Adam(parameters, rate))
    scheduler = make(optimizer, length)
    for _ in range(steps):
        train(model, optimizer, 1)
        scheduler.step()
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


@pytest.mark.parametrize("make", SCHEDULES)
def test_another_schedule_goes_on_at_the_saved_position(make):
    original = scheduled(make, 0.1, 10, 5)
    stream, resumed = saved(**original), scheduled(make, 0.3, 20, 0)
    restore(stream, **resumed, hyperparameters="keep")
    same_slots(*((side["model"], side["optimizer"]) for side in (original, resumed)))
    judge = scheduled(make, 0.3, 20, 5)
    for _ in range(3):
        equal(
            *(side["optimizer"].state_dict()["param_groups"][0]["lr"] for side in (resumed, judge))
        )
        for side in (resumed, judge):
            train(side["model"], side["optimizer"], 1)
            side["scheduler"].step()

    restore(stream, **scheduled(make, 0.1, 10, 0))
    with pytest.warns(CheckpointWarning, match='lr was .* here.*hyperparameters="keep"'):
        restore(stream, **scheduled(make, 0.3, 10, 0))
    if make is not SCHEDULES[3]:  # A function is not saved, so it is not put back either.
        with pytest.warns(CheckpointWarning, match="goes back to its saved settings"):
            restore(stream, **scheduled(make, 0.1, 20, 0))


@pytest.mark.parametrize(
    ("kind", "options", "name", "values"),
    [
        ("OneCycleLR", {"max_lr": 1, "total_steps": 9}, "pct_start", (0.3, 0.5)),
        ("OneCycleLR", {"max_lr": 1, "total_steps": 9}, "anneal_strategy", ("cos", "linear")),
        ("CyclicLR", {"base_lr": 0.1, "max_lr": 1}, "step_size_up", (3, 5)),
        ("ReduceLROnPlateau", {}, "patience", (3, 5)),
    ],
)
def test_an_argument_that_a_scheduler_keeps_in_any_form_is_warned_of(kind, options, name, values):
    def make(optimizer, value):
        return getattr(torch.optim.lr_scheduler, kind)(optimizer, **options, **{name: value})

    stream = saved(**scheduled(make, 0.1, values[0], 0))
    restore(stream, **scheduled(make, 0.1, values[0], 0))
    with pytest.warns(CheckpointWarning, match=name):
        restore(stream, **scheduled(make, 0.1, values[1], 0))


def test_a_changed_rate_is_told_from_plateaus_in_a_file_of_torch_save(tmp_path):
    def make(optimizer, _):
        return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)

    original = scheduled(make, 0.1, None, 0)
    for _ in range(3):
        original["scheduler"].step(1.0)
    torch.save({key: value.state_dict() for key, value in original.items()}, tmp_path / "a.pt")
    options = {"bind": "position", "global_rng": False}
    restore(tmp_path / "a.pt", **scheduled(make, 0.1, None, 0), **options)
    with pytest.warns(CheckpointWarning, match="lr was 0.001 and is 0.3 here"):
        restore(tmp_path / "a.pt", **scheduled(make, 0.3, None, 0), **options)


def test_kept_settings_leave_no_running_value_behind():
    make = pytest.importorskip("schedulefree").AdamWScheduleFree
    original, resumed = run(0, make), run(1, lambda parameters: make(parameters, lr=0.5))
    original[1].train()
    restore(saved(*train(*original)), *resumed, hyperparameters="keep")
    assert resumed[1].state_dict()["param_groups"] == [
        {**original[1].state_dict()["param_groups"][0], "lr": 0.5}
    ]


def test_a_rate_that_the_loop_moved_is_no_changed_setting():
    model, optimizer = run(0, steps=1)
    optimizer.param_groups[0]["lr"] /= 7
    restore(saved(model, optimizer), *run(1))
    with pytest.warns(CheckpointWarning, match="weight_decay was 0 and is 0.5 here"):
        restore(saved(model, optimizer), *run(1, lambda p: torch.optim.Adam(p, weight_decay=0.5)))


def test_a_changed_rate_is_warned_of_at_every_resume():
    stream = saved(*run(0, steps=1))
    for _ in range(2):
        resumed = run(1, lambda parameters: torch.optim.Adam(parameters, 0.5))
        with pytest.warns(CheckpointWarning, match="lr was .* and is 0.5 here"):
            restore(stream, *resumed)
        stream = saved(*resumed)


@dataclasses.dataclass
class Config:
    rate: float


@dataclasses.dataclass(frozen=True)
class Fixed:
    rate: float


@pytest.mark.parametrize(
    "make", [Config, argparse.Namespace, dict, lambda **k: OmegaConf.create(k)]
)
def test_a_config_is_put_back_only_with_a_warning(make, tmp_path):
    save(path := tmp_path / "a.pt", mlp(0), cfg=make(rate=0.1), name="a")
    restore(path, mlp(1), cfg=make(rate=0.1), name="a")
    live = make(rate=0.5)
    assert restore(path, mlp(1), cfg=live, hyperparameters="keep").state["cfg"] == make(rate=0.1)
    assert live == make(rate=0.5)
    with pytest.warns(CheckpointWarning, match="rate was 0.1 and is 0.5 here"):
        restore(path, mlp(1), cfg=live)
    assert live == make(rate=0.1)


def test_a_structured_config_is_refilled_or_left_whole():
    schema = dataclasses.make_dataclass("Schema", [("rate", float, 0.1), ("path", str, "???")])
    live, progress = OmegaConf.structured(schema(0.5)), [torch.zeros(1)]
    stream = saved(mlp(0), cfg=OmegaConf.structured(schema), progress=[torch.zeros(2)])
    with pytest.raises(RefusedError, match="progress"):
        restore(stream, mlp(0), cfg=live, progress=progress)
    assert live.rate == 0.5
    restore(stream, mlp(0), cfg=live, hyperparameters="restore")
    assert (live.rate, OmegaConf.get_type(live)) == (0.1, schema)


def test_a_frozen_config_is_compared():
    with pytest.warns(CheckpointWarning, match="can't be changed, and stays: rate was 0.1"):
        assert restore(saved(mlp(0), a=Fixed(0.1)), mlp(0), a=Fixed(0.2)).state == {"a": Fixed(0.1)}


class WithExtraState(nn.Linear):
    def get_extra_state(self):
        return {"calls": 3}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def test_save_publishes(tmp_path):
    model, path = mlp(0), tmp_path / "model.safetensors"
    model[1].weight = model[0].weight
    _, optimizer = train(model, torch.optim.Adam(model.parameters()))
    save(path, model)
    equal(load_file(path), dict(model.state_dict()))
    save(path, model, optimizer, weights_only=True, dtype=torch.bfloat16, best=0.5)
    equal(load_file(path), dict(model.bfloat16().state_dict()))
    with pytest.raises(UsageError, match="for resuming"):
        save(ckptfmt.Manager(tmp_path / "run"), model, weights_only=True)

    with pytest.raises(RefusedError, match="_extra_state"):
        save(path, WithExtraState(2, 2), weights_only=True)
    save(tmp_path / "model.pt", WithExtraState(2, 2), weights_only=True)
    (other := WithExtraState(2, 2)).load_state_dict(torch.load(tmp_path / "model.pt"))
    assert other.calls == 3


def on_plateau(rate, head_rate=None, falls=0):
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    head = {"params": model[1].parameters()} | ({"lr": head_rate} if head_rate else {})
    optimizer = torch.optim.SGD([{"params": model[0].parameters()}, head], rate)
    plateau = schedules.ReduceLROnPlateau(optimizer, factor=0.3, patience=0)
    for _ in range(falls + 1):
        plateau.step(1.0)
    return {"model": model, "optimizer": optimizer, "plateau": plateau}


@pytest.mark.parametrize("falls", [0, 2])
@pytest.mark.parametrize("rates", [(0.1, None), (0.5, None), (0.1, 0.7), (0.2, 0.4)])
def test_kept_rates_fall_as_far_as_plateaus_had_lowered_the_saved_ones(rates, falls):
    stream = saved(**on_plateau(0.1, rates[1] and 0.7, falls))
    restore(stream, **(resumed := on_plateau(*rates)), hyperparameters="keep")
    expected = on_plateau(*rates, falls)["plateau"].get_last_lr()
    assert [group["lr"] for group in resumed["optimizer"].param_groups] == pytest.approx(expected)
    assert resumed["plateau"].get_last_lr() == pytest.approx(expected)


def test_kept_rates_whose_fall_is_not_known_are_warned_of():
    resumed = on_plateau(0.1)
    for group in resumed["optimizer"].param_groups:
        group["lr"] = 0.2
    with pytest.warns(CheckpointWarning, match="how far plateau had lowered"):
        restore(saved(**on_plateau(0.1, falls=2)), **resumed, hyperparameters="keep")


def test_the_refusal_of_a_narrower_model_names_a_rule_that_rounds():
    model, narrow = nn.Linear(3, 3), nn.Linear(3, 3).bfloat16()
    with pytest.raises(RefusedError) as refusal:
        restore(saved(model), narrow)
    assert 'rules=[Move("*", steps=[Cast("bfloat16")])]' in str(refusal.value)
    assert str(refusal.value).count("rules=") == 1
    rules = [Move("*", steps=[Cast("bfloat16")])]
    restore(saved(model), narrow, rules=rules)
    assert torch.equal(narrow.weight, model.weight.bfloat16())
