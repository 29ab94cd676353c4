"""The folds of well-known models: layer scales, resized positions, gains, gates and masks."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import ckptfmt
from ckptfmt import RefusedError
from ckptfmt.rules import Interpolate, Move, Multiply, Rules
from tests.match.graph.random_models import MASKS, TOKENS, Formula, attend_by_distance, train
from tests.match.graph.test_proof import Case

pytest.importorskip("onnxslim")


@pytest.fixture
def case(tmp_path):
    torch.manual_seed(0)
    return lambda *args, **options: Case(tmp_path, *args, **options)


@pytest.mark.parametrize("start", [nn.init.normal_, nn.init.zeros_])
def test_a_layer_scale_that_was_folded_into_its_layer(case, start):
    model = Formula(lambda m, x: x + m.fc(x) * m.gamma, fc=nn.Linear(4, 4), gamma=torch.randn(4))
    start(model.fc.bias)
    exported = case(model, (2, 3, 4), optimizer="onnxslim")
    assert any("multiply" in matched.steps for matched in exported.report.matched)
    train(model)
    assert exported.error() < 1e-5


def test_a_folded_gate_is_not_taken_for_a_plain_factor(case):
    model = Formula(lambda m, x: x + m.fc(x) * m.g.clamp(0, 1), fc=nn.Linear(4, 4), g=torch.rand(4))
    assert case(model, (2, 3, 4), optimizer="onnxslim").report.unmatched


def test_a_factor_that_was_folded_into_zeros_must_not_change(case):
    parts = {"fc": nn.Linear(4, 4), "gate": Formula(lambda m, x: x * m.g, g=torch.randn(4))}
    model = Formula(lambda m, x: m.out(x + m.gate(m.fc(x))), **parts, out=nn.Linear(4, 2))
    for zeros in model.fc.parameters():
        nn.init.zeros_(zeros)
    assert "gate.g" in case(model, (2, 3, 4), optimizer="onnxslim").report.rules.unchanged


@pytest.mark.parametrize(
    ("mode", "size", "exporter"), [("bicubic", (3, 2), "dynamo"), ("bilinear", (7, 9), "legacy")]
)
def test_positions_that_were_resized(case, mode, size, exporter):
    def formula(m, x):
        grid = m.pos_embed[:, 1:].reshape(1, 5, 5, 4).permute(0, 3, 1, 2)
        grid = functional.interpolate(grid, size, mode=mode).flatten(2).transpose(1, 2)
        return x + torch.cat([m.pos_embed[:, :1], grid], 1)

    model = Formula(formula, pos_embed=torch.randn(1, 26, 4))
    exported = case(model, (2, 1 + size[0] * size[1], 4), exporter, "ort-basic")
    assert [matched.steps for matched in exported.report.matched] == [["interpolate"]]
    train(model)
    assert exported.error() < 1e-5


@pytest.mark.parametrize("step", [Multiply(), Interpolate((2, 2)), Interpolate((0, 2), skip=1)])
def test_a_step_refuses_a_tensor_that_doesnt_fit(tmp_path, step):
    np.savez(tmp_path / "a.npz", w=np.ones((5, 3), "f"))
    with pytest.raises(RefusedError, match="of 'w'"):
        ckptfmt.convert(
            tmp_path / "a.npz", tmp_path / "b.npz", rules=Rules([Move("w", steps=[step])])
        )


def offset_norms(gain):
    def norm(m, x):
        return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * gain(m.weight)

    norms = [Formula(norm, weight=torch.zeros(4)) for _ in range(2)]
    return nn.Sequential(norms[0], nn.Linear(4, 4), norms[1])


@pytest.mark.parametrize(("exporter", "optimizer"), [("legacy", "ort-basic"), ("dynamo", "plain")])
def test_untrained_gains_of_one_plus_a_weight(case, exporter, optimizer):
    exported = case(offset_norms(lambda weight: 1 + weight), (2, 4), exporter, optimizer)
    train(exported.model)
    assert exported.error() < 1e-5


def test_a_gain_of_ones_that_is_named_for_another_formula(case):
    exported = case(offset_norms(torch.exp), (2, 4), optimizer="ort-basic")
    train(exported.model)
    with pytest.raises(RefusedError, match="changed since the export"):
        exported.error()


def test_scores_under_a_mask_that_hid_none(case):
    index = (torch.arange(4)[:, None] - torch.arange(4)).abs()

    def formula(m, x):
        scores = m.table(index).permute(2, 0, 1)[None]
        return (x + torch.where(index >= 0, scores, -1e9)).softmax(-1)

    exported = case(Formula(formula, table=nn.Embedding(4, 2)), (1, 2, 4, 4), "legacy", "ort-basic")
    train(exported.model)
    assert exported.error() < 1e-5


def test_an_untrained_affine_layer_and_slope_without_metadata(case):
    parts = {"weight": torch.ones(4), "bias": torch.zeros(4)}
    affine = Formula(lambda m, x: x * m.weight + m.bias, **parts)
    model = nn.Sequential(nn.Linear(4, 4), affine, nn.PReLU())
    exported = case(model, (2, 3, 4), "dynamo", "ort-basic")
    train(model)
    assert exported.error() < 1e-5


@pytest.mark.parametrize("function", [torch.tanh, torch.sigmoid, functional.softplus])
def test_a_gate_behind_an_activation(case, function):
    model = Formula(lambda m, x: x.sin() * function(m.g), g=torch.randn(4))
    exported = case(model, (2, 4), optimizer="ort-basic")
    train(model)
    assert exported.error() < 1e-5


def test_an_untrained_gate_whose_activation_the_exporter_names(case):
    model = Formula(lambda m, x: x + x.sin() * m.g.tanh(), g=torch.zeros(4))
    exported = case(model, (2, 4), "dynamo")
    train(model)
    assert exported.error() < 1e-5


def test_small_weights_that_were_rounded_are_not_taken_for_their_tanh(tmp_path):
    weight = np.random.default_rng(0).normal(0, 0.02, (8, 8)).astype("f")
    np.savez(tmp_path / "target.npz", w=weight)
    np.savez(tmp_path / "source.npz", w=weight.astype("f2"))
    [matched] = ckptfmt.match(tmp_path / "target.npz", tmp_path / "source.npz").matched
    assert matched.steps == ["cast"]


@pytest.mark.parametrize("exporter", ["legacy", "dynamo"])
def test_a_class_token_that_equals_the_first_position(case, exporter):
    def formula(m, x):
        return torch.cat([m.cls_token.expand(x.shape[0], -1, -1), x], 1) + m.pos_embed

    table = torch.randn(1, 4, 4)
    model = Formula(formula, cls_token=table[:, :1].clone(), pos_embed=table)
    exported = case(model, (2, 3, 4), exporter, "ort-basic")
    train(model)
    assert exported.error() < 1e-5


@pytest.mark.parametrize("start", [nn.init.normal_, nn.init.zeros_])
def test_the_scale_of_attention_that_was_folded_into_the_queries(case, start):
    def attend(m, x):
        q, k, v = (f(x).view(2, 3, 1, 8).transpose(1, 2) for f in (m.query, m.key, m.value))
        return functional.scaled_dot_product_attention(q, k, v, scale=0.3)

    attention = Formula(attend, **{name: nn.Linear(8, 8) for name in ("query", "key", "value")})
    start(attention.query.bias)
    exported = case(nn.Sequential(attention), (2, 3, 8), optimizer="onnxslim")
    assert sum("scale" in matched.steps for matched in exported.report.matched) == 2
    train(exported.model)
    assert exported.error() < 1e-5


@pytest.mark.parametrize("mask", ["filled", "chosen", "infinite"])
def test_a_relative_bias_under_a_causal_mask(case, mask):
    model = Formula(attend_by_distance(MASKS[mask]), table=nn.Embedding(32, 2))
    exported = case(model, (2, TOKENS, 4), optimizer="ort-basic")
    train(model)
    assert exported.error() < 1e-5


@pytest.mark.parametrize("is_by_distance", [False, True])
def test_a_relative_bias_that_no_rule_makes_is_no_constant(case, is_by_distance):
    table = nn.Embedding(32, 2)
    if is_by_distance:
        table.weight.data = torch.arange(32)[:, None] * torch.tensor([-0.31415, -0.27182])
    model = Formula(attend_by_distance(lambda *both: MASKS["filled"](*both) / 3), table=table)
    exported = case(nn.Sequential(nn.Linear(4, 4), model), (2, TOKENS, 4), optimizer="ort-basic")
    train(model)
    with pytest.raises(RefusedError, match=r"'1\.table\.weight' has changed"):
        exported.error()


def test_a_fixed_bias_by_distance_is_a_constant(case):
    distances = (torch.arange(6)[:, None] - torch.arange(6)).abs()
    slopes = 2 ** -torch.tensor([0.7, 1.4])[:, None, None]
    model = Formula(lambda m, x: m.fc(x) - m.fixed * distances, fc=nn.Linear(6, 6), fixed=slopes)
    exported = case(model, (2, 6, 6), optimizer="ort-basic")
    train(model)
    assert exported.error() < 1e-5


def test_a_learnt_initial_state(case):
    def formula(m, x):
        return m.rnn(x, m.start.expand(-1, 2, -1).contiguous())[0]

    exported = case(
        Formula(formula, rnn=nn.GRU(4, 4, 2), start=torch.randn(2, 1, 4)), (3, 2, 4), "dynamo"
    )
    train(exported.model)
    assert exported.error() < 1e-5


def test_untrained_layer_scales_that_were_merged(case):
    def formula(m, x):
        return x + m.layer_scale.view(-1, 1) * x.sin()

    blocks = [Formula(formula, layer_scale=torch.full((4,), 0.01)) for _ in range(2)]
    exported = case(nn.Sequential(*blocks), (2, 4, 3), "dynamo")
    train(exported.model)
    assert exported.error() < 1e-5


POSITIONS = torch.arange(6)[:, None]
DISTANCES = (POSITIONS - POSITIONS.T).abs()


@pytest.mark.parametrize(
    "table",
    [
        lambda w: -w.exp().mean() * DISTANCES,
        lambda w: (POSITIONS * w[0, :6]).cos(),
        lambda w: torch.where(w[:6, :6] > 0, 0.0, -1e9),
    ],
)
def test_a_regular_table_may_come_from_any_weight_but_an_idle_layers(case, table):
    idle = {"pooler": nn.Linear(5, 5), "lm_head": nn.Linear(6, 7, bias=False)}
    parts = {"fc": nn.Linear(6, 6), "w": torch.randn(9, 9), **idle}
    model = Formula(lambda m, x: (m.fc(x) + table(m.w)).softmax(-1), **parts)
    exported = case(model, (2, 6, 6), optimizer="ort-basic")
    assert list(exported.report.rules.unchanged) == ["w"]
