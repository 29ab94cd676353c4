"""The standard's training_info, against onnx's reference operators."""

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import ckptfmt
import ckptfmt.torch
from ckptfmt import Checkpoint, InvalidFileError, RefusedError
from tests.converters.test_popart import SHAPES, arrays, bits, graph, torch_run, torch_step

DOMAIN = "ai.onnx.preview.training"
MOMENTUM = {"alpha": 0.9, "beta": 0.75, "mode": "standard", "norm_coefficient": 0.1}
ADAM = {"alpha": 0.75, "beta": 0.875, "epsilon": 1e-9, "norm_coefficient": 0.1}
ADAGRAD = {"decay_factor": 0.25, "epsilon": 1e-6, "norm_coefficient": 0.1}
# operator, attributes, accumulators, the count before the first update, torch's counterpart
CASES = {
    "momentum": ("Momentum", MOMENTUM, "v", 0, torch.optim.SGD),
    "nesterov": ("Momentum", MOMENTUM | {"mode": "nesterov", "beta": 1.0}, "v", 0, torch.optim.SGD),
    "adagrad": ("Adagrad", ADAGRAD, "h", 0, torch.optim.Adagrad),
    "adam": ("Adam", ADAM, "vh", 1, torch.optim.Adam),
    "adam-counting-first": ("Adam", ADAM, "vh", 0, torch.optim.Adam),
}

pytestmark = pytest.mark.filterwarnings("ignore:of the two adam optimizers")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def training_model(case, updates=4, path="training.onnx", **changed):
    """The gradients are inputs, since the reference runtime has no Gradient operator."""
    operator, attributes, kinds, first, _ = CASES[case]
    state = {"rate": np.float32(0.05), "count": np.int64(first), "one": np.int64(1)}
    nodes = [helper.make_node("Add", ["count", "one"], ["new count"])]
    count = "new count" if case == "adam-counting-first" else "count"
    updated = ["count"]
    for name, shape in SHAPES.items():
        slots = [f"{kind} of {name}" for kind in kinds]
        state |= {slot: np.zeros(shape, np.float32) for slot in slots}
        inputs = ["rate", count, name, f"d {name}", *slots]
        outputs = [f"new {value}" for value in (name, *slots)]
        nodes += [
            helper.make_node(operator, inputs, outputs, domain=DOMAIN, **attributes | changed)
        ]
        updated += [name, *slots]
    model = graph(arrays(0))
    model.opset_import.append(helper.make_opsetid(DOMAIN, 1))
    info = model.training_info.add()
    info.algorithm.node.extend(nodes)
    info.algorithm.initializer.extend(
        numpy_helper.from_array(np.asarray(value), name) for name, value in state.items()
    )
    for name in updated:
        info.update_binding.add(key=name, value=f"new {name}")
    for seed in range(updates):
        update(model, arrays(seed + 1))
    onnx.save(model, path)
    return model


def protos(model):
    return [*model.graph.initializer, *model.training_info[0].algorithm.initializer]


def values(model):
    return {proto.name: numpy_helper.to_array(proto) for proto in protos(model)}


def update(model, gradients):
    info = model.training_info[0]
    given = values(model) | {f"d {name}": gradient for name, gradient in gradients.items()}
    bound = {binding.key: binding.value for binding in info.update_binding}
    ends = (
        [helper.make_empty_tensor_value_info(n) for n in names] for names in (given, bound.values())
    )
    step = helper.make_graph(info.algorithm.node, "step", *ends)
    runtime = ReferenceEvaluator(helper.make_model(step, opset_imports=model.opset_import))
    results = dict(zip(bound, runtime.run(None, given), strict=True))
    for proto in protos(model):
        if proto.name in results:
            result = np.asarray(results[proto.name], given[proto.name].dtype)
            proto.CopyFrom(numpy_helper.from_array(result, proto.name))


def error_after_a_step(model, module, optimizer):
    update(model, arrays(9))
    torch_step(module, optimizer, arrays(9))
    expected = values(model)
    return max(np.abs(p.detach().numpy() - expected[n]).max() for n, p in module.named_parameters())


@pytest.mark.parametrize("case", CASES)
def test_torch_takes_the_next_step_that_the_reference_does(case):
    model = training_model(case)
    module, optimizer = torch_run(CASES[case][4], lr=1.0)
    assert ckptfmt.torch.restore("training.onnx", module, optimizer).step == 4
    assert error_after_a_step(model, module, optimizer) < 5e-7


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("momentum", {"momentum": 0.5, "dampening": 0.5}),
        ("momentum", {"momentum": 0.5, "nesterov": True}),
        ("adagrad", {"lr_decay": 0.5}),
        ("adam", {"betas": (0.5, 0.75)}),
        ("adam-counting-first", {"betas": (0.5, 0.75)}),
    ],
)
@pytest.mark.parametrize("in_memory", [False, True])
def test_a_training_graph_takes_torchs_state_and_hyperparameters(case, settings, in_memory):
    model = training_model(case, updates=0)
    module, optimizer = torch_run(CASES[case][4], steps=3, lr=0.02, weight_decay=0.2, **settings)
    if in_memory:
        report = ckptfmt.reset_weights(model, "run.pt")
    else:
        report = ckptfmt.reset("training.onnx", "run.pt", "out.onnx")
        model = onnx.load("out.onnx")
    assert any("epsilon" in warning for warning in report.warnings) == case.startswith("adam")
    assert error_after_a_step(model, module, optimizer) < 5e-7


@pytest.mark.parametrize("case", CASES)
def test_ignore_and_fresh(case):
    untrained, model = training_model(case, updates=0), training_model(case)
    source = Checkpoint(weights=arrays(7))
    for policy, expected in (("ignore", model), ("fresh", untrained)):
        ckptfmt.reset("training.onnx", source, "out.onnx", optimizer=policy)
        result = onnx.load("out.onnx")
        assert bits(values(result)) == bits(values(expected) | arrays(7))
        assert result.training_info[0].algorithm.node == model.training_info[0].algorithm.node


def test_accumulators_go_by_their_own_names():
    model = training_model("adam")
    target = graph(arrays(7))
    with pytest.raises(RefusedError, match="h of bias +second moment"):
        ckptfmt.reset_weights(target, "training.onnx")
    ckptfmt.reset_weights(target, "training.onnx", extra="ignore", map={"v of bias": "bias"})
    assert target.graph.initializer[1].raw_data == values(model)["v of bias"].tobytes()


def test_one_node_for_all_weights_in_the_main_graph():
    slots = {f"{k} {n}": np.full(s, i, "f4") for i, k in enumerate("vh") for n, s in SHAPES.items()}
    model = graph(arrays(0) | slots | {"rate": np.float32(0.1), "count": np.int64(8)})
    inputs = ["rate", "count", *SHAPES, "d weight", "d bias", *slots]
    model.graph.node.append(helper.make_node("Adam", inputs, list("abcdef"), domain=DOMAIN))
    onnx.save(model, "training.onnx")
    checkpoint = ckptfmt.load("training.onnx")
    optimizer = checkpoint.optimizers["main"]
    assert (checkpoint.weights.keys(), checkpoint.step) == (SHAPES.keys(), 7)
    assert optimizer.slots["bias"]["exp_avg_sq"].numpy().tolist() == [1, 1, 1]
    [group] = optimizer.groups
    assert group.hyperparameters == {
        "lr": 0.1,
        "betas": (0.9, 0.999),
        "eps": 1e-6,
        "weight_decay": 0,
    }
    del model.graph.node[-1].input[-1]
    onnx.save(model, "training.onnx")
    with pytest.raises(InvalidFileError, match="has 9 inputs"):
        ckptfmt.load("training.onnx")


def test_external_accumulators(tmp_path):
    model = training_model("momentum")
    expected = values(model)["v of bias"]
    proto = next(proto for proto in protos(model) if proto.name == "v of bias")
    (tmp_path / "state.bin").write_bytes(proto.raw_data)
    proto.ClearField("raw_data")
    proto.data_location = TensorProto.EXTERNAL
    proto.external_data.add(key="location", value="state.bin")
    (tmp_path / "training.onnx").write_bytes(model.SerializeToString())
    (tmp_path / "out").mkdir()
    for policy, result in (("ignore", expected), ("fresh", 0 * expected)):
        ckptfmt.reset("training.onnx", "training.onnx", "out/out.onnx", optimizer=policy)
        slots = ckptfmt.load("out/out.onnx").optimizers["main"].slots
        assert slots["bias"]["momentum_buffer"].numpy().tolist() == result.tolist()


def test_a_count_that_the_caller_feeds_in_must_be_assumed():
    model = training_model("adam")
    del model.training_info[0].algorithm.initializer[1]
    onnx.save(model, "training.onnx")
    module, optimizer = torch_run(torch.optim.Adam)
    with pytest.raises(RefusedError, match='assume=."step"'):
        ckptfmt.torch.restore("training.onnx", module, optimizer)
    ckptfmt.torch.restore(ckptfmt.load("training.onnx", assume={"step": 4}), module, optimizer)
    assert error_after_a_step(training_model("adam"), module, optimizer) < 5e-7


def test_decay_after_the_update_is_not_torchs_adam():
    training_model("adam", norm_coefficient_post=0.01)
    with pytest.raises(RefusedError, match="is adam, not adam_post_decay"):
        ckptfmt.torch.restore("training.onnx", *torch_run(torch.optim.Adam))


def test_one_rate_cannot_take_two_values():
    model = training_model("momentum")
    model.training_info[0].algorithm.node[-1].attribute[0].f = 0.5
    module = torch.nn.Linear(4, 3)
    groups = [{"params": [module.weight], "lr": 0.1}, {"params": [module.bias], "lr": 0.2}]
    optimizer = torch.optim.SGD(groups, momentum=0.9)
    torch_step(module, optimizer, arrays(1))
    optimizer.zero_grad()
    ckptfmt.torch.save("run.ckptfmt", module, optimizer)
    before = model.SerializeToString()
    with pytest.raises(RefusedError, match="one 'rate'"):
        ckptfmt.reset_weights(model, "run.ckptfmt")
    assert model.SerializeToString() == before


def test_a_variable_of_a_home_made_update_is_accounted_for():
    model = training_model("momentum")
    del model.training_info[0].algorithm.node[1:]
    onnx.save(model, "training.onnx")
    with pytest.raises(RefusedError, match="v of bias +accumulator"):
        ckptfmt.reset_weights(graph(arrays(7)), "training.onnx")
    with pytest.raises(RefusedError, match="initial value of slot 'variable'"):
        ckptfmt.reset_weights(model, "training.onnx", optimizer="fresh")
