"""Resets that are checked by running the graph, and those between objects in memory."""

import copy
import io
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


class Ending(nn.Module):
    """A net, and a function of its result and of further inputs."""

    def __init__(self, ending):
        super().__init__()
        self.net, self.ending = trained(0).eval(), ending

    def forward(self, x, y=None, z=None):
        return self.ending(self.net(x), y, z)


def checking(model, arguments, **options):
    """Export a model, and return a function that checks a reset against a model and inputs."""
    torch.onnx.export(model, arguments, file := io.BytesIO(), dynamo=False, **options)
    graph = onnx.load_from_string(file.getvalue())
    rules = ckptfmt.match(graph, model).rules
    return lambda *check: ckptfmt.reset_weights(graph, model, rules=rules, check=check).notes


Y = torch.linspace(0, 1, 12).reshape(2, 3, 2)


@pytest.mark.parametrize(
    ("ending", "exported", "given"),
    [
        (lambda out, y, z: out + y - 2 * z, (X, Y, Y + 1), {"z": Y + 1, "x": X, "y": Y}),
        (lambda out, y, z: out + z, (X, Y, Y + 1), (X, Y, Y + 1)),
        (lambda out, y, z: out * y, (X, 2.0), (X, 3.0)),
        (lambda out, y, z: out * y[0].exp(), (X, [Y]), (X.double().numpy(), [Y.numpy()])),
        (lambda out, y, z: (out.argmax(-1), out > 0, (out - out.mean()).sqrt()), (X,), X),
    ],
    ids=["keywords in any order", "an unused input", "a number", "NumPy's", "ints, bools, NaNs"],
)
def test_a_check_takes_what_the_exporter_took(ending, exported, given):
    model, other = Ending(ending), Ending(ending)
    names = ["x", "y", "z"] if isinstance(given, tuple) else ["a", "b", "c"]
    check = checking(model, exported, input_names=names[: len(exported)])
    assert "the check passed" in check(model, given)[-1]
    other.net = trained(1)
    with pytest.raises(ckptfmt.RefusedError, match="The check failed"):
        check(other, given)


@pytest.mark.parametrize("x", [X[:0], X * np.nan], ids=["empty", "NaN"])
def test_outputs_that_any_weights_would_give_do_not_pass(x):
    model = trained(0).eval()
    check = checking(model, (X,), input_names=["x"], dynamic_axes={"x": {0: "batch"}})
    assert "the check passed" in check(model, X[:1])[-1]
    with pytest.raises(ckptfmt.RefusedError, match="shows nothing"):
        check(model, x)


def test_the_tolerance_is_that_of_the_narrowest_dtype():
    def off_by(share, model, x):
        return lambda _: model(x).float() * (1 + share)

    model = trained(0).eval().half()
    check = checking(model, (X.half(),))
    assert "the check passed" in check(off_by(0.005, model, X.half()), X)[-1]
    with pytest.raises(ckptfmt.RefusedError, match="off by"):
        check(off_by(0.02, model, X.half()), X)

    model = Ending(lambda out, y, z: out.float())
    check = checking(model, (X,))
    assert "the check passed" in check(copy.deepcopy(model).half(), X.half())[-1]
    with pytest.raises(ckptfmt.RefusedError, match="off by"):
        check(off_by(0.005, model, X), X)


def test_a_dict_of_state_dicts_is_no_source(later):
    with pytest.raises(ckptfmt.UsageError, match="state dict alone"):
        ckptfmt.match("g.onnx", {"model": later.state_dict(), "epoch": 3})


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
