"""Graphs whose values agree with a checkpoint's for the wrong reason, or hide a weight."""

import copy

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper
from torch import nn
from torch.nn import functional

import ckptfmt
from ckptfmt import Checkpoint
from ckptfmt.rules import Rules, dumps
from tests.match.graph import models
from tests.match.graph.random_models import Formula

pytestmark = pytest.mark.xdist_group("coincidences")
LAX = {"extra": "ignore", "missing": "keep"}


class Exported:
    def __init__(self, folder, model, exporter="legacy", shape=(3, 8)):
        self.model, self.inputs = model.eval(), (torch.randn(shape),)
        self.graph, self.out, self.source = (folder / n for n in ("g.onnx", "out.onnx", "s.pt"))
        models.export(model, self.inputs, self.graph, exporter)

    def optimize(self):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(self.graph.with_name("optimized.onnx"))
        onnxruntime.InferenceSession(self.graph, options)
        self.graph = self.graph.with_name("optimized.onnx")

    def change(self, *names):
        for tensor in map(self.model.state_dict().get, names):
            noise = 0.3 * torch.rand(tensor.shape)
            tensor.copy_(tensor + noise if tensor.is_floating_point() else tensor.roll(1))

    def match(self):
        torch.save(self.model.state_dict(), self.source)
        return ckptfmt.match(self.graph, self.source)

    def error(self, **options):
        torch.save(self.model.state_dict(), self.source)
        ckptfmt.reset(self.graph, self.source, self.out, fsync=False, **options)
        return models.error(self.out, self.model, self.inputs)

    def refuses(self, words, **options):
        with pytest.raises(ckptfmt.RefusedError, match=words):
            self.error(**LAX, **options)


@pytest.fixture
def export(tmp_path):
    torch.manual_seed(0)
    return lambda *args, **options: Exported(tmp_path, *args, **options)


def linear():
    return nn.Linear(8, 8)


@pytest.mark.parametrize("exporter", ["legacy", "dynamo"])
def test_a_frozen_twin_doesnt_stand_in_for_a_layer_that_was_trained_on(export, exporter):
    layer = linear()
    model = Formula(lambda m, x: m.a(x) + m.b(x.sin()), a=layer, b=copy.deepcopy(layer))
    case = export(model, exporter, (2, 3, 8))
    case.change("a.weight")
    report = case.match()
    assert (report.proven, report.unmatched) == (False, {})
    assert case.error(rules=report.rules) < 1e-5


def test_values_correct_a_scope_that_has_two_matrices(export):
    parts = {"weight": torch.randn(8, 8) / 8, "other": torch.randn(8, 8) / 8}
    inner = Formula(lambda m, x: (x @ m.other.T).sin() @ m.weight.T, **parts)
    case = export(nn.Sequential(inner), shape=(2, 3, 8))
    report = case.match()
    case.change("0.weight", "0.other")
    assert report.proven
    assert case.error(rules=report.rules) < 1e-5


def test_a_changed_matrix_is_told_from_a_formula(export):
    case = export(nn.Sequential(linear(), linear()), shape=(2, 3, 8))
    case.change("1.weight")
    report = case.match()
    assert (report.proven, report.unmatched) == (False, {})
    assert case.error(rules=report.rules) < 1e-5

    head = Formula(lambda m, x: x @ (m.weight * m.weight * m.weight).T, weight=torch.randn(8, 8))
    (reason,) = export(nn.Sequential(linear(), head), shape=(2, 3, 8)).match().unmatched.values()
    assert "should come from '1.weight'" in reason


@pytest.mark.parametrize(
    ("exporter", "value", "read"), [("dynamo", 1.0, lambda g: g), ("legacy", 0.7, float)]
)
def test_a_scalar_that_left_the_graph_is_pinned_only_at_its_old_value(
    export, exporter, value, read
):
    model = Formula(lambda m, x: m.fc(x) * read(m.g), fc=linear(), g=torch.tensor(value))
    case = export(model, exporter)
    original = case.match()
    assert (original.proven, list(original.rules.unchanged)) == (True, ["g"])
    case.change("g")
    assert not case.match().proven
    for rules in (None, original.rules, case.match().rules):
        case.refuses("'g'", rules=rules)


def test_formulas_that_held_only_at_the_time_are_not_proven(export):
    def formula(m, x):
        x = functional.linear(x * m.gain.clamp(min=0), functional.normalize(m.unit))
        return (x * m.a) @ (m.w * m.a) * m.first.exp() + x.sin() * m.second.exp()

    twin = torch.randn(8)
    parts = {"gain": torch.rand(8), "unit": functional.normalize(torch.randn(8, 8))}
    parts |= {"a": torch.tensor(0.7), "w": torch.randn(8, 8), "first": twin, "second": twin.clone()}
    report = export(Formula(formula, **parts), "dynamo").match()
    assert "'gain' with 'clamp'" in report.unmatched["clamp"]
    assert "linalg_vector_norm" in report.unmatched["div"]
    assert ["exp", "exp~or"] in report.rules.same
    assert [matched for matched in report.matched if "w" in matched.sources] == []
    assert any("'w' times a factor" in reason for reason in report.unmatched.values())
    assert "a" in report.rules.unchanged


@pytest.mark.parametrize(
    ("exporter", "formula"),
    [
        ("legacy", lambda m, x: functional.linear(x, m.weight * -0.5)),
        ("legacy", lambda m, x: x @ (m.weight.data * 0.5)),
    ],
)
def test_a_multiple_of_a_weight_is_no_copy_and_no_constant(export, exporter, formula):
    model = nn.Sequential(linear(), Formula(formula, weight=torch.randn(8, 8)))
    case = export(model, exporter, (2, 3, 8))
    report = case.match()
    (reason,) = report.unmatched.values()
    assert "'1.weight' times a factor" in reason
    assert "{ scale" not in dumps(report.rules)
    case.change("1.weight")
    case.refuses("'1.weight' has changed", rules=report.rules)


def test_a_factor_is_kept_where_the_exporter_shows_it_to_be_a_constant(export):
    layer = Formula(lambda m, x: functional.linear(x, m.weight * -0.3), weight=torch.randn(8, 8))
    case = export(layer, "dynamo", (2, 3, 8))
    report = case.match()
    case.change("weight")
    assert report.proven
    assert case.error(rules=report.rules) < 1e-5


def test_a_stored_rule_with_a_fitted_factor_still_applies(export, tmp_path):
    case = export(Formula(lambda m, x: x @ (m.w * 0.5), w=torch.randn(8, 8)))
    (place,) = case.match().unmatched
    (tmp_path / "rules.toml").write_text(
        f'proven = false\n\n[[rule]]\nfrom = "w"\nto = "{place}"\nsteps = [{{ scale = 0.5 }}]\n'
        'evidence = "the values, with a factor that may depend on the weights; UNPROVEN"\n'
    )
    case.change("w")
    assert case.error(rules=tmp_path / "rules.toml") < 1e-5


def test_a_little_training_is_no_factor_in_half_precision(tmp_path):
    weight = np.random.default_rng(0).normal(size=(8, 8)).astype("f")
    np.savez(tmp_path / "target.npz", w=weight.astype("f2"))
    report = ckptfmt.match(tmp_path / "target.npz", Checkpoint(weights={"w": weight * 0.999}))
    assert (report.proven, report.unmatched) == (False, {})


def test_a_gate_whose_complement_was_deleted_and_a_weight_merged_with_its_anchor(export):
    def formula(m, x):
        return m.a * m.fc(x) + (1 - m.a) * x + x.cos() * m.w + x.sin() * m.fixed

    w = torch.randn(8)
    model = Formula(formula, a=torch.tensor(0.0), fc=linear(), w=w, fixed=w.clone())
    case = export(model, "dynamo")
    case.change("fc.weight")
    assert case.error() < 1e-5
    case.change("a", "w")
    case.refuses("'a' can't be renewed")
    case.refuses("'w' can't be renewed")


def test_a_gate_at_zero_is_renewed_where_nothing_was_deleted(export):
    model = Formula(lambda m, x: x + m.a * m.fc(x), a=torch.tensor(0.0), fc=linear())
    case = export(model, "dynamo")
    case.change("a")
    assert case.error() < 1e-5


def test_a_mask_that_was_computed_from_a_weight(export):
    case = export(Formula(lambda m, x: torch.where(m.g > 0, x * m.g, x), g=torch.randn(8)))
    assert len(case.match().unmatched) == 1
    case.refuses("were computed .*: 'onnx::Where")


@pytest.mark.parametrize(
    ("exporter", "formula", "mask"),
    [
        ("legacy", lambda m, x: m.fc(x)[:, m.mask + 1], torch.tensor([3, 0, 5, 1])),
        ("dynamo", lambda m, x: m.fc(x)[:, m.mask.flip(0)], torch.tensor([3, 0, 5, 1])),
        ("legacy", lambda m, x: m.fc(x).masked_fill(m.mask[:3] == 0, 0), torch.ones(8, 8).tril()),
    ],
)
def test_a_folded_buffer_must_not_change(export, exporter, formula, mask):
    case = export(Formula(formula, fc=linear(), mask=mask.clone()), exporter)
    report = case.match()
    case.change("fc.weight")
    assert report.proven
    assert case.error(rules=report.rules) < 1e-5
    case.change("mask")
    case.refuses("'mask' has changed", rules=report.rules)
    case.refuses("were computed from weights")


def test_a_pruning_mask_that_was_all_true(export):
    mask = torch.ones(8, 8, dtype=torch.bool)
    case = export(Formula(lambda m, x: x @ (m.w * m.mask), w=torch.randn(8, 8), mask=mask))
    rules = case.match().rules
    mask[::2] = False
    case.refuses("'mask' has changed", rules=rules)


def normalized(eps):
    return models.perturb(nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4, eps), nn.ReLU()))


@pytest.mark.parametrize("eps", [1e-5, 1e-3])
def test_the_eps_of_a_float16_graph(export, eps):
    case = export(normalized(eps), shape=(1, 3, 6, 6))
    model = onnx.load(case.graph)
    for tensor in model.graph.initializer:
        tensor.CopyFrom(
            numpy_helper.from_array(numpy_helper.to_array(tensor).astype("f2"), tensor.name)
        )
    onnx.save(model, case.graph)
    report = case.match()
    assert report.rules.rules[0].steps[0].eps == eps
    assert any('assume={"eps": ' in line for line in report.advice)


def test_onnxruntime_fuses_a_convolution_with_its_activation(export):
    case = export(normalized(1e-3).append(nn.Conv2d(4, 5, 1)), shape=(1, 3, 6, 6))
    case.optimize()
    report = case.match()
    case.change("0.weight", "1.running_var")
    assert report.proven
    assert case.error(rules=report.rules) < 1e-5


@pytest.mark.parametrize(
    ("exporter", "formula", "words"),
    [
        ("legacy", lambda m, x: x * m.a.exp() + m.b, "were computed .*Exp_output_0'"),
        ("legacy", lambda m, x: (x * m.a).sin() * m.b, "may have been merged .*'[ab]'"),
        ("dynamo unfolded", lambda m, x: x.sin() * m.a + (1 - m.a) * x, "were computed .*'sub'"),
    ],
)
def test_options_excuse_nothing_that_onnxruntime_folded(export, exporter, formula, words):
    case = export(Formula(formula, a=torch.full((8,), 0.3), b=torch.full((8,), 0.3)), exporter)
    case.optimize()
    case.refuses(words)


def test_a_constant_that_equals_a_weight_is_neither_kept_nor_bound(export):
    case = export(Formula(lambda m, x: x * m.w + x.sin() * m.w.data, w=torch.randn(8)))
    report = case.match()
    assert "fixed copy of 'w'" in report.unmatched["/Constant_output_0"]
    case.change("w")
    case.refuses("constants that equal a weight")
    case.refuses("fixed copy of 'w'", rules=report.rules)
    assert case.error(rules=Rules(keep_missing="/Constant_output_0")) > 1e-3


def test_a_fill_that_became_a_constant(export):
    case = export(Formula(lambda m, x: m.fc(x) * m.g.data, fc=linear(), g=torch.ones(8)))
    case.change("g")
    case.refuses("may be in the graph as constants: 'g'")


def reset_without(folder, name, value):
    """Reset a hand-built graph from a source that lacks one of its initializers."""
    weight = np.ones((4, 4), "f")
    nodes = [helper.make_node("MatMul", ["x", "W"], ["h"])]
    nodes += [helper.make_node("Add", ["h", name], ["y"])]
    x, y = ([helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, [2, 4])] for n in "xy")
    tensors = [numpy_helper.from_array(weight, "W"), numpy_helper.from_array(value, name)]
    onnx.save(helper.make_model(helper.make_graph(nodes, "g", x, y, tensors)), folder / "g.onnx")
    np.savez(folder / "s.npz", W=weight)
    return ckptfmt.reset(folder / "g.onnx", folder / "s.npz", None)


@pytest.mark.parametrize(("name", "dtype"), [("reconstruct.bias", "f"), ("layer.order", "i")])
def test_a_dotted_name_is_a_weight(tmp_path, name, dtype):
    with pytest.raises(ckptfmt.RefusedError, match=name):
        reset_without(tmp_path, name, np.zeros(4, dtype))


@pytest.mark.parametrize(
    "name", ["const_fold_opt__7", "dense/Const:0", "/ConstantOfShape_output_0"]
)
def test_a_constant_by_name_needs_no_value(tmp_path, name):
    report = reset_without(tmp_path, name, np.zeros(4, "f"))
    assert (report.constants, report.warnings) == ([name], [])


def test_a_named_scalar_is_kept_with_a_warning(tmp_path):
    (warning,) = reset_without(tmp_path, "temperature", np.array(0.5, "f")).warnings
    assert "'temperature'" in warning
