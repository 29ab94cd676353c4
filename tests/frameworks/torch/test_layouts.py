"""Finding weights and counters in what people save, and giving it back as it was."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import ckptfmt
from tests.converters.helpers import (
    FORMATS,
    anatomy,
    assert_bound_truly,
    assert_is_torch_tensor,
    assert_returns_as_saved,
    convert,
    notes_on,
    save,
    stepped,
    torch_file,
    training_checkpoint,
)

NAMES = ["0.weight", "0.bias", "1.weight", "1.bias"]


def mlp(width=3):
    return nn.Sequential(nn.Linear(2, width), nn.Linear(width, width + 1))


def adam(model):
    return stepped(torch.optim.Adam(model.parameters()))


@pytest.mark.parametrize("key", ["state_dict", "model_state_dict", "model", "net", "generator"])
@pytest.mark.parametrize("optimizer_key", ["optimizer", "optimizer_state_dict", "optim", "opt"])
def test_the_usual_spellings(tmp_path, key, optimizer_key):
    model = mlp()
    optimizer = adam(model)
    saved = {
        "epoch": 3,
        key: model.state_dict(),
        "best": torch.tensor(0.5),
        optimizer_key: optimizer.state_dict(),
        "mean": torch.ones(4),
    }
    checkpoint = assert_returns_as_saved(saved, tmp_path)
    assert list(checkpoint.weights) == NAMES
    assert (checkpoint.step, checkpoint.epoch, list(checkpoint.state)) == (2, 3, ["best", "mean"])
    assert_bound_truly(checkpoint.optimizers["main"], optimizer, model.named_parameters())


def prefixed(prefix):
    return [prefix + name for name in NAMES]


LAYOUTS = {
    "bare": (lambda sd: sd(), NAMES),
    "plain dict": (lambda sd: dict(sd()), NAMES),
    "beside a counter": (lambda sd: {"iter": 1, **sd(), "note": "x"}, NAMES),
    "nested": (lambda sd: {"run": {"state": {"model": sd()}, "seed": 1}}, NAMES),
    "tuple": (lambda sd: (3, sd(), "x"), NAMES),
    "two": (lambda sd: {"G": sd(), "D": sd()}, prefixed("G.") + prefixed("D.")),
    "main and head": (
        lambda sd: {"model": sd(), "head_state_dict": sd()},
        NAMES + prefixed("head."),
    ),
    "list": (lambda sd: {"nets": [sd(), sd()]}, prefixed("nets.0.") + prefixed("nets.1.")),
    "clashing": (lambda sd: {"model": sd(), "0": sd()}, prefixed("model.") + prefixed("0.")),
    "settings": (lambda sd: {"state_dict": sd(), "hyper_parameters": {"loss": sd()}}, NAMES),
    "odd name": (lambda sd: {"model": sd(), "random_fc": sd()}, NAMES + prefixed("random_fc.")),
    "tensor": (lambda sd: torch.ones(2), ["tensor"]),
    "tensors": (lambda sd: [torch.ones(2), None, torch.ones(3)], ["0", "2"]),
    "ad hoc": (lambda sd: {"w": torch.ones(2), "b": torch.tensor(1.0), 3: "x"}, ["w", "b"]),
    "no tensors": (lambda sd: {"a": [1]}, []),
    "no container": (lambda sd: "text", []),
    "empty": (lambda sd: {"model": nn.ReLU().state_dict()}, []),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_where_weights_are_found(tmp_path, layout):
    build, names = LAYOUTS[layout]
    checkpoint = assert_returns_as_saved(build(lambda: mlp().state_dict()), tmp_path)
    assert list(checkpoint.weights) == names


@pytest.mark.parametrize(
    ("saved", "note"),
    [
        ({"model": {"fc.weight": np.ones(2)}}, "no weights were found"),
        ({"fc.weight": torch.ones(2), "fc.bias": np.ones(2)}, "'fc.bias'"),
        ({"model": mlp().state_dict(), "prompt": nn.Parameter(torch.ones(2))}, "'prompt'"),
        ({"model": mlp().state_dict(), "head": {"w": torch.ones(2)}}, "'head'"),
        ({"model": mlp(3).state_dict(), "other_ema": mlp(6).state_dict()}, "'other_ema'"),
        ({"fc.weight": torch.ones(2), "fc.bias": torch.ones(2, device="meta")}, "'fc.bias'"),
    ],
    ids=["all arrays", "one array", "parameter", "dict of tensors", "average of no model", "meta"],
)
def test_what_may_be_a_weight_is_not_left_in_the_state_silently(tmp_path, saved, note):
    assert_returns_as_saved(saved, tmp_path, weights_only=False)
    assert note in notes_on(tmp_path / "source.pt")


@pytest.mark.parametrize(
    ("others", "step", "epoch"),
    [
        ({"global_step": 9, "step": 1, "epoch": 0}, 9, 0),
        ({"iteration": 9.0, "current_epoch": np.int64(2)}, 9, 2),
        ({"step": torch.tensor(9), "epoch": torch.tensor([2.0])}, 9, 2),
        ({"meta": {"iter": 9, "epoch": 2}}, 9, 2),
        ({"optimizer_history": [{"num_updates": 1}, {"num_updates": 9}]}, 9, None),
        ({"step": 0.5, "epoch": -1}, None, None),
        ({"step": True, "epoch": "last"}, None, None),
    ],
)
def test_counters(tmp_path, others, step, epoch):
    saved = {"model": mlp().state_dict(), **others}
    checkpoint = assert_returns_as_saved(saved, tmp_path, weights_only=False)
    assert (checkpoint.step, checkpoint.epoch) == (step, epoch)
    if step:
        path = save(replace(checkpoint, step=50), tmp_path / "later.pt")
        assert ckptfmt.load(path, ignore_manifest=True).step == 50


def test_a_buffer_named_step_is_a_weight(tmp_path):
    checkpoint = assert_returns_as_saved({**mlp().state_dict(), "step": torch.tensor(4)}, tmp_path)
    assert (list(checkpoint.weights), checkpoint.step) == ([*NAMES, "step"], None)


def test_several_optimizers_each_find_their_model(tmp_path):
    models = nn.ModuleDict({"G": mlp(3), "D": mlp(6)})
    optimizers = [adam(models["D"]), stepped(adam(models["G"]))]
    saved = {name: model.state_dict() for name, model in models.items()}
    saved["optimizer_states"] = [optimizer.state_dict() for optimizer in optimizers]
    checkpoint = assert_returns_as_saved(saved, tmp_path)
    assert [optimizer.step for optimizer in checkpoint.optimizers.values()] == [2, 4]
    assert checkpoint.step is None
    for loaded, live in zip(checkpoint.optimizers.values(), optimizers, strict=True):
        assert_bound_truly(loaded, live, models.named_parameters())


@pytest.mark.parametrize("wrapped", [False, True], ids=["copy", "AveragedModel"])
def test_averaged_weights_are_slots_of_their_weights(tmp_path, wrapped):
    model, average = mlp(), mlp()
    optimizer = adam(model)
    holder = torch.optim.swa_utils.AveragedModel(average) if wrapped else average
    saved = {"ema": holder.state_dict(), "model": model.state_dict(), "opt": optimizer.state_dict()}
    checkpoint = assert_returns_as_saved(saved, tmp_path)
    assert list(checkpoint.weights) == NAMES
    assert "'ema' was taken" in notes_on(tmp_path / "source.pt")
    for name, tensor in average.state_dict().items():
        assert_is_torch_tensor(checkpoint.weights[name], model.state_dict()[name])
        assert_is_torch_tensor(checkpoint.optimizers["ema"].slots[name]["average"], tensor)
    assert_bound_truly(checkpoint.optimizers["main"], optimizer, model.named_parameters())


def test_an_edited_checkpoint_keeps_its_layout(tmp_path):
    model = mlp()
    saved = {"net": model.state_dict(), "opt": adam(model).state_dict(), "epoch": 1, "a": 1}
    checkpoint = ckptfmt.load(torch_file(saved, tmp_path))
    weights = {"new": np.ones(2, np.float32), "0.bias": checkpoint.weights["0.bias"]}
    edited = replace(checkpoint, weights=weights, optimizers={}, epoch=5, state={"b": 2})
    back = torch.load(save(edited, tmp_path / "out.pt"))
    assert list(back.pop("net")) == ["new", "0.bias"]
    assert back == {"epoch": 5, "b": 2}


def test_a_checkpoint_from_elsewhere_gets_the_usual_layout(tmp_path):
    checkpoint = training_checkpoint()
    path = save(checkpoint, tmp_path / "out.pt")
    saved = torch.load(path, mmap=True, weights_only=True)
    assert list(saved) == ["model", "optimizer", "step", "epoch", "rng", "scheduler"]
    groups = saved["optimizer"]["param_groups"]
    assert [group["params"] for group in groups] == [[0, 1], [2]]
    assert [group["param_names"] for group in groups] == [
        ["embed.weight", "fc.weight"],
        ["fc.bias"],
    ]
    expected = checkpoint.optimizers["main"].slots["fc.weight"]["exp_avg"]
    assert_is_torch_tensor(expected, saved["optimizer"]["state"][1]["exp_avg"])


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(7, 4)
        self.first, self.norm, self.second = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)
        self.head = nn.Linear(4, 7, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.second(self.norm(self.first(self.embed(tokens)))))


def train_tied(split):
    torch.manual_seed(0)
    model = Tied().bfloat16()
    groups = [[p for name, p in model.named_parameters() if split(name, p) == n] for n in (0, 1)]
    optimizer = torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}])
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.arange(7)).square().mean().backward()
        optimizer.step()
    return model, optimizer, {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


@pytest.mark.parametrize("format", [format for format in FORMATS if format != "torch"])
def test_adamw_with_batch_norm_ties_groups_and_bfloat16(tmp_path, run, format):
    model, optimizer, saved = train_tied(lambda name, parameter: parameter.ndim == 1)
    run("convert", torch_file(saved, tmp_path), tmp_path / "middle", "--to", format)
    run("convert", tmp_path / "middle", tmp_path / "back.pt")
    back = torch.load(tmp_path / "back.pt", mmap=True, weights_only=True)
    assert anatomy(back) == anatomy(saved)
    assert back["model"]["head.weight"].data_ptr() == back["model"]["embed.weight"].data_ptr()
    middle = ckptfmt.load(tmp_path / "middle")
    loaded = middle.optimizers["main"]
    assert (loaded.algorithm, loaded.binding, middle.step) == ("adamw", "inferred", 3)
    assert_bound_truly(loaded, optimizer, model.named_parameters())


@pytest.mark.parametrize("format", [format for format in FORMATS if format != "torch"])
def test_equal_shapes_split_across_groups_stay_unbound_and_whole(tmp_path, format):
    _, _, saved = train_tied(lambda name, parameter: name.startswith("first"))
    middle = convert(torch_file(saved, tmp_path), tmp_path / "middle", format)
    assert ckptfmt.load(middle).optimizers["main"].binding == "unbound"
    assert anatomy(torch.load(convert(middle, tmp_path / "back.pt"))) == anatomy(saved)
