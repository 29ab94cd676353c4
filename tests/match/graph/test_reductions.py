"""Weights that keep their own place, and whose sum or maximum a tool folded or deleted."""

import pytest
import torch
from torch import nn

import ckptfmt
from tests.match.graph import models
from tests.match.graph.random_models import Formula
from tests.match.graph.trials import optimize

pytest.importorskip("onnxsim")

FORMULAS = {
    "sum": lambda m, x: m.fc(x).sin() * m.g / m.g.sum(),
    "sum and eps": lambda m, x: m.fc(x).sin() * m.g / (m.g.sum() + 1e-4),
    "round formula": lambda m, x: m.fc(x).sin() * m.g / (m.g.relu().sum() + 1),
    "max": lambda m, x: m.fc(x).sin() * m.g / m.g.max(),
    "inner max": lambda m, x: (m.fc(x).sin() * m.g / m.g.max()).cos(),
    "zeros": lambda m, x: x * m.g + m.fc(x) + m.fc.weight.abs().sum(),
    "bias": lambda m, x: m.fc(x).sin() * m.g + m.fc.bias.mean(),
    "count": lambda m, x: m.fc(x).sin() * m.g / ((m.fc.weight > 0).sum() + 1),
    "norm": lambda m, x: m.fc(x).sin() * m.g / (m.fc.bias.norm() + 3),
    "fused": lambda m, x: (x * m.g) @ m.fc.weight / m.g.sum() + m.fc.bias,
    "length": lambda m, x: m.fc(x).sin() * m.g / x.size(-1) * x.size(-1) ** -0.5,
}


def exported(folder, formula, gain, exporter, optimizer):
    torch.manual_seed(0)
    model = Formula(FORMULAS[formula], fc=nn.Linear(4, 4), g=torch.tensor(gain)).eval()
    nn.init.zeros_(model.fc.weight if formula == "zeros" else model.fc.bias)
    inputs, graph = (torch.randn(2, 4),), folder / "g.onnx"
    models.export(model, inputs, graph, exporter)
    optimize(graph, optimizer, graph)
    torch.save(model.state_dict(), folder / "old.pt")
    return model, inputs, graph, ckptfmt.match(graph, folder / "old.pt")


@pytest.mark.parametrize(
    ("formula", "gain", "exporter", "optimizer", "reduced"),
    [
        ("sum", [1.0] * 4, "legacy", "ort basic", "g"),
        ("sum", [0.5, 1, 2, 0.5], "legacy", "onnxsim", "g"),
        ("bias", [0.5, 1, 2, 0.5], "legacy", "ort basic", "fc.bias"),
        ("round formula", [0.5, 1, 2, 0.5], "legacy", "ort basic", "g"),
        ("round formula", [0.5, 1, 2, 0.5], "legacy", "onnxsim", "g"),
        ("sum and eps", [0.93547, 1.2371, 0.96044, 0.7713], "legacy", "onnxsim", "g"),
        ("max", [1.0] * 4, "dynamo", "plain", "g"),
        ("inner max", [0.5, 1, 0.25, 0.5], "dynamo", "plain", "g"),
        ("zeros", [0.5, 3, 2, 0.5], "dynamo", "plain", "fc.weight"),
        ("zeros", [0.5, 3, 2, 0.5], "dynamo", "ort basic", "fc.weight"),
        ("inner max", [1.0] * 4, "dynamo", "ort basic", "g"),
        ("inner max", [1.0] * 4, "legacy", "ort basic", "g"),
        ("count", [0.5, 3, 2, 0.5], "legacy", "ort basic", "fc.weight"),
        ("count", [0.5, 3, 2, 0.5], "legacy", "onnxsim", "fc.weight"),
        ("count", [0.5, 3, 2, 0.5], "dynamo", "onnxslim", "fc.weight"),
        ("norm", [0.5, 3, 2, 0.5], "legacy", "ort basic", "fc.bias"),
        ("fused", [0.93547, 1.2371, 0.96044, 0.7713], "legacy", "ort extended", "g"),
    ],
)
def test_a_reduced_weight_must_not_change(tmp_path, formula, gain, exporter, optimizer, reduced):
    model, inputs, graph, report = exported(tmp_path, formula, gain, exporter, optimizer)
    source, new = tmp_path / "new.pt", tmp_path / "new.onnx"
    weights = model.state_dict()
    if not report.unmatched:
        assert reduced in report.rules.unchanged
        for name in weights.keys() - report.rules.unchanged.keys():
            weights[name] += torch.rand_like(weights[name])
        torch.save(weights, source)
        ckptfmt.reset(graph, source, new, rules=report.rules, fsync=False)
        assert models.error(new, model, inputs) < 1e-5
    weights[reduced] += torch.rand_like(weights[reduced])
    torch.save(weights, source)
    for rules in (report.rules, None):
        with pytest.raises(ckptfmt.RefusedError):
            ckptfmt.reset(graph, source, None, rules=rules, extra="ignore", missing="keep")


def test_a_number_that_follows_from_a_length_is_constant(tmp_path):
    model, inputs, graph, report = exported(tmp_path, "length", [3.0] * 4, "legacy", "ort basic")
    models.perturb(model.fc)
    ckptfmt.reset(graph, model, tmp_path / "new.onnx", rules=report.rules, fsync=False)
    assert models.error(tmp_path / "new.onnx", model, inputs) < 1e-5
