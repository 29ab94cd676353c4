"""Every verdict is held to account against the real optimizers on both sides."""

import io
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import ckptfmt
import ckptfmt.torch
from ckptfmt import Checkpoint, Group, Optimizer
from spec import tables

PAIRS = [
    "torch to keras",
    "torch to optax",
    "keras to torch",
    "keras to optax",
    "optax to torch",
    "optax to keras",
]
WORDS = {"E": "exact", "C": "conditional", "A": "approximate", "N": "impossible"}
# A letter for each of those pairs, and the row of the manual's matrix that says the same.
EXPECTED = {
    "sgd": ("CECCEC", "SGD with momentum, Nesterov or dampening"),
    "nesterov": ("CECCEC", None),
    "dampening": ("CECCEC", None),
    "sgd with decay": ("NENNEN", "the same, with weight decay"),
    "scheduled sgd": ("NENNEN", None),
    "scheduled sgd, rate first": ("---E-E", None),
    "adam": ("AEAAEA", "Adam"),
    "adam with decay": ("NENNEN", "Adam with weight decay"),
    "adamw": ("AEAAEA", "AdamW"),
    "scheduled adamw": ("-E--E-", None),
    "amsgrad": ("ANANNN", "AMSGrad"),
    "amsgrad, uncorrected": ("AAAEAE", "AMSGrad, `bias_correction_nu=False` in optax"),
    "adamax": ("AEAAEA", "Adamax"),
    "rmsprop": ("AEAEAE", "RMSprop, centered or not"),
    "centered rmsprop with momentum": ("ACAEAE", "the same, with momentum"),
    "adagrad": ("AAEEEE", "Adagrad"),
    "adadelta": ("EEEEEE", "Adadelta"),
    "lion": ("---E-E", "Lion"),
    "nadam": ("NNENEN", "NAdam"),
    "nadam at keras's pace": ("ENENEN", "NAdam, `momentum_decay=1` in torch"),
    "nadam at optax's pace": ("-E--E-", None),
    "nadam with unstated settings": ("-E--C-", None),
    "nadam with decay": ("N-E---", None),
    "late nadam": ("EEEEEE", "NAdam, once its momentum has settled"),
    "late nadam with decay": ("-E--E-", None),
    "late nadamw": ("EEEEEE", None),
}
CASES = {
    f"{name}: {pair}": WORDS[letter]
    for name, (letters, _) in EXPECTED.items()
    for pair, letter in zip(PAIRS, letters, strict=True)
    if letter != "-"
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    command = [sys.executable, Path(__file__).with_name("frameworks.py")]
    done = subprocess.run(
        command, cwd=tmp_path_factory.mktemp("runs"), stdout=subprocess.PIPE, check=True
    )
    return json.loads(done.stdout)


@pytest.mark.xdist_group("handover")
@pytest.mark.parametrize("case", CASES)
def test_the_verdict_holds(results, case):
    result = results[case]
    assert result["verdict"] == CASES[case], result
    if result["verdict"] == "impossible":
        assert 'optimizer="fresh"' in result["message"]
    elif result["verdict"] == "approximate":
        assert result["stated"] / 30 < result["first"] <= result["stated"]
    else:
        assert result["last"] < 1e-10 < 1e-4 < result["moved"]


def test_the_tables_are_current_and_say_what_the_optimizers_do():
    assert all(path.read_text("utf-8") == text for path, text in tables.pages().items())
    letters = {"exact": "E", "exact¹": "C", "approx.": "A", "approx.¹": "A", "no": "N", "-": "-"}
    matrix = {name: "".join(map(letters.get, row)) for name, *row in tables.matrix()[1:]}
    assert matrix == {row: verdicts for verdicts, row in EXPECTED.values() if row}


def in_keras(**settings):
    weights = {"weight": np.ones((2, 2), "f4"), "bias": np.ones(2, "f4")}
    settings = {
        "learning_rate": 0.5,
        "beta_1": 0.8,
        "beta_2": 0.9,
        "epsilon": 0.0,
        "weight_decay": 0.25,
    } | settings
    optimizer = Optimizer(
        algorithm="adamw",
        variant={"framework": "keras", "fixed_slots": True},
        groups=[Group(list(weights), settings)],
        step=3,
        slots={name: {"momentum": value, "velocity": value} for name, value in weights.items()},
        roles={"momentum": "first_moment", "velocity": "second_moment"},
    )
    return Checkpoint(weights=weights, optimizers={"main": optimizer}, step=3)


def in_torch(**bias_settings):
    model = torch.nn.Linear(2, 2)
    return model, torch.optim.AdamW(
        [{"params": [model.weight]}, {"params": [model.bias], **bias_settings}]
    )


def test_a_live_optimizer_that_differs_is_pointed_out_and_an_exempt_group_stays_so():
    model, optimizer = in_torch(weight_decay=0)
    with pytest.warns(ckptfmt.CheckpointWarning, match="built with lr=0.001, not 0.5"):
        [handover] = ckptfmt.torch.restore(in_keras(), model, optimizer).report.handovers
    assert (handover.verdict, handover.settings["betas"]) == ("exact", (0.8, 0.9))
    assert [(g["lr"], g["weight_decay"]) for g in optimizer.param_groups] == [(0.5, 0.25), (0.5, 0)]
    assert optimizer.state[model.bias]["step"] == 3


def test_a_setting_that_one_framework_has_is_refused_on_either_side():
    with pytest.raises(ckptfmt.RefusedError, match="torch's maximize"):
        ckptfmt.torch.restore(in_keras(), *in_torch(maximize=True))
    with pytest.raises(ckptfmt.RefusedError, match="keras's ema_overwrite_frequency"):
        ckptfmt.torch.restore(in_keras(ema_overwrite_frequency=5), *in_torch())


@pytest.mark.filterwarnings("ignore::ckptfmt.CheckpointWarning")
def test_what_keras_does_to_gradients_is_a_condition():
    source = in_keras(clipnorm=1.0, gradient_accumulation_steps=4)
    [handover] = ckptfmt.torch.restore(source, *in_torch()).report.handovers
    assert str(handover).endswith(
        "if both sides clip their gradients alike and both sides accumulate their gradients alike"
    )


def test_a_setting_that_the_source_does_not_record_stays_the_targets():
    source = in_keras(beta_2=None, epsilon=None)
    model, optimizer = in_torch(betas=(0.5, 0.6), eps=1e-3)
    with pytest.warns(ckptfmt.CheckpointWarning):
        [handover] = ckptfmt.torch.restore(source, model, optimizer).report.handovers
    assert (optimizer.param_groups[1]["betas"], optimizer.param_groups[1]["eps"]) == (
        (0.8, 0.6),
        1e-3,
    )
    assert "the target has the source's beta_2, epsilon" in str(handover)


@pytest.mark.filterwarnings("ignore::ckptfmt.CheckpointWarning")
def test_plain_sgd_is_handed_over_though_its_file_lists_no_parameters():
    plain = Optimizer(
        algorithm="sgd",
        variant={"framework": "keras", "fixed_slots": True},
        groups=[Group([], {"learning_rate": 0.5})],
        step=3,
    )
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    source = Checkpoint(weights=in_keras().weights, optimizers={"main": plain})
    [handover] = ckptfmt.torch.restore(source, model, optimizer).report.handovers
    assert (handover.verdict, optimizer.param_groups[0]["lr"]) == ("exact", 0.5)


def to_keras(model, optimizer):
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    ckptfmt.save(in_keras(), target := io.BytesIO())
    return ckptfmt.reset(target, ckptfmt.torch.capture(model, optimizer), None)


def test_a_keras_target_that_was_never_built_is_told_so():
    built = in_keras()
    main = replace(built.optimizers["main"], slots={}, groups=[Group([], {})])
    ckptfmt.save(replace(built, optimizers={"main": main}), target := io.BytesIO())
    with pytest.raises(ckptfmt.RefusedError, match=r"(?s)4 extra.*optimizer\.build"):
        ckptfmt.reset(target, built, None)


def test_a_decay_that_the_source_does_not_record_stays_the_targets():
    model, optimizer = in_torch()
    with pytest.warns(ckptfmt.CheckpointWarning):
        restored = ckptfmt.torch.restore(in_keras(weight_decay=None), model, optimizer)
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0.01, 0.01]
    assert "the target has the source's weight_decay" in str(restored.report.handovers[0])


def test_an_adam_of_which_only_one_group_is_decoupled_is_refused():
    model = torch.nn.Linear(2, 2)
    groups = [{"params": [model.weight]}, {"params": [model.bias], "decoupled_weight_decay": True}]
    with pytest.raises(ckptfmt.RefusedError, match="decoupled_weight_decay=True"):
        to_keras(model, torch.optim.Adam(groups, weight_decay=0.1))


def test_groups_may_differ_only_in_having_decay():
    [handover] = to_keras(*in_torch(weight_decay=0)).handovers
    assert handover.conditions == ["the target exempts 'bias' from weight decay"]
    with pytest.raises(ckptfmt.RefusedError, match="groups differ"):
        to_keras(*in_torch(lr=0.1))


def test_parameters_with_different_counts_are_refused():
    model, optimizer = in_torch()
    model.bias.grad = torch.ones(2)
    optimizer.step()
    with pytest.raises(ckptfmt.RefusedError, match="no one count"):
        to_keras(model, optimizer)


def nadam_in_optax(step):
    weights = in_keras().weights
    optimizer = Optimizer(
        algorithm="nadam",
        variant={"framework": "optax", "fixed_slots": True},
        groups=[Group(list(weights), {"learning_rate": 0.002, "b1": 0.9, "b2": 0.999})],
        step=step,
        slots={name: {"mu": value, "nu": value} for name, value in weights.items()},
        roles={"mu": "first_moment", "nu": "second_moment"},
    )
    return Checkpoint(weights=weights, optimizers={"main": optimizer}, step=step)


def test_a_settled_nadam_is_refused_while_its_product_still_shows_another_pace():
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.NAdam(model.parameters(), momentum_decay=100)
    for _ in range(10):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
    ckptfmt.save(nadam_in_optax(0), target := io.BytesIO())
    with pytest.raises(ckptfmt.RefusedError, match="keeps no momentum_product"):
        ckptfmt.reset(target, ckptfmt.torch.capture(model, optimizer), None)


@pytest.mark.filterwarnings("ignore::ckptfmt.CheckpointWarning")
def test_a_live_nadam_is_given_the_product_and_the_pace_that_optax_goes_by():
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.NAdam(model.parameters())
    ckptfmt.torch.restore(nadam_in_optax(3), model, optimizer)
    assert optimizer.state[model.bias]["mu_product"] == np.float32(0.9**3)
    assert optimizer.param_groups[0]["momentum_decay"] == 1000
