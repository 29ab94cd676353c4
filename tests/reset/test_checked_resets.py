"""Resets that are checked by running the graph, and those between objects in memory."""

import copy
import sys

import numpy as np
import onnx
import onnx_ir
import onnxruntime
import pytest
import torch
from torch import nn

import ckptfmt
import ckptfmt.onnx

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.xdist_group("checked_resets")]
X = torch.linspace(-1, 1, 24).reshape(2, 3, 4)


def net(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5), nn.LayerNorm(4), nn.Linear(4, 2))


def trained(seed):
    model = net(seed)
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    return model


def outputs(model):
    return copy.deepcopy(model).eval()(X).detach().numpy()


def ran(graph):
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    return session.run(None, {session.get_inputs()[0].name: X.numpy()})[0]


@pytest.fixture
def later(tmp_path, monkeypatch):
    """A model of which there are a graph, unproven rules, a file and a check."""
    monkeypatch.chdir(tmp_path)
    torch.onnx.export(net(0), (X,), "g.onnx", dynamo=False, input_names=["x"], output_names=["y"])
    model = trained(1)
    torch.save(model.state_dict(), "later.pt")
    assert not ckptfmt.match("g.onnx", model, "rules.toml").proven
    ckptfmt.onnx.save_check("check.npz", "g.onnx", model, X)
    return model


def test_a_passed_check_replaces_the_warning(later, run):
    command = ["reset", "g.onnx", "later.pt", "--rules", "rules.toml", "-o", "new.onnx", "--force"]
    assert "unproven" in run(*command).output
    output = run(*command, "--check", "check.npz").output
    assert "unproven" not in output
    assert "the check passed" in output
    with np.load("check.npz") as sample:
        np.testing.assert_array_equal(sample["x"], X)
        np.testing.assert_allclose(ran(onnx.load("new.onnx")), sample["y"], atol=1e-5)
    assert later.training


def test_a_failed_check_changes_nothing(later, run, tmp_path):
    torch.save(trained(2).state_dict(), "other.pt")
    (tmp_path / "new.onnx").write_bytes((tmp_path / "g.onnx").read_bytes())
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    command = ["reset", "g.onnx", "other.pt", "--rules", "rules.toml", "--check", "check.npz"]
    for ending in (["-o", "new.onnx", "--force"], ["--dry-run"]):
        assert "'y' is off by" in run(*command, *ending, status=1).output
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    graph = onnx.load("g.onnx")
    with pytest.raises(ckptfmt.RefusedError) as refusal:
        ckptfmt.reset_weights(graph, "other.pt", rules="rules.toml", check=(later, X))
    assert len(refusal.value.report.conflicts) == 1
    assert graph == onnx.load("g.onnx")


def test_a_live_model_takes_its_inputs_in_any_form(later):
    for inputs in (X, (X,), X.numpy(), {"input": X}):
        graph = onnx.load("g.onnx")
        report = ckptfmt.reset_weights(graph, later, rules="rules.toml", check=(later, inputs))
        assert not report.warnings
        np.testing.assert_allclose(ran(graph), outputs(later), atol=1e-5)


@pytest.mark.parametrize(
    ("change", "error", "complaint"),
    [
        (lambda x, y: {"x": x}, ckptfmt.UsageError, "its outputs, 'y'"),
        (lambda x, y: {"y": y}, ckptfmt.UsageError, "inputs, 'x'"),
        (lambda x, y: {"x": x, "y": y, "z": y}, ckptfmt.UsageError, "'z'"),
        (lambda x, y: {"x": x, "y": y, "ckptfmt.tolerance": np.inf}, ckptfmt.UsageError, "below"),
        (lambda x, y: {"x": x, "y": np.array([{}])}, ckptfmt.InvalidFileError, "pickle"),
        (lambda x, y: {"x": x[0], "y": y}, ckptfmt.RefusedError, "could not run"),
        (lambda x, y: {"x": x, "y": y[:1]}, ckptfmt.RefusedError, "shape"),
        (lambda x, y: {"x": x, "y": y * np.nan}, ckptfmt.RefusedError, "NaN"),
        (lambda x, y: {"x": x, "y": y * np.inf}, ckptfmt.RefusedError, "off by"),
        (lambda x, y: {"x": x, "y": y * 1.001}, ckptfmt.RefusedError, "off by"),
    ],
)
def test_a_check_that_shows_nothing_does_not_pass(change, error, complaint, later):
    np.savez("bad.npz", **change(X.numpy(), outputs(later)))
    with pytest.raises(error, match=complaint):
        ckptfmt.reset("g.onnx", "later.pt", None, rules="rules.toml", check="bad.npz")


def test_a_check_takes_wide_inputs_and_a_tolerance(later):
    def notes(check):
        return ckptfmt.reset("g.onnx", later, None, rules="rules.toml", check=check).notes

    assert notes({"x": X.double(), "y": outputs(later)}) == ["the check passed for 'y'"]
    ckptfmt.onnx.save_check("c.npz", "g.onnx", lambda x: outputs(later) * 1.001, X, tolerance=0.01)
    assert notes("c.npz") == ["the check passed for 'y'"]


def test_a_check_needs_a_graph_and_onnxruntime(later, monkeypatch):
    with pytest.raises(ckptfmt.UsageError, match="ONNX graph"):
        ckptfmt.reset("later.pt", "later.pt", None, check="check.npz")
    with pytest.raises(ckptfmt.UsageError, match="ONNX graph"):
        ckptfmt.reset_weights(net(0), later, check="check.npz")
    with pytest.raises(ckptfmt.UsageError, match="comes first"):
        ckptfmt.onnx.save_check("g.onnx", "check.npz", later, X)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ckptfmt.UnsupportedError, match="pip install onnxruntime"):
        ckptfmt.reset("g.onnx", later, None, rules="rules.toml", check="check.npz")


def test_a_program_is_matched_and_refreshed_with_no_file():
    model = net(0).eval()
    program = torch.onnx.export(model, (X,), verbose=False)
    before = outputs(model)
    np.testing.assert_allclose(program(X)[0], before, atol=1e-5)
    report = ckptfmt.match(program, model)
    assert report.proven
    for source in (trained(1), trained(2)):
        ckptfmt.reset_weights(program, source.state_dict(), rules=report.rules, check=(source, X))
        np.testing.assert_allclose(program(X)[0], outputs(source), atol=1e-5)
    np.testing.assert_array_equal(outputs(model), before)


@pytest.mark.parametrize("exported", [net, trained], ids=["merged weights", "distinct weights"])
def test_an_ir_model_with_external_data_is_refreshed(exported, tmp_path):
    path, model = tmp_path / "g.onnx", nn.Sequential(exported(0), nn.LayerNorm(2), nn.LayerNorm(2))
    model = model[0] if exported is trained else model
    torch.onnx.export(model, (X,), path, dynamo=False)
    onnx.save(onnx.load(path), path, save_as_external_data=True, size_threshold=0)
    target = onnx_ir.load(path)
    graph, rules = target.graph, ckptfmt.match(target, model).rules
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    ckptfmt.reset_weights(target, model, rules=rules)
    np.testing.assert_allclose(ran(onnx_ir.to_proto(target)), outputs(model), atol=1e-4)
    assert (target.graph is graph) == (exported is trained)


def test_a_module_can_be_its_own_source():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    first, second = (layer.weight.detach().clone() for layer in model)
    ckptfmt.reset_weights(model, model, map={"0.weight": "1.weight", "1.weight": "0.weight"})
    assert model[0].weight.equal(second)
    assert model[1].weight.equal(first)


def test_initializers_come_from_a_path_or_a_module(later):
    assert ckptfmt.onnx.initializers("later.pt") == ckptfmt.onnx.initializers(later)
    assert [proto.name for proto in ckptfmt.onnx.initializers(later)] == list(later.state_dict())
