"""Pickled modules and optimizers, TorchScript archives and quantized tensors."""

import random
from contextlib import suppress
from dataclasses import replace

import pytest
import torch
from torch import nn

import ckptfmt
from tests.converters.helpers import (
    anatomy,
    assert_bound_truly,
    assert_is_torch_tensor,
    assert_returns_as_saved,
    convert,
    notes_on,
    read_all,
    rezip,
    save,
    stepped,
    there_and_back,
    torch_file,
)

pytestmark = pytest.mark.filterwarnings("ignore")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2, bias=False))
        self.layers[2].weight = self.layers[0].weight
        self.norm = nn.BatchNorm1d(2)
        self.register_buffer("cache", torch.rand(2), persistent=False)
        self.offset = torch.rand(2)

    def forward(self, x):
        return self.norm(self.layers(x)) + self.cache + self.offset


class Trainer:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def backwards(model):
    """An optimizer whose order no shape gives away."""
    return stepped(torch.optim.Adam(list(model.parameters())[::-1]))


def assert_has_weights(checkpoint, state_dict):
    assert list(checkpoint.weights) == list(state_dict)
    for name, tensor in state_dict.items():
        assert_is_torch_tensor(checkpoint.weights[name], tensor)


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
def test_a_whole_module(tmp_path, zipped):
    model, x = Net().eval(), torch.rand(3, 2)
    source = torch_file(model, tmp_path, _use_new_zipfile_serialization=zipped)
    checkpoint = ckptfmt.load(source)
    assert_has_weights(checkpoint, model.state_dict())
    parameters = dict(model.named_parameters(remove_duplicate=False))
    kinds = {name: "parameter" if name in parameters else "buffer" for name in model.state_dict()}
    assert checkpoint.kinds == kinds
    assert checkpoint.state["not_in_state_dict"].keys() == {"cache", "offset"}
    assert "not_in_state_dict/cache" in notes_on(source)
    as_dict = torch.load(there_and_back(source), weights_only=True)
    assert anatomy(dict(as_dict)) == anatomy(dict(model.state_dict()))
    back = torch.load(there_and_back(source, trust_records=True), weights_only=False)
    assert torch.equal(back(x), model(x))
    assert anatomy(dict(back.named_parameters())) == anatomy(dict(model.named_parameters()))


def test_a_change_reaches_a_module_whose_weight_is_also_in_the_state(tmp_path):
    model = nn.Linear(2, 2)
    checkpoint = ckptfmt.load(torch_file({"watched": model.bias, "model": model}, tmp_path))
    changed = replace(checkpoint, weights={**checkpoint.weights, "bias": torch.ones(2).numpy()})
    back = torch.load(save(changed, tmp_path / "b.pt", trust_records=True), weights_only=False)
    assert back["model"].bias.tolist() == [1, 1]


def test_a_changed_module_goes_back_with_its_changes_or_else_as_a_dict(tmp_path):
    checkpoint = ckptfmt.load(torch_file(nn.Linear(2, 2), tmp_path))

    def written(**weights):
        changed = replace(checkpoint, weights={**checkpoint.weights, **weights})
        return torch.load(save(changed, tmp_path / "b.pt", trust_records=True), weights_only=False)

    assert written(bias=torch.ones(2).numpy()).bias.tolist() == [1, 1]
    assert written(bias=torch.ones(3).numpy())["bias"].tolist() == [1, 1, 1]
    assert list(written(gain=torch.ones(2).numpy())) == ["weight", "bias", "gain"]


@pytest.mark.parametrize("whole", [True, False], ids=["module", "state dict"])
def test_a_pickled_optimizer_is_bound_by_identity(tmp_path, whole):
    model = Net()
    optimizer = backwards(model)
    saved = {"model": model if whole else model.state_dict(), "optimizer": optimizer}
    source = torch_file(saved, tmp_path)
    checkpoint = ckptfmt.load(source)
    loaded = checkpoint.optimizers["main"]
    assert (loaded.algorithm, loaded.binding, checkpoint.step) == ("adam", "recorded", 2)
    assert_bound_truly(loaded, optimizer, model.named_parameters())
    as_dict = torch.load(there_and_back(source), weights_only=True)
    assert anatomy(as_dict["optimizer"]) == anatomy(optimizer.state_dict())


def test_trusted_objects_still_refer_to_each_other(tmp_path):
    model = Net()
    optimizer = backwards(model)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    trainer = Trainer(model=model, optimizer=optimizer, scheduler=scheduler, seen=5)
    model.owner = trainer
    source = torch_file({"trainer": trainer}, tmp_path)
    assert_has_weights(ckptfmt.load(source), model.state_dict())
    back = torch.load(there_and_back(source, trust_records=True), weights_only=False)["trainer"]
    assert (back.scheduler.optimizer, back.model.owner, back.seen) == (back.optimizer, back, 5)
    stepped(optimizer), stepped(back.optimizer)
    assert anatomy(back.model.state_dict()) == anatomy(model.state_dict())


def test_one_module_under_two_keys(tmp_path):
    model = nn.Linear(2, 2)
    back = torch.load(there_and_back(torch_file({"model": model, "best": model}, tmp_path)))
    assert anatomy(dict(back["best"])) == anatomy(dict(model.state_dict()))


def test_an_optimizer_alone_keeps_its_parameters_in_sight(tmp_path):
    optimizer = backwards(nn.Linear(2, 3))
    source = torch_file(optimizer, tmp_path)
    checkpoint = ckptfmt.load(source)
    assert checkpoint.optimizers["main"].binding == "unbound"
    assert [t.shape for t in checkpoint.state["not_in_state_dict"].values()] == [(3,), (3, 2)]
    back = torch.load(there_and_back(source, trust_records=True), weights_only=False)
    assert anatomy(back.param_groups) == anatomy(optimizer.param_groups)
    assert anatomy(back.state_dict()) == anatomy(optimizer.state_dict())


def test_a_module_among_the_hyperparameters_is_not_the_model(tmp_path):
    saved = {"state_dict": Net().state_dict(), "hyper_parameters": {"head": nn.Linear(2, 2)}}
    assert_has_weights(ckptfmt.load(torch_file(saved, tmp_path)), saved["state_dict"])


def test_the_optimizer_in_an_opennmt_file(corpus):
    with ckptfmt.load(corpus[0] / "torch/opennmt-2017-pickled-optimizer-object.pt") as checkpoint:
        loaded = checkpoint.optimizers["main"]
        assert (loaded.algorithm, checkpoint.step) == ("sgd", 7319)
        assert len(loaded.parameters) == len(checkpoint.weights)


def scripted(module, folder):
    module.save(folder / "model.jit")
    return folder / "model.jit"


@pytest.mark.parametrize("traced", [False, True], ids=["script", "trace"])
def test_torchscript(tmp_path, traced):
    model = Net().eval()
    module = torch.jit.trace(model, torch.rand(3, 2)) if traced else torch.jit.script(model)
    source = scripted(module, tmp_path)
    checkpoint, expected = ckptfmt.load(source), torch.jit.load(source).state_dict()
    # Tracing makes a constant of a plain tensor attribute.
    expected |= {"CONSTANTS.c0": model.offset} if traced else {}
    assert_has_weights(checkpoint, expected)
    assert checkpoint.kinds["norm.weight"] == "parameter"
    assert checkpoint.kinds["norm.running_var"] == "buffer"
    assert anatomy(dict(torch.load(there_and_back(source)))) == anatomy(dict(expected))
    with pytest.raises(ckptfmt.CheckpointError, match="TorchScript program"):
        convert(source, source, "torch")


def test_the_weights_of_a_frozen_module_are_its_constants(tmp_path):
    model = nn.Linear(2, 3).eval()
    weights = ckptfmt.load(scripted(torch.jit.freeze(torch.jit.script(model)), tmp_path)).weights
    assert sorted(tensor.shape for tensor in weights.values()) == [(3,), (3, 2)]


def quantized(dtype=torch.qint8):
    model = nn.Sequential(nn.Linear(4, 3), nn.LayerNorm(3))
    return torch.ao.quantization.quantize_dynamic(model, dtype=dtype)


@pytest.mark.parametrize("form", ["state dict", "module", "script"])
def test_quantized_weights_are_published_with_their_scales(tmp_path, form):
    model = quantized()
    if form == "script":
        source = scripted(torch.jit.script(model), tmp_path)
    else:
        source = torch_file(model if form == "module" else model.state_dict(), tmp_path)
    weights = ckptfmt.load(convert(source, tmp_path / "a.safetensors", weights_only=True)).weights
    packed = "0._packed_params._packed_params"
    integers, scale, zero = (
        torch.from_numpy(weights[f"{packed}.weight{part}"].numpy())
        for part in ("", "_scale", "_zero_point")
    )
    assert torch.equal((integers - zero) * scale.float(), model[0].weight().dequantize())
    assert_is_torch_tensor(weights[f"{packed}.bias"], model[0].bias())


@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
def test_a_quantized_model_loads_what_comes_back(tmp_path, dtype):
    model, other, x = quantized(dtype), quantized(dtype), torch.rand(2, 4)
    checkpoint = assert_returns_as_saved(model.state_dict(), tmp_path)
    assert checkpoint.weights["0._packed_params._packed_params.weight"].shape == (3, 4)
    other.load_state_dict(torch.load(tmp_path / "back.pt"))
    assert torch.equal(other(x), model(x))
    source = there_and_back(torch_file(model, tmp_path), trust_records=True)
    assert torch.equal(torch.load(source, weights_only=False)(x), model(x))


@pytest.mark.parametrize("script", [False, True])
def test_a_quantized_convolution_has_the_weights_of_its_state_dict(tmp_path, script):
    model = nn.Sequential(torch.ao.nn.quantized.Conv2d(2, 3, 2))
    model[0].scale, model[0].zero_point = 0.25, 3
    source = scripted(torch.jit.script(model), tmp_path) if script else torch_file(model, tmp_path)
    weights = ckptfmt.load(source).weights
    assert weights.keys() == {*model.state_dict(), "0.weight_scale", "0.weight_zero_point"}
    assert (weights["0.scale"].numpy(), weights["0.zero_point"].numpy()) == (0.25, 3)


def test_quantized_tensors_of_every_scheme(tmp_path):
    dense, scales, zeros = torch.rand(2, 4), torch.tensor([0.5, 0.25]), torch.tensor([0, 1])
    saved = {
        "a.weight": torch.quantize_per_tensor(dense, 0.1, 1, torch.qint8).T[1:],
        "a.weight_scale": torch.ones(1),
        "b.weight": torch.quantize_per_channel(dense, scales, zeros, 0, torch.quint8),
        "c.weight": torch.quantize_per_tensor(dense, 0.1, 1, torch.quint4x2),
    }
    weights = assert_returns_as_saved(saved, tmp_path).weights
    assert len(weights) == 10
    assert_is_torch_tensor(weights["a.weight"], saved["a.weight"].int_repr())
    assert weights["b.weight_scale"].numpy().tolist() == scales.tolist()


def test_a_quantized_lstm(tmp_path):
    model, other = (
        torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.LSTM(2, 3))) for _ in range(2)
    )
    source, x = torch_file(model.state_dict(), tmp_path), torch.rand(4, 1, 2)
    weights = ckptfmt.load(source).weights.values()
    assert [t.shape for t in weights if t.dtype == "int8"] == [(12, 2), (12, 3)]
    back = there_and_back(source, trust_records=True)
    other.load_state_dict(torch.load(back, weights_only=False))
    assert torch.equal(other(x)[0], model(x)[0])


@pytest.mark.parametrize("form", ["objects", "script"])
def test_damage_gives_only_our_errors(tmp_path, form):
    model, rng = nn.Sequential(nn.Linear(2, 2), quantized()), random.Random(0)
    if form == "script":
        source = scripted(torch.jit.script(model), tmp_path)
    else:
        source = torch_file({"model": model, "optimizer": backwards(model)}, tmp_path)
    whole, refused = source.read_bytes(), 0

    def garble(name, data):
        if not name.endswith(("data.pkl", "linear.py")):
            return data
        at = rng.randrange(len(data))
        rest = data[at + 1 :] if rng.random() < 0.95 else b""
        return data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + rest

    for _ in range(60):
        source.write_bytes(whole)
        refused += 1
        with suppress(ckptfmt.CheckpointError), read_all(rezip(source, garble)) as checkpoint:
            save(checkpoint, tmp_path / "out.pt", trust_records=True)
            refused -= 1
    assert 0 < refused < 60
