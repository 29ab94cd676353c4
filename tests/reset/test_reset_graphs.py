"""Resetting ONNX graphs, judged by onnxruntime."""

import os

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

import ckptfmt

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

X = torch.linspace(-1, 1, 40).reshape(2, 20)
MOMENTA = [f"optimizers/main/{i}.{p}/momentum_buffer" for i in (0, 2) for p in ("weight", "bias")]


def mlp(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(20, 30), torch.nn.ReLU(), torch.nn.Linear(30, 3))


def outputs(model):
    model = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(model).run(None, {"x": X.numpy()})[0]


def initializers(path):
    return {t.name: numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer}


@pytest.fixture
def trained(tmp_path, monkeypatch, run):
    """Leaves run.pt, run.onnx and an untrained graph.onnx in the working folder."""
    monkeypatch.chdir(tmp_path)
    model = mlp(0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(5):
        optimizer.zero_grad()
        (model(X) - 1).square().mean().backward()
        optimizer.step()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "run.pt")
    torch.onnx.export(mlp(1), (X,), "graph.onnx", input_names=["x"], dynamo=False)
    run("convert", "run.pt", "run.onnx")
    assert not np.allclose(outputs("graph.onnx"), model(X).detach(), atol=1e-2)
    return model, optimizer


@pytest.mark.parametrize("source", ["run.pt", "run.onnx"])
def test_momentum_is_refused_by_name(trained, run, source):
    result = run("reset", "graph.onnx", source, "-o", "out.onnx", status=1)
    assert all(name in result.stderr for name in MOMENTA)
    assert sorted(os.listdir()) == ["graph.onnx", "run.onnx", "run.pt"]


@pytest.mark.parametrize("source", ["run.pt", "run.onnx"])
@pytest.mark.parametrize("option", ["--extra", "--optimizer"])
def test_momentum_is_ignored_on_request(trained, run, source, option):
    run("reset", "graph.onnx", source, "-o", "out.onnx", option, "ignore")
    np.testing.assert_allclose(outputs("out.onnx"), trained[0](X).detach(), atol=1e-6)
    before, after = onnx.load("graph.onnx"), onnx.load("out.onnx")
    for tensor in (*before.graph.initializer, *after.graph.initializer):
        tensor.ClearField("raw_data")
    assert before == after


def test_momentum_is_mapped_on_request(trained, run):
    model, optimizer = trained
    graph = onnx.load("graph.onnx")
    graph.graph.initializer.append(numpy_helper.from_array(np.zeros(3, np.float32), "velocity"))
    onnx.save(graph, "graph.onnx")
    mapping = f"{MOMENTA[-1]}=velocity"
    run("reset", "graph.onnx", "run.onnx", "-o", "out.onnx", "--map", mapping, "--extra", "ignore")
    expected = optimizer.state[model[2].bias]["momentum_buffer"]
    np.testing.assert_array_equal(initializers("out.onnx")["velocity"], expected)


def test_external_data_goes_along_to_another_folder(trained, run):
    onnx.save(
        onnx.load("graph.onnx"),
        "graph.onnx",
        save_as_external_data=True,
        location="w",
        size_threshold=100,
    )
    kept = initializers("graph.onnx")["0.weight"]
    source = {k: v.numpy() for k, v in trained[0].state_dict().items() if k != "0.weight"}
    os.mkdir("out")
    ckptfmt.reset("graph.onnx", ckptfmt.Checkpoint(weights=source), "out/g.onnx", missing="keep")
    os.remove("w")
    np.testing.assert_equal(initializers("out/g.onnx"), {**source, "0.weight": kept})
    assert len(os.listdir("out")) == 2


def test_a_graph_is_not_written_where_it_would_be_lost(trained, run):
    result = run("reset", "graph.onnx", "run.pt", "-o", "out.npz", "--extra", "ignore", status=1)
    assert "would lose the graph" in result.stderr
    assert (
        "would lose the graph"
        in run("convert", "graph.onnx", "graph.onnx", "--force", status=1).stderr
    )


def test_a_model_in_memory_changes_in_place_or_not_at_all(trained):
    model = onnx.load("graph.onnx")
    with pytest.raises(ckptfmt.RefusedError):
        ckptfmt.reset_weights(model, "run.pt")
    assert model == onnx.load("graph.onnx")
    ckptfmt.reset_weights(model, "run.pt", optimizer="ignore")
    np.testing.assert_allclose(outputs(model), trained[0](X).detach(), atol=1e-6)


def test_a_model_in_memory_gets_a_new_manifest(trained):
    model, zeros = onnx.load("run.onnx"), ckptfmt.Checkpoint(weights={"2.bias": np.zeros(3, "f")})
    ckptfmt.reset_weights(model, zeros, optimizer="ignore", missing="keep")
    onnx.save(model, "out.onnx")
    assert ckptfmt.validate("out.onnx")
    assert not ckptfmt.load("out.onnx").weights["2.bias"].numpy().any()


def test_weights_in_subgraphs_constants_and_sparse_initializers(tmp_path):
    def value(name):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, [2, 20])

    typed = helper.make_tensor("inner", TensorProto.FLOAT, [20], np.ones(20))
    branch = helper.make_graph(
        [helper.make_node("Add", ["x", "inner"], ["b"])], "b", [], [value("b")], [typed]
    )
    sparse = helper.make_sparse_tensor(
        numpy_helper.from_array(np.ones(1, "f"), "sparse"),
        numpy_helper.from_array(np.array([3])),
        [20],
    )
    other = helper.make_graph([helper.make_node("Neg", ["x"], ["n"])], "n", [], [value("n")])
    nodes = [
        helper.make_node("Constant", [], ["yes"], value=numpy_helper.from_array(np.array(True))),
        helper.make_node(
            "Constant", [], ["scale"], value=numpy_helper.from_array(np.ones(20, "f"))
        ),
        helper.make_node("If", ["yes"], ["chosen"], then_branch=branch, else_branch=other),
        helper.make_node("Mul", ["chosen", "scale"], ["scaled"]),
        helper.make_node("Add", ["scaled", "sparse"], ["y"]),
    ]
    graph = helper.make_graph(nodes, "g", [value("x")], [value("y")], sparse_initializer=[sparse])
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    onnx.save(model, path := tmp_path / "graph.onnx")
    new = {
        name: np.arange(20, dtype="f") % n for n, name in enumerate(["inner", "scale", "sparse"], 3)
    }
    ckptfmt.reset(path, ckptfmt.Checkpoint(weights=new), path)
    expected = (X.numpy() + new["inner"]) * new["scale"] + new["sparse"]
    np.testing.assert_allclose(outputs(path), expected, atol=1e-6)
