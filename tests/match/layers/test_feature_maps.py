"""Layers that take or give a flattened feature map, judged by running both twins."""

import flax.linen as fl
import numpy as np
import pytest
import torch
from torch import nn

import ckptfmt
from tests.match.layers.test_real_layers import Wrapped
from tests.match.layers.three_frameworks import Flax, Keras, Torch, keras, moved, saved

pytestmark = pytest.mark.xdist_group("layouts")
kl = keras.layers
X = np.random.default_rng(0).normal(size=(2, 2, 3, 3)).astype("f4")


class Weights(Keras):
    suffix = ".weights.h5"

    def save(self, path):
        self.model.save_weights(path)


def through(x, *layers):
    for layer in layers:
        x = layer(x)
    return x


def rows(maps):
    """Make each row of torch's maps a step of a sequence, as a CRNN does."""
    return maps.transpose(1, 2).flatten(2)


def on_steps(layer, x):
    return layer(x.mT).mT


def on_rows(layers, forward, in_keras, in_flax, answers):
    """A case whose layers take the rows of a map of 4 channels, which have 12 features."""
    return (
        [nn.Conv2d(3, 4, 1), *layers],
        lambda m, x: forward(m, rows(m[0](x))),
        lambda x: in_keras(through(x, kl.Conv2D(4, 1), kl.Reshape((2, 12)))),
        in_flax and (lambda x: in_flax(fl.Conv(4, (1, 1))(x).reshape(-1, 2, 12))),
        answers,
    )


def keras_encoder(x):
    return kl.Dense(5)(kl.LayerNormalization(epsilon=1e-5)(x + kl.MultiHeadAttention(2, 6)(x, x)))


# torch's layers and how they are called, Keras's, flax's, and the answers that no config needs.
CASES = {
    "gru": lambda: on_rows(
        [nn.GRU(12, 5, batch_first=True)],
        lambda m, x: m[1](x)[0],
        kl.GRU(5, return_sequences=True),
        lambda x: fl.RNN(fl.GRUCell(5))(x),
        {"flatten": "1.l0:4"},
    ),
    "rnn": lambda: on_rows(
        [nn.RNN(12, 5, batch_first=True)],
        lambda m, x: m[1](x)[0],
        kl.SimpleRNN(5, return_sequences=True),
        lambda x: fl.RNN(fl.SimpleCell(5))(x),
        {"flatten": "1.l0:4"},
    ),
    "stacked bidirectional": lambda: on_rows(
        [nn.LSTM(12, 12, 2, batch_first=True, bidirectional=True)],
        lambda m, x: m[1](x)[0],
        lambda x: through(x, *[kl.Bidirectional(kl.LSTM(12, return_sequences=True)) for _ in "ab"]),
        None,
        {"flatten": "1.l0:4"},
    ),
    "prelu and conv1d": lambda: on_rows(
        [nn.PReLU(12), nn.Conv1d(12, 5, 2)],
        lambda m, x: on_steps(m[1:], x),
        lambda x: through(x, kl.PReLU(shared_axes=[1]), kl.Conv1D(5, 2)),
        None,
        {"flatten": "2:4"},
    ),
    "depthwise": lambda: on_rows(
        [nn.Conv1d(12, 12, 2, groups=12), nn.Conv1d(12, 5, 1)],
        lambda m, x: on_steps(m[1:], x),
        lambda x: through(x, kl.DepthwiseConv1D(2), kl.Conv1D(5, 1)),
        lambda x: fl.Conv(5, (1,))(fl.Conv(12, (2,), padding="VALID", feature_group_count=12)(x)),
        {"flatten": "1:4,2:4"},
    ),
    "transposed": lambda: on_rows(
        [nn.ConvTranspose1d(12, 5, 2)],
        lambda m, x: on_steps(m[1], x),
        kl.Conv1DTranspose(5, 2),
        lambda x: fl.ConvTranspose(5, (2,), padding="VALID")(x),
        {"flatten": "1:4"},
    ),
    "pooled steps": lambda: on_rows(
        [nn.Linear(12, 5)],
        lambda m, x: m[1](x.mean(1)),
        lambda x: through(x, kl.GlobalAveragePooling1D(), kl.Dense(5)),
        None,
        {"flatten": "1:4"},
    ),
    "residual attention": lambda: on_rows(
        [nn.MultiheadAttention(12, 2, batch_first=True), nn.LayerNorm(12), nn.Linear(12, 5)],
        lambda m, x: m[2:](x + m[1](x, x, x)[0]),
        keras_encoder,
        lambda x: fl.Dense(5)(fl.LayerNorm(1e-5)(x + fl.MultiHeadDotProductAttention(2)(x))),
        {"flatten": "1:4,2:4,3:4", "unflatten": "1:4"},
    ),
    "residual dense": lambda: on_rows(
        [nn.Linear(12, 12), nn.Linear(12, 5)],
        lambda m, x: m[2](x + m[1](x)),
        lambda x: kl.Dense(5)(x + kl.Dense(12)(x)),
        None,
        {"flatten": "1:4,2:4", "unflatten": "1:4"},
    ),
    "lstm between maps": lambda: on_rows(
        [nn.LSTM(12, 6, batch_first=True), nn.Conv2d(2, 5, 1)],
        lambda m, x: m[2](m[1](x)[0].unflatten(2, (2, 3)).transpose(1, 2)).movedim(1, -1),
        lambda x: through(
            x, kl.LSTM(6, return_sequences=True), kl.Reshape((2, 3, 2)), kl.Conv2D(5, 1)
        ),
        lambda x: fl.Conv(5, (1, 1))(fl.RNN(fl.LSTMCell(6))(x).reshape(-1, 2, 3, 2)),
        {"flatten": "1.l0:4", "unflatten": "1.l0:2"},
    ),
}


def torch_twin(layers, forward=lambda m, x: m(x)):
    torch.manual_seed(0)
    module = nn.Sequential(*layers)
    for tensor in module.parameters():
        nn.init.uniform_(tensor, -0.6, 0.6)
    return Torch(module, lambda m, x: forward(m, x.movedim(-1, 1)))


def assert_moves_both_ways(first, second, folder, answers=None):
    expected = first.outputs(X)
    files = {model: saved(model, folder / type(model).__name__) for model in (first, second)}
    path = files[first]
    for model in (second, first):
        if answers:
            assert '"flatten"' in str(ckptfmt.match(files[model], path).unmatched)
        path, _ = moved(files[model], path, folder, answers)
        model.load(path)
        np.testing.assert_allclose(model.outputs(X), expected, atol=1e-5)


@pytest.mark.parametrize("case", CASES)
def test_a_config_shows_a_map_and_other_files_take_an_answer(case, tmp_path):
    layers, forward, in_keras, in_flax, answers = CASES[case]()
    first, inputs = torch_twin(layers, forward), keras.Input(X.shape[1:])
    model = keras.Model(inputs, in_keras(inputs))
    assert_moves_both_ways(first, Keras(model), tmp_path)
    assert_moves_both_ways(first, Weights(model), tmp_path, answers)
    if in_flax:
        assert_moves_both_ways(first, Flax(Wrapped(in_flax), X), tmp_path, answers)


@pytest.mark.parametrize("is_sequential", [True, False])
def test_a_config_shows_reshapes_in_both_directions(is_sequential, tmp_path):
    down = [nn.Conv2d(3, 4, 1), nn.Flatten(), nn.Linear(24, 12), nn.LayerNorm(12)]
    up = [nn.Unflatten(1, (2, 2, 3)), nn.Conv2d(2, 5, 1)]
    first = torch_twin(down + up, lambda m, x: m(x).movedim(1, -1))
    layers = [kl.Conv2D(4, 1), kl.ReLU(negative_slope=1), kl.Reshape((-1,)), kl.Dense(12)]
    layers += [kl.LayerNormalization(epsilon=1e-5), kl.Reshape((2, 3, 2)), kl.Conv2D(5, 1)]
    x = keras.Input(X.shape[1:])
    model = keras.Sequential([x, *layers]) if is_sequential else keras.Model(x, through(x, *layers))
    assert_moves_both_ways(first, Keras(model), tmp_path)


def test_sizes_that_allow_a_residual_sum_on_a_square_map_are_asked_about(tmp_path):
    def forward(m, x):
        x = m[0](x).flatten(1)
        return m[2](x + m[1](x))

    def in_flax(x):
        x = fl.Conv(4, (1, 2), padding="VALID")(x).reshape(-1, 16)
        x += fl.Dense(16)(fl.Dense(7)(x))
        return fl.Dense(5)(x)

    block = nn.Sequential(nn.Linear(16, 7), nn.Linear(7, 16))
    first = torch_twin([nn.Conv2d(3, 4, (1, 2)), block, nn.Linear(16, 5)], forward)
    answers = {"flatten": "1.0:4,2:4", "unflatten": "1.1:4"}
    assert_moves_both_ways(first, Flax(Wrapped(in_flax), X), tmp_path, answers)


def test_a_map_that_is_permuted_first_is_asked_about(tmp_path):
    first = torch_twin([nn.Conv2d(3, 3, 1), nn.Flatten(), nn.Linear(18, 5)])
    layers = [kl.Conv2D(3, 1), kl.Permute((3, 1, 2)), kl.Flatten(), kl.Dense(5)]
    model = keras.Sequential([keras.Input(X.shape[1:]), *layers])
    assert_moves_both_ways(first, Keras(model), tmp_path, {"flatten": "none"})
