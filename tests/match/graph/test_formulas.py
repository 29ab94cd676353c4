"""Ordinary constants and formulas that are refreshed, and their look-alikes that are refused."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from ckptfmt import RefusedError
from tests.match.graph.random_models import Formula, train
from tests.match.graph.test_proof import Case

pytest.importorskip("onnxslim")


@pytest.fixture
def case(tmp_path):
    torch.manual_seed(0)
    return lambda *args, **options: Case(tmp_path, *args, **options)


def assert_refreshed(exported):
    train(exported.model)
    assert exported.error() < 1e-5


def assert_refused(exported, reason):
    train(exported.model)
    with pytest.raises(RefusedError, match=reason) as refusal:
        exported.error()
    return str(refusal.value)


def test_the_numbers_that_activations_are_given(case):
    layers = [nn.Linear(4, 4), nn.Hardtanh(-2, 3), nn.Linear(4, 4), nn.Softplus(2), nn.ReLU6()]
    assert_refreshed(case(nn.Sequential(*layers), (2, 4), "dynamo", "ort-basic"))


def test_a_scalar_of_zeros(case):
    model = Formula(lambda m, x: torch.where(x > 0, torch.zeros(()), m.fc(x)), fc=nn.Linear(4, 4))
    assert_refreshed(case(model, (2, 4), "dynamo", "onnxslim"))


def test_a_weight_that_is_called_mean(case):
    model = Formula(lambda m, x: (x - m.mean) / m.std, mean=torch.rand(4), std=1 + torch.rand(4))
    assert_refreshed(case(model, (2, 4), "dynamo", "onnxslim"))


def test_a_folded_mean_that_equals_an_idle_weight_of_that_name(case):
    fc = nn.Linear(4, 4)
    parts = {"fc": fc, "mean": fc.weight.detach().mean(0), "std": 1 + torch.rand(4)}
    model = Formula(lambda m, x: m.fc((x - m.fc.weight.mean(0)) / m.std), **parts)
    assert_refused(case(model, (2, 4), "dynamo", "onnxslim"), "computed it with 'mean'")


def test_a_refusal_over_a_number_tells_how_to_keep_it(case):
    model = Formula(lambda m, x: m.fc(x).sin() * m.fc.weight.mean(), fc=nn.Linear(4, 4))
    message = assert_refused(case(model, (2, 4), "dynamo", "onnxslim"), "keep_missing")
    assert "compare the result" not in message


@pytest.mark.parametrize(
    ("layer", "formula"),
    [
        (nn.RNN, lambda m, x: m.rnn(x)[0]),
        (nn.GRUCell, lambda m, x: m.rnn(x[1], m.rnn(x[0]))),
        (nn.LSTMCell, lambda m, x: m.rnn(x[1], m.rnn(x[0]))[0]),
    ],
)
def test_a_first_state_of_zeros(case, layer, formula):
    assert_refreshed(case(Formula(formula, rnn=layer(4, 5)), (2, 3, 4), "dynamo"))


def test_a_learnt_first_state_that_is_still_zeros(case):
    parts = {"rnn": nn.GRUCell(4, 5), "start": torch.zeros(3, 5)}
    model = Formula(lambda m, x: m.rnn(x[1], m.rnn(x[0], m.start)), **parts)
    assert_refused(case(model, (2, 3, 4), "dynamo"), "'linear")


@pytest.mark.parametrize("start", [torch.randn, torch.zeros])
def test_a_formula_that_was_broadcast(case, start):
    model = Formula(lambda m, x: torch.cat([x, m.g.exp().expand(4, -1)]), g=start(4))
    assert_refreshed(case(model, (2, 4), "dynamo"))


@pytest.mark.parametrize("optimizer", ["plain", "onnxslim"])
def test_a_clamp_before_a_formula_that_was_broadcast(case, optimizer):
    def formula(m, x):
        return torch.cat([x, m.g.clamp(-2, 2).exp().expand(4, -1)])

    assert_refused(case(Formula(formula, g=torch.rand(4)), (2, 4), "dynamo", optimizer), "renewed")


def test_a_mix_by_a_sigmoid(case):
    model = Formula(lambda m, x: m.g.sigmoid() * x + (1 - m.g.sigmoid()) * x.sin(), g=torch.rand(4))
    assert_refreshed(case(model, (2, 4), "dynamo"))


def test_a_scalar_layer_scale_that_was_folded_into_its_layer(case):
    model = Formula(lambda m, x: x + m.gamma * m.fc(x), fc=nn.Linear(4, 4), gamma=torch.rand(()))
    exported = case(model, (2, 3, 4), optimizer="onnxslim")
    assert any("multiply" in matched.steps for matched in exported.report.matched)
    assert_refreshed(exported)


@pytest.mark.parametrize(
    ("exporter", "has_key_bias"), [("legacy", False), ("legacy", True), ("dynamo", False)]
)
def test_attention_biases_around_zeros(case, exporter, has_key_bias):
    def formula(m, x):
        keys = m.k_bias if has_key_bias else torch.zeros(4)
        return functional.linear(x, m.qkv.weight, torch.cat([m.q_bias, keys, m.v_bias]))

    biases = {"q_bias": torch.randn(4), "v_bias": torch.randn(4)}
    if has_key_bias:
        biases["k_bias"] = torch.zeros(4)
    model = Formula(formula, qkv=nn.Linear(4, 12, bias=False), **biases)
    assert_refreshed(case(model, (2, 3, 4), exporter))
