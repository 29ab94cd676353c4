"""Runs that change framework, against one that doesn't."""

import flax.linen as fl
import numpy as np
import pytest
import torch
from torch import nn

import ckptfmt
from tests.match.layers.three_frameworks import ADAMW, Flax, Keras, Torch, keras, moved, saved

pytestmark = pytest.mark.xdist_group("layouts")
kl = keras.layers


class FlaxConvNet(fl.Module):
    @fl.compact
    def __call__(self, x, training=False):
        for _ in range(2):
            x = fl.Conv(4, (3, 3), padding="VALID", use_bias=False)(x)
            x = fl.tanh(fl.BatchNorm(not training, momentum=0.9)(x))
        x = x.reshape(len(x), -1)
        for _ in range(2):
            x = fl.tanh(fl.Dense(16)(x))
        return fl.Dense(3)(x)


def conv_net(framework, x):
    """Its two convolutions are square and alike, and so are two of its dense layers."""
    if framework == "flax":
        return Flax(FlaxConvNet(), x, trained=True)
    if framework == "torch":
        maps = [[nn.Conv2d(4, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Tanh()] for _ in range(2)]
        head = [nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 3)]
        module = nn.Sequential(*maps[0], *maps[1], nn.Flatten(), *head)
        return Torch(module, lambda module, x: module(x.movedim(-1, 1)), trained=True)
    layers = [keras.Input(x.shape[1:])]
    for _ in range(2):
        norm = kl.BatchNormalization(momentum=0.9, epsilon=1e-5)
        layers += [kl.Conv2D(4, 3, use_bias=False), norm, kl.Activation("tanh")]
    head = [kl.Dropout(0.0), kl.Dense(16, "tanh"), kl.Dense(16, "tanh"), kl.Dense(3)]
    return Keras(keras.Sequential([*layers, kl.Flatten(), *head]), trained=True)


class FlaxTransformer(fl.Module):
    @fl.compact
    def __call__(self, x, training=False):
        x = fl.Embed(8, 8)(x)
        for _ in range(2):
            x = fl.LayerNorm(1e-5)(x + fl.MultiHeadDotProductAttention(2)(x))
            hidden = fl.gelu(fl.Dense(16)(x), approximate=False)
            x = fl.LayerNorm(1e-5)(x + fl.Dense(8)(hidden))
        return fl.Dense(8)(x)


def transformer(framework, x):
    if framework == "flax":
        return Flax(FlaxTransformer(), x, trained=True)
    if framework == "torch":
        blocks = [nn.TransformerEncoderLayer(8, 2, 16, 0, "gelu", batch_first=True) for _ in "ab"]
        return Torch(nn.Sequential(nn.Embedding(8, 8), *blocks, nn.Linear(8, 8)), trained=True)
    inputs = keras.Input(x.shape[1:], dtype="int32")
    x = kl.Embedding(8, 8)(inputs)
    for _ in range(2):
        x = kl.LayerNormalization(epsilon=1e-5)(x + kl.MultiHeadAttention(2, 4)(x, x))
        x = kl.LayerNormalization(epsilon=1e-5)(x + kl.Dense(8)(kl.Dense(16, "gelu")(x)))
    return Keras(keras.Model(inputs, kl.Dense(8)(x)), trained=True)


def batches_for(build):
    rng = np.random.default_rng(0)
    if build is conv_net:
        x, y = rng.normal(size=(30, 16, 6, 6, 4)).astype("f4"), rng.normal(size=(30, 16, 3))
    else:
        x, y = rng.integers(8, size=(30, 16, 5), dtype="i4"), rng.normal(size=(30, 16, 5, 8))
    return list(zip(x, y.astype("f4"), strict=True))


@pytest.mark.parametrize("build", [conv_net, transformer])
def test_a_run_goes_on_as_if_it_had_stayed(build, tmp_path):
    batches = batches_for(build)
    torch.manual_seed(0)
    reference = build("torch", None)
    reference.train(batches[:10])
    start = saved(reference, tmp_path / "run")
    reference.train(batches[10:])
    models = {name: build(name, batches[0][0]) for name in ("torch", "keras", "flax")}
    fresh = {name: saved(model, tmp_path / name) for name, model in models.items()}

    def move(path, name, **options):
        has_optax = name == "flax" or path.suffix == Flax.suffix
        assume = {"algorithm": "adamw", **ADAMW} if has_optax else None
        return moved(fresh[name], path, tmp_path, assume=assume, **options)[0]

    def worst(route, **options):
        path, at = start, 10
        for name, steps in route:
            models[name].load(move(path, name, **options))
            models[name].train(batches[at : (at := at + steps)])
            path = saved(models[name], tmp_path / f"later-{name}")
        path = path if path.suffix == Torch.suffix else move(path, "torch", **options)
        weights = torch.load(path)["model"]
        error = max(
            (weights[n] - p).abs().max().item() for n, p in reference.module.named_parameters()
        )
        print(f"{build.__name__} {route} {options}: {error:.1e}")
        return error

    assert worst([("keras", 20)]) < 1e-4
    assert worst([("flax", 20)]) < 1e-4
    assert worst([("keras", 7), ("flax", 7), ("torch", 6)]) < 1e-4
    assert worst([("flax", 20)], optimizer="ignore") > 1e-3
    advice = " ".join(ckptfmt.match(fresh["keras"], start).advice)
    assert ("Running variances drift" in advice) == (build is conv_net)
    assert "eps and momentum" in advice
