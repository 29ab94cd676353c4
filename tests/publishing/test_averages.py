"""Trained and averaged weights are told apart, or the average is refused."""

import ema_pytorch
import flax.serialization
import numpy as np
import optax
import pytest
import torch
import torch_ema
from click.testing import CliRunner
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import ckptfmt
import ckptfmt.torch
from ckptfmt._cli.commands import cli
from ckptfmt.rules import Move, Select, StripPrefix


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))


def weights(seed, prefix=""):
    return {prefix + name: tensor for name, tensor in network(seed).state_dict().items()}


@pytest.fixture
def publish(tmp_path):
    def publish(saved, **options):
        if saved is not None:
            torch.save(saved, tmp_path / "run.pt")
        ckptfmt.convert(
            tmp_path / "run.pt", tmp_path / "w.safetensors", weights_only=True, **options
        )
        return load_file(tmp_path / "w.safetensors")

    return publish


EXCHANGED = {
    "mmengine": {
        "meta": {"iter": 2},
        "state_dict": weights(1),
        "ema_state_dict": {"steps": torch.tensor(2), **weights(0, "module.")},
    },
    "Lightning": {
        "state_dict": weights(1),
        "global_step": 2,
        "current_model_state": weights(0),
        "averaging_state": {"n_averaged": torch.tensor(2)},
    },
}


@pytest.mark.parametrize("trainer", EXCHANGED)
def test_a_state_dict_that_is_the_average(trainer, publish, tmp_path):
    assert_close(publish(EXCHANGED[trainer]), weights(0))
    assert_close(publish(None, ema=True), weights(1))
    model = network(2)
    ckptfmt.torch.restore(tmp_path / "run.pt", model, extra="ignore")
    assert_close(dict(model.state_dict()), weights(0))
    ckptfmt.convert(tmp_path / "run.pt", tmp_path / "a.ckptfmt")
    ckptfmt.convert(tmp_path / "a.ckptfmt", tmp_path / "back.pt")
    assert_close(torch.load(tmp_path / "back.pt"), EXCHANGED[trainer])


@pytest.mark.parametrize("library", ["ema-pytorch", "torch-ema"])
def test_the_average_of_a_live_save(library, tmp_path):
    model = network(1)
    if library == "ema-pytorch":
        average = ema_pytorch.EMA(model)
    else:
        average = torch_ema.ExponentialMovingAverage(model.parameters(), 0.9)
    model.load_state_dict(weights(0))
    ckptfmt.torch.save(tmp_path / "run.ckptfmt", model, ema=average)
    for flag, seed in (("--weights-only", 0), ("--ema", 1)):
        output = tmp_path / f"{seed}.safetensors"
        result = CliRunner().invoke(
            cli, ["convert", str(tmp_path / "run.ckptfmt"), str(output), flag]
        )
        assert result.exit_code == 0, result.output
        assert_close(load_file(output), weights(seed))


def test_a_copy_that_is_known_only_by_its_name_stays_unless_it_is_asked_for(publish):
    saved = weights(0, "net.") | weights(1, "net_ema.module.") | weights(2, "critic.")
    assert_close(publish(saved), saved)
    assert_close(publish(saved, ema=True), weights(1, "net.") | weights(2, "critic."))


def test_rules_can_still_pick_a_wrappers_copy(publish):
    saved = ema_pytorch.EMA(network(0), ema_model=network(1)).state_dict()
    assert_close(publish(saved, rules=[Select("ema_model.*")]), weights(1, "ema_model."))
    assert_close(publish(saved, rules=[StripPrefix("online_model")]), weights(0))
    rules = [Move("optimizers/{any}/*/average", "*", replace=True)]
    assert_close(publish(saved, rules=rules), weights(1, "online_model."))


def test_an_average_takes_its_weights_dtype_and_ties(publish):
    tied = torch.ones(2, 2, dtype=torch.float16)
    saved = {
        "model": {"a.weight": tied, "b.weight": tied},
        "ema": {"shadow_params": [torch.full((2, 2), 1.0001)]},
    }
    assert_close(publish(saved, ema=True), saved["model"])
    average = saved["ema"]["shadow_params"][0]
    assert_close(
        publish(saved, ema=True, dtype="f32"),
        dict.fromkeys(saved["model"], average),
        rtol=0,
        atol=0,
    )


@pytest.mark.parametrize(
    ("averages", "refusal"),
    [
        ({}, "no average"),
        ({"ema": weights(1), "swa": weights(2)}, "several averages"),
        ({"ema": {"shadow_params": [torch.ones(3, 3)]}}, "which weight"),
    ],
)
def test_an_average_that_is_in_doubt_is_refused(averages, refusal, publish):
    saved = {"model": weights(0), **averages}
    with pytest.raises(ckptfmt.RefusedError, match=refusal):
        publish(saved, ema=True)
    assert_close(publish(saved), weights(0))


def test_a_rule_chooses_among_averages(publish):
    saved = {"model": weights(0), "ema": weights(1), "swa": weights(2)}
    rules = [Move("optimizers/swa/*/average", "*", replace=True)]
    assert_close(publish(saved, rules=rules), weights(2))


def test_schedule_free_slots_without_names_are_refused(publish):
    group = {"params": [0], "train_mode": True, "betas": (0.9, 0.99)}
    optimizer = {"state": {0: {"z": torch.ones(3, 3)}}, "param_groups": [group]}
    saved = {"model": weights(0), "optimizer": optimizer}
    with pytest.raises(ckptfmt.RefusedError, match="no names"):
        publish(saved)


def test_optaxs_schedule_free_weights_are_those_to_evaluate(tmp_path):
    params = {"dense": {"kernel": np.ones((2, 3), "f4")}}
    optimizer = optax.contrib.schedule_free_sgd(0.1, b1=0.5)
    state = optimizer.init(params)
    for _ in range(3):
        updates, state = optimizer.update(params, state, params)
        params = optax.apply_updates(params, updates)
    saved = flax.serialization.to_bytes({"params": params, "opt_state": state})
    (tmp_path / "run.msgpack").write_bytes(saved)
    ckptfmt.convert(tmp_path / "run.msgpack", tmp_path / "w.safetensors", weights_only=True)
    expected = optax.contrib.schedule_free_eval_params(state, params)["dense"]["kernel"]
    assert not np.allclose(expected, params["dense"]["kernel"])
    assert np.allclose(load_file(tmp_path / "w.safetensors")["dense.kernel"], expected)
