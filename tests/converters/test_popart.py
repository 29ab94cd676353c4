"""PopART's convention, against its update equations written out in NumPy."""

import json
import tracemalloc

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

import ckptfmt
import ckptfmt.torch
from ckptfmt import Checkpoint, RefusedError, UsageError

SHAPES = {"weight": (3, 4), "bias": (3,)}
SGD = {"lr": 0.05, "momentum": 0.9, "dampening": 0.25, "weight_decay": 0.1, "velocity_scaling": 8}
ADAM = {"lr": 0.01, "beta1": 0.8, "beta2": 0.95, "eps": 1e-6, "weight_decay": 0.1}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def arrays(seed):
    rng = np.random.default_rng(seed)
    return {name: rng.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}


def graph(tensors, path=None):
    """One linear layer, with any further tensors as unused initializers."""
    x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, [None, None]) for n in "xy")
    node = helper.make_node("Gemm", ["x", "weight", "bias"], ["y"], transB=1)
    protos = [numpy_helper.from_array(np.asarray(value), name) for name, value in tensors.items()]
    model = helper.make_model(
        helper.make_graph([node], "linear", [x], [y], protos),
        ir_version=10,
        opset_imports=[helper.make_opsetid("", 21)],
    )
    if path:
        onnx.save(model, path)
    return model


def initializers(model):
    model = onnx.load(model) if isinstance(model, str) else model
    return {proto.name: numpy_helper.to_array(proto) for proto in model.graph.initializer}


def bits(tensors):
    return {name: (a.dtype, a.shape, a.tobytes()) for name, a in tensors.items()}


def sgd1(tensors, gradients, *, lr, momentum, dampening, weight_decay, velocity_scaling):
    """One update with the combined accumulator, which starts at the weight's decay."""
    new, scale = dict(tensors), velocity_scaling
    for name, gradient in gradients.items():
        weight, decay = tensors[name], (1 - dampening) * weight_decay * scale
        velocity = (
            tensors.get(f"Accl___{name}", decay * weight) + (1 - dampening) * scale * gradient
        )
        update = velocity
        if f"Accl___{name}_nesterovGrad" in tensors:
            update = scale * (gradient + weight_decay * weight) + momentum * velocity
        new[name] = weight - lr / scale * update
        new[f"Accl___{name}"] = momentum * velocity + decay * new[name]
    return new


def sgd2(tensors, gradients, *, lr, momentum, dampening, weight_decay, velocity_scaling):
    new = dict(tensors)
    for name, gradient in gradients.items():
        pull = (1 - dampening) * velocity_scaling * (gradient + weight_decay * tensors[name])
        new[f"Accl1___{name}"] = momentum * tensors.get(f"Accl1___{name}", 0) + pull
        new[name] = tensors[name] - lr / velocity_scaling * new[f"Accl1___{name}"]
    return new


def adamw(tensors, gradients, *, lr, beta1, beta2, eps, weight_decay, scale=1):
    new = dict(tensors)
    for name, gradient in gradients.items():
        m, v, t = (tensors.get(f"{prefix}___{name}", 0) for prefix in ("Accl1", "Accl2", "Step"))
        m = new[f"Accl1___{name}"] = beta1 * m + (1 - beta1) * scale * gradient
        v = new[f"Accl2___{name}"] = beta2 * v + (1 - beta2) * (scale * gradient) ** 2
        t = new[f"Step___{name}"] = np.float32(t + 1)
        update = m / (1 - beta1**t) / (np.sqrt(v / (1 - beta2**t)) + scale * eps)
        new[name] = tensors[name] - lr * (update + weight_decay * tensors[name])
    return new


def rmsprop(tensors, gradients, *, lr, alpha, eps, momentum):
    new = dict(tensors)
    for name, gradient in gradients.items():
        squares, mean, velocity = (tensors.get(f"Accl{n}___{name}", 0) for n in "123")
        squares = new[f"Accl1___{name}"] = alpha * squares + (1 - alpha) * gradient**2
        mean = new[f"Accl2___{name}"] = alpha * mean + (1 - alpha) * gradient
        update = gradient / (np.sqrt(squares - mean**2) + eps)
        new[f"Accl3___{name}"] = momentum * velocity + update
        new[name] = tensors[name] - lr * new[f"Accl3___{name}"]
    return new


def trained(rule=sgd1, settings=SGD, start=None, path="training.onnx"):
    tensors = arrays(0) | (start or {})
    for seed in range(1, 6):
        tensors = rule(tensors, arrays(seed), **settings)
    graph(tensors, path)
    return tensors


def torch_run(kind=torch.optim.SGD, steps=0, **settings):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 3)
    optimizer = kind(model.named_parameters(), **settings)
    for seed in range(steps):
        torch_step(model, optimizer, arrays(20 + seed))
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "run.pt")
    return model, optimizer


def torch_step(model, optimizer, gradients):
    for name, parameter in model.named_parameters():
        parameter.grad = torch.tensor(gradients[name])
    optimizer.step()


def error_after_a_step(model, optimizer, tensors, rule, settings):
    torch_step(model, optimizer, arrays(9))
    expected = rule(tensors, arrays(9), **settings)
    return max(np.abs(p.detach().numpy() - expected[n]).max() for n, p in model.named_parameters())


def options(assume):
    return [f"--assume={key}={value}" for key, value in assume.items()]


def without(settings, *keys):
    return {key: value for key, value in settings.items() if key not in keys}


def test_accumulators_are_extra_in_an_inference_graph(run):
    tensors = trained()
    graph(arrays(7), "inference.onnx")
    reset = ("reset", "inference.onnx", "training.onnx", "-o", "out.onnx")
    for assume in ({}, SGD):
        refusal = run(*reset, *options(assume), status=1).stderr
        assert "Accl___weight" in refusal
        assert "Accl___bias" in refusal
    run(*reset, "--extra", "ignore")
    x = np.ones((1, 4), np.float32)
    [y] = onnxruntime.InferenceSession("out.onnx").run(None, {"x": x})
    np.testing.assert_allclose(y, x @ tensors["weight"].T + tensors["bias"], atol=1e-6)
    assert initializers("out.onnx").keys() == SHAPES.keys()


@pytest.mark.parametrize("name", ["Accl___bias", "optimizers/main/bias/Accl"])
def test_a_map_takes_either_name(run, name):
    tensors = trained()
    graph(arrays(7), "inference.onnx")
    run(*f"reset inference.onnx training.onnx -o out.onnx --extra ignore --map {name}=bias".split())
    assert initializers("out.onnx")["bias"].tolist() == tensors["Accl___bias"].tolist()


NESTEROV = {f"Accl___{n}_nesterovGrad": np.zeros(shape, np.float32) for n, shape in SHAPES.items()}
SCALED = {"PreviousLossScaling_FLOAT": np.float32(64)}
RMSPROP = {"lr": 0.01, "alpha": 0.9, "eps": 1e-6, "momentum": 0.5}
UNSCALED = {"algorithm": "adamw", "scaled_state": False, "loss_scaling": 64}
RUNS = {
    "sgd1": (sgd1, SGD, {}, {}, torch.optim.SGD),
    "nesterov": (sgd1, SGD | {"dampening": 0}, NESTEROV, {}, torch.optim.SGD),
    "no-momentum": (sgd1, SGD | {"momentum": 0, "dampening": 0}, {}, {}, torch.optim.SGD),
    "sgd2": (sgd2, SGD, {}, {"algorithm": "sgd"}, torch.optim.SGD),
    "adamw": (adamw, ADAM, {}, UNSCALED, torch.optim.AdamW),
    "scaled": (
        adamw,
        ADAM | {"scale": 64},
        {},
        UNSCALED | {"scaled_state": True},
        torch.optim.AdamW,
    ),
    "saved-scale": (adamw, ADAM | {"scale": 64}, SCALED, {"algorithm": "adamw"}, torch.optim.AdamW),
    "rmsprop": (rmsprop, RMSPROP, {}, {"algorithm": "rmsprop"}, torch.optim.RMSprop),
}


@pytest.mark.parametrize("way", ["file", "live"])
@pytest.mark.parametrize("case", RUNS)
def test_torch_takes_the_next_step_that_popart_would(case, way):
    rule, settings, start, assume, kind = RUNS[case]
    tensors, assume = trained(rule, settings, start), without(settings, "scale") | assume
    model, optimizer = torch_run(kind, lr=1.0)
    if way == "file":
        ckptfmt.reset("run.pt", "training.onnx", "out.pt", assume=assume)
        saved = torch.load("out.pt")
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
    else:
        ckptfmt.torch.restore(ckptfmt.load("training.onnx", assume=assume), model, optimizer)
    assert error_after_a_step(model, optimizer, tensors, rule, settings) < 5e-7


def test_hyperparameters_that_were_not_assumed_stay_the_targets():
    tensors = trained()
    model, optimizer = torch_run(steps=1, lr=SGD["lr"], momentum=0.5)
    report = ckptfmt.reset("run.pt", "training.onnx", "out.pt", assume=without(SGD, "lr"))
    assert "the source has no 'lr', so optimizer 'main' keeps its own" in report.notes
    saved = torch.load("out.pt")
    assert saved["optimizer"]["param_groups"][0].keys() == optimizer.param_groups[0].keys()
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    assert error_after_a_step(model, optimizer, tensors, sgd1, SGD) < 5e-7


def test_the_advanced_accumulator_never_passes_for_momentum():
    trained()
    model, optimizer = torch_run(steps=1, lr=0.1, momentum=0.9)
    with ckptfmt.load("training.onnx", assume={"momentum": 0.9}) as checkpoint:
        assert checkpoint.optimizers["main"].roles == {"Accl": "advanced_momentum"}
        way_out = 'assume={"dampening": ..., "weight_decay": ..., "velocity_scaling": ...}'
        with pytest.raises(RefusedError, match=way_out):
            ckptfmt.torch.restore(checkpoint, model, optimizer, extra="ignore", missing="keep")
    names = {"Accl___bias": "optimizers/main/bias/momentum_buffer"}
    with pytest.raises(RefusedError, match='assume={"momentum"'):
        ckptfmt.reset("run.pt", "training.onnx", "out.pt", optimizer="ignore", map=names)
    with pytest.raises(RefusedError, match="The target's accumulators.*assume={.momentum"):
        ckptfmt.reset("training.onnx", "run.pt", "out.onnx")


def test_inspect_shows_slots_and_no_algorithm(run):
    trained(adamw, ADAM, SCALED)
    facts = json.loads(run("inspect", "training.onnx", "--json").stdout)
    optimizer = facts["optimizers"]["main"]
    assert (facts["weights"].keys(), facts["step"]) == (SHAPES.keys(), 5)
    assert (optimizer["algorithm"], optimizer["binding"]) == (None, "recorded")
    assert optimizer["slots"]["bias"].keys() == {"Accl1", "Accl2", "step"}
    assert optimizer["shared"].keys() == SCALED.keys()


def test_settings_by_pattern():
    tensors = arrays(0)
    for name, decay in (("weight", 0.1), ("bias", 0)):
        tensors = sgd1(tensors, {name: arrays(1)[name]}, **SGD | {"weight_decay": decay})
    graph(tensors, "training.onnx")
    checkpoint = ckptfmt.load("training.onnx", assume=SGD | {"weight_decay": "0.1,*bias:0"})
    for name, decay in (("weight", 0.1), ("bias", 0)):
        momentum = checkpoint.optimizers["main"].slots[name]["momentum_buffer"]
        np.testing.assert_allclose(
            momentum, 0.75 * (arrays(1)[name] + decay * arrays(0)[name]), atol=1e-6
        )


@pytest.mark.parametrize(
    ("assume", "message"),
    [
        ({"algorithm": "adam"}, "they fit 'sgd'"),
        ({"momentum": "high"}, "must be a number"),
        ({"momentum": "nan"}, "must be finite"),
        ({"velocity_scaling": 0}, "above 0"),
        ({"weight_decay": "0,*.gamma:1"}, "matches none"),
        ({"beta1": 0.9}, "doesn't apply to this input"),
    ],
)
def test_bad_assumptions(assume, message):
    trained()
    with pytest.raises(UsageError, match=message):
        ckptfmt.load("training.onnx", assume=assume)


ODD = {
    "early": {"Accl___Gradient___weight": np.ones((3, 4), np.float32)},
    "orphan": {"Accl1___gone": np.ones(2, np.float16), "Accum___bias": np.ones(3, np.float32)},
    "replicas": {"Step___bias": np.ones(2, np.float32), "Accl1___bias": np.ones((2, 3), "f4")},
}


@pytest.mark.parametrize("case", [*RUNS, *ODD])
def test_there_and_back_bit_for_bit(case):
    if case in RUNS:
        trained(*RUNS[case][:3])
    else:
        graph(arrays(0) | ODD[case], "training.onnx")
    ckptfmt.convert("training.onnx", "native.ckptfmt")
    assert ckptfmt.load("native.ckptfmt").weights.keys() == SHAPES.keys()
    ckptfmt.convert("native.ckptfmt", "back.onnx", format="popart")
    assert bits(initializers("back.onnx")) == bits(initializers("training.onnx"))


@pytest.mark.parametrize("case", RUNS)
def test_explained_state_goes_back_as_it_came(case):
    rule, settings, start, assume, _ = RUNS[case]
    tensors = trained(rule, settings, start)
    ckptfmt.convert("training.onnx", "native.ckptfmt", assume=without(settings, "scale") | assume)
    ckptfmt.convert("native.ckptfmt", "back.onnx", format="popart")
    back = initializers("back.onnx")
    assert back.keys() == tensors.keys()
    for name, values in tensors.items():
        np.testing.assert_allclose(back[name], values, rtol=1e-6, atol=1e-6)


def test_early_names_and_packed_halves():
    model = graph(arrays(0))
    halves = np.array([1, 2, 3, 0], np.float16)
    packed = TensorProto(name="Accl___Gradient___bias", data_type=TensorProto.FLOAT16, dims=[3])
    packed.int32_data.extend(halves.view(np.int32))
    model.graph.initializer.append(packed)
    onnx.save(model, "training.onnx")
    assume = SGD | {"momentum": 0.5, "weight_decay": 0, "velocity_scaling": 2**30}
    slots = ckptfmt.load("training.onnx", assume=assume).optimizers["main"].slots
    assert slots["bias"]["momentum_buffer"].numpy().tolist() == [2**-29, 2**-28, 3 * 2**-29]


TORCH_SGD = without(SGD, "velocity_scaling")
TORCH_ADAM = {"betas": (0.8, 0.95), **without(ADAM, "beta1", "beta2")}


@pytest.mark.parametrize(
    ("kind", "arguments", "rule", "settings"),
    [
        (torch.optim.SGD, TORCH_SGD, sgd1, SGD | {"velocity_scaling": 1}),
        (
            torch.optim.SGD,
            TORCH_SGD | {"dampening": 0, "nesterov": True},
            sgd1,
            SGD | {"dampening": 0, "velocity_scaling": 1},
        ),
        (torch.optim.AdamW, TORCH_ADAM, adamw, ADAM),
        (torch.optim.RMSprop, RMSPROP | {"centered": True}, rmsprop, RMSPROP),
    ],
)
def test_popart_takes_the_next_step_that_torch_would(run, kind, arguments, rule, settings):
    model, optimizer = torch_run(kind, steps=3, **arguments)
    run("convert", "run.pt", "out.onnx", "--to", "popart")
    onnx.checker.check_model("out.onnx")
    assert all(proto.HasField("raw_data") for proto in onnx.load("out.onnx").graph.initializer)
    tensors = initializers("out.onnx")
    assert tensors.keys() == rule(tensors, arrays(0), **settings).keys()
    assert all(name in SHAPES or "___" in name for name in tensors)
    assert error_after_a_step(model, optimizer, tensors, rule, settings) < 5e-7
    # The manifest has the settings, so nothing need be assumed.
    model, optimizer = torch_run(kind, lr=1.0)
    ckptfmt.torch.restore("out.onnx", model, optimizer)
    assert error_after_a_step(model, optimizer, tensors, rule, settings) < 5e-7


@pytest.mark.parametrize(
    ("algorithm", "slots"),
    [
        ("Adam", {"Accl1": "exp_avg", "Accl2": "exp_avg_sq", "Step": "step"}),
        ("Adamax", {"Accl1": "exp_avg", "Accl2": "exp_inf", "Step": "step"}),
        ("Adagrad", {"Accl1": "sum"}),
        ("Adadelta", {"Accl1": "square_avg", "Accl2": "acc_delta"}),
        ("RMSprop", {"Accl1": "square_avg"}),
    ],
)
def test_each_slot_has_its_number(algorithm, slots):
    model, optimizer = torch_run(getattr(torch.optim, algorithm), steps=2)
    ckptfmt.convert("run.pt", "out.onnx", format="popart")
    expected = {
        f"{prefix}___{name}": optimizer.state[parameter][slot].numpy()
        for name, parameter in model.named_parameters()
        for prefix, slot in slots.items()
    }
    assert bits(without(initializers("out.onnx"), *SHAPES)) == bits(expected)
    ckptfmt.convert("out.onnx", "back.pt")
    back = torch.load("back.pt")["optimizer"]
    assert back["param_groups"] == optimizer.state_dict()["param_groups"]
    assert [float(slots["step"]) for slots in back["state"].values()] == [2, 2]


@pytest.mark.parametrize(
    ("kind", "settings", "lost", "left"),
    [
        (torch.optim.NAdam, {}, "PopART has no nadam", 2),
        (torch.optim.Adam, {"amsgrad": True}, "optimizers/main/bias/max_exp_avg_sq", 8),
    ],
)
def test_what_popart_cannot_hold_is_refused(kind, settings, lost, left):
    model, optimizer = torch_run(kind, steps=1, **settings)
    ckptfmt.torch.save("run.ckptfmt", model, optimizer, step=1, best=0.5)
    with pytest.raises(RefusedError, match=f"(?s){lost}.*state .*which has tensors"):
        ckptfmt.convert("run.ckptfmt", "out.onnx", format="popart")
    ckptfmt.convert("run.ckptfmt", "out.onnx", format="popart", allow_loss=True)
    assert len(initializers("out.onnx")) == left
    back = ckptfmt.load("out.onnx")
    assert (back.step, back.state["best"]) == (1, 0.5)


@pytest.mark.parametrize(
    ("kind", "arguments", "case"),
    [
        (torch.optim.SGD, TORCH_SGD, "sgd1"),
        (torch.optim.SGD, TORCH_SGD | {"dampening": 0, "nesterov": True}, "nesterov"),
        (torch.optim.SGD, TORCH_SGD, "sgd2"),
        (torch.optim.AdamW, TORCH_ADAM, "scaled"),
        (torch.optim.RMSprop, RMSPROP | {"centered": True}, "rmsprop"),
    ],
)
def test_a_training_model_takes_torchs_state_and_keeps_its_graph(kind, arguments, case):
    rule, settings, start, assume, _ = RUNS[case]
    before = trained(rule, settings, start)
    model, optimizer = torch_run(kind, steps=3, **arguments)
    assume = without(settings, "scale") | assume
    report = ckptfmt.reset("training.onnx", "run.pt", "out.onnx", assume=assume)
    assert report.warnings == []
    assert onnx.load("out.onnx").graph.node == onnx.load("training.onnx").graph.node
    tensors = initializers("out.onnx")
    assert list(tensors) == list(before)
    assert error_after_a_step(model, optimizer, tensors, rule, settings) < 5e-7


def test_a_training_model_has_places_for_its_own_slots_only():
    trained(adamw, ADAM, SCALED)
    torch_run(torch.optim.AdamW, steps=1, amsgrad=True)
    with pytest.raises(RefusedError) as refusal:
        ckptfmt.reset("training.onnx", "run.pt", "out.onnx", assume={"algorithm": "adamw"})
    assert {item.role for item in refusal.value.report.extra} == {"max second moment"}
    assert [item.name for item in refusal.value.report.missing] == list(SCALED)


def test_the_assumed_hyperparameters_are_the_targets():
    trained()
    torch_run(steps=1, **TORCH_SGD | {"momentum": 0.5})
    [warning] = ckptfmt.reset("training.onnx", "run.pt", None, assume=SGD).warnings
    assert "keeps the assumed 'momentum'," in warning


def test_stored_state_moves_between_training_models_as_it_is():
    tensors = trained(adamw, ADAM, SCALED)
    model = graph({name: np.zeros_like(value) for name, value in tensors.items()})
    ckptfmt.reset_weights(model, "training.onnx")
    assert bits(initializers(model)) == bits(initializers("training.onnx"))


@pytest.mark.parametrize("assume", [{}, SGD])
def test_ignore_leaves_the_accumulators_bits(assume):
    tensors = trained()
    source = Checkpoint(weights=arrays(7))
    ckptfmt.reset("training.onnx", source, "out.onnx", optimizer="ignore", assume=assume)
    assert bits(initializers("out.onnx")) == bits(tensors | arrays(7))


def test_fresh_is_the_decay_of_the_new_weights():
    trained(start={name: values + 1 for name, values in NESTEROV.items()})
    source = Checkpoint(weights=arrays(7))
    with pytest.raises(RefusedError, match='not known; assume={"momentum"'):
        ckptfmt.reset("training.onnx", source, "out.onnx", optimizer="fresh")
    ckptfmt.reset("training.onnx", source, "out.onnx", optimizer="fresh", assume=SGD)
    tensors = initializers("out.onnx")
    np.testing.assert_allclose(tensors["Accl___bias"], 8 * 0.75 * 0.1 * arrays(7)["bias"], 1e-6)
    assert not tensors["Accl___bias_nesterovGrad"].any()


@pytest.mark.parametrize(
    ("case", "assume", "ones"),
    [("adamw", UNSCALED, set()), ("rmsprop", {"algorithm": "rmsprop_tf", "momentum": 0.5}, {"1"})],
)
def test_fresh_is_each_algorithms_start(case, assume, ones):
    trained(*RUNS[case][:3])
    source = Checkpoint(weights=arrays(7))
    ckptfmt.reset("training.onnx", source, "out.onnx", optimizer="fresh", assume=assume)
    for name, values in without(initializers("out.onnx"), *SHAPES).items():
        assert (values == (name[4] in ones)).all(), name


def test_our_own_output_keeps_its_names_in_a_reset():
    torch_run(steps=1, **TORCH_SGD)
    ckptfmt.convert("run.pt", "old.onnx", format="popart")
    torch_run(steps=3, **TORCH_SGD)
    ckptfmt.convert("run.pt", "new.onnx", format="popart")
    ckptfmt.reset("old.onnx", "run.pt", "out.onnx")
    assert bits(initializers("out.onnx")) == bits(initializers("new.onnx"))


def test_an_overflow_is_refused():
    graph(arrays(0) | {"Accl___bias": np.zeros(3, np.float16)}, "training.onnx")
    torch_run(steps=1, **TORCH_SGD)
    assume = SGD | {"velocity_scaling": 1e9}
    with pytest.raises(RefusedError, match="'Accl___bias' would overflow float16"):
        ckptfmt.reset("training.onnx", "run.pt", "out.onnx", extra="ignore", assume=assume)


def test_momentum_is_worked_out_piece_by_piece():
    weight = np.linspace(0, 1, 2**24 + 5, dtype=np.float32)
    graph({"weight": weight, "Accl___weight": (4 * weight).astype(np.float16)}, "training.onnx")
    assume = {"momentum": 0.5, "dampening": 0, "weight_decay": 1, "velocity_scaling": 1}
    momentum = ckptfmt.load("training.onnx", assume=assume).optimizers["main"].slots["weight"]
    tracemalloc.start()
    for chunk in momentum["momentum_buffer"].chunks():
        last = np.frombuffer(chunk, np.float32)[-1]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert last == 6
    assert peak < weight.nbytes / 2
