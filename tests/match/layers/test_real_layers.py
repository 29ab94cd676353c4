"""Each layout, judged by the outputs of the real layers."""

from itertools import pairwise

import flax.linen as fl
import numpy as np
import onnx
import pytest
import torch
from torch import nn

import ckptfmt
import ckptfmt.onnx
from tests.match.layers.three_frameworks import Flax, Keras, Torch, keras, moved, saved

pytestmark = pytest.mark.xdist_group("layouts")
kl = keras.layers


def on_maps(module, x):
    return module(x.movedim(-1, 1)).movedim(1, -1)


def on_sequences(module, x):
    return module(x)[0]


class Wrapped(fl.Module):
    function: object

    @fl.compact
    def __call__(self, x):
        return self.function(x)


def convolution(window, groups=1):
    return (
        (*[5] * len(window), 4),
        getattr(nn, f"Conv{len(window)}d")(4, 4, window, groups=groups),
        on_maps,
        getattr(kl, f"Conv{len(window)}D")(4, window, groups=groups),
        lambda x: fl.Conv(4, window, padding="VALID", feature_group_count=groups)(x),
    )


def transposed(window, outputs, flag, to_match=None):
    return (
        (*[3] * len(window), 4),
        getattr(nn, f"ConvTranspose{len(window)}d")(4, outputs, window, stride=2),
        on_maps,
        getattr(kl, f"Conv{len(window)}DTranspose")(outputs, window, strides=2),
        lambda x: fl.ConvTranspose(
            outputs, window, (2,) * len(window), "VALID", transpose_kernel=flag
        )(x),
        {"flax": to_match},
    )


def recurrent(name):
    return (
        (3, 4),
        getattr(nn, name)(4, 4, batch_first=True),
        on_sequences,
        getattr(kl, name)(4, return_sequences=True),
        lambda x: fl.RNN(getattr(fl, f"{name}Cell")(4))(x),
    )


def chain(*layers):
    return keras.Sequential(list(layers))


# The input's shape, then torch's layer and how it is called, Keras's, flax's, and assumptions.
CASES = {
    "dense": lambda: ((4,), nn.Linear(4, 4), None, kl.Dense(4), lambda x: fl.Dense(4)(x)),
    "conv1d": lambda: convolution((4,)),
    "grouped conv2d": lambda: convolution((2, 2), groups=2),
    "conv3d": lambda: convolution((2, 3, 2)),
    "depthwise": lambda: (
        (5, 5, 3),
        nn.Conv2d(3, 6, 3, groups=3),
        on_maps,
        kl.DepthwiseConv2D(3, depth_multiplier=2),
        lambda x: fl.Conv(6, (3, 3), padding="VALID", feature_group_count=3)(x),
    ),
    "transposed": lambda: transposed((3, 2), 5, False),
    "transposed kernel": lambda: transposed((3,), 5, True),
    "transposed and square": lambda: transposed((3, 3), 4, False, {"flipped": "ConvTranspose_0"}),
    "flatten and norms": lambda: (
        (4, 4, 2),
        nn.Sequential(
            nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.LayerNorm(16), nn.Linear(16, 16)
        ),
        lambda module, x: module(x.movedim(-1, 1)),
        chain(
            kl.Conv2D(4, 3),
            kl.BatchNormalization(epsilon=1e-5),
            kl.Flatten(),
            kl.LayerNormalization(epsilon=1e-5),
            kl.Dense(16),
        ),
        lambda x: fl.Dense(16)(
            fl.LayerNorm(1e-5)(
                fl.BatchNorm(True)(fl.Conv(4, (3, 3), padding="VALID")(x)).reshape(len(x), -1)
            )
        ),
    ),
    "unflatten": lambda: (
        (3,),
        nn.Sequential(nn.Linear(3, 24), nn.Unflatten(1, (4, 2, 3)), nn.Conv2d(4, 5, 2)),
        lambda module, x: module(x).movedim(1, -1),
        chain(kl.Dense(24), kl.Reshape((2, 3, 4)), kl.Conv2D(5, 2)),
        lambda x: fl.Conv(5, (2, 2), padding="VALID")(fl.Dense(24)(x).reshape(-1, 2, 3, 4)),
        {"torch flax": {"unflatten": "0:4"}},
    ),
    "embedding": lambda: (
        None,
        nn.Embedding(4, 4),
        None,
        kl.Embedding(4, 4),
        lambda x: fl.Embed(4, 4)(x),
    ),
    "prelu": lambda: (
        (3, 3, 4),
        nn.Sequential(nn.Conv2d(4, 5, 1), nn.PReLU()),
        on_maps,
        chain(kl.Conv2D(5, 1), kl.PReLU(shared_axes=[1, 2, 3])),
        lambda x: fl.PReLU()(fl.Conv(5, (1, 1))(x)),
    ),
    "lstm": lambda: recurrent("LSTM"),
    "gru": lambda: recurrent("GRU"),
    "rnn": lambda: (
        (3, 4),
        nn.RNN(4, 4, batch_first=True),
        on_sequences,
        kl.SimpleRNN(4, return_sequences=True),
        lambda x: fl.RNN(fl.SimpleCell(4))(x),
    ),
    "bidirectional": lambda: (
        (3, 4),
        nn.LSTM(4, 2, batch_first=True, bidirectional=True),
        on_sequences,
        kl.Bidirectional(kl.LSTM(2, return_sequences=True)),
        lambda x: fl.Bidirectional(fl.RNN(fl.LSTMCell(2)), fl.RNN(fl.LSTMCell(2)))(x),
    ),
    "attention": lambda: (
        (3, 6),
        nn.MultiheadAttention(6, 2, batch_first=True),
        lambda module, x: module(x, x, x)[0],
        lambda x: kl.MultiHeadAttention(2, 3)(x, x),
        lambda x: fl.MultiHeadDotProductAttention(2)(x),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_outputs_agree_between_any_two(case, tmp_path):
    torch.manual_seed(0)
    shape, module, forward, layer, function, *assumed = CASES[case]()
    x = (
        np.random.default_rng(0).normal(size=(2, *shape)).astype("f4")
        if shape
        else np.eye(4, dtype="i4")
    )
    for tensor in module.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(-0.6, 0.6)
    for name, tensor in module.named_buffers():
        tensor.abs_().add_("var" in name)
    inputs = keras.Input(x.shape[1:], dtype=x.dtype.name)
    models = {
        "torch": Torch(module, forward),
        "keras": Keras(keras.Model(inputs, layer(inputs))),
        "flax": Flax(Wrapped(function), x),
    }
    expected = models["torch"].outputs(x)
    files = {name: saved(model, tmp_path / name) for name, model in models.items()}
    path, route = files["torch"], ["torch", "keras", "flax", "torch", "flax", "keras", "torch"]
    for old, new in pairwise(route):
        answers = dict(*assumed)
        needs = next((answers[key] for key in answers if set(key.split()) <= {old, new}), None)
        if needs:
            assert f'assume={{"{next(iter(needs))}": ' in str(
                ckptfmt.match(files[new], path).unmatched
            )
        path, _ = moved(files[new], path, tmp_path, needs)
        models[new].load(path)
        np.testing.assert_allclose(models[new].outputs(x), expected, atol=1e-5, err_msg=new)


def test_a_prelu_with_a_slope_for_each_channel(tmp_path):
    x = np.random.default_rng(0).normal(size=(2, 3, 3, 4)).astype("f4")
    module = nn.Sequential(nn.Conv2d(4, 9, 1), nn.PReLU(9))
    nn.init.normal_(module[1].weight)

    def twin(shared_axes):
        return chain(keras.Input(x.shape[1:]), kl.Conv2D(9, 1), kl.PReLU(shared_axes=shared_axes))

    model = twin([1, 2])
    ckptfmt.reset_weights(model, module, rules=ckptfmt.match(model, module).rules)
    np.testing.assert_allclose(model(x), Torch(module, on_maps).outputs(x), atol=1e-5)
    # These are nine slopes too, but one for each position.
    assert "shared_axes" in str(ckptfmt.match(twin([3]), module).unmatched)


def test_a_live_keras_model_is_a_source_and_a_check(tmp_path):
    x = np.random.default_rng(0).normal(size=(2, 4)).astype("f4")
    model = chain(keras.Input((4,)), kl.Dense(4, "tanh"), kl.Dropout(0.5), kl.Dense(4))
    module = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    ckptfmt.reset_weights(module, model, rules=ckptfmt.match(module, model).rules)
    np.testing.assert_allclose(Torch(module).outputs(x), model(x), atol=1e-5)

    first, second = (layer.name for layer in model.layers[::2])
    nodes = [
        onnx.helper.make_node("Gemm", ["x", f"{first}/kernel", f"{first}/bias"], ["a"]),
        onnx.helper.make_node("Tanh", ["a"], ["b"]),
        onnx.helper.make_node("Gemm", ["b", f"{second}/kernel", f"{second}/bias"], ["y"]),
    ]
    ends = [[onnx.helper.make_tensor_value_info(name, 1, [2, 4])] for name in "xy"]
    graph = onnx.helper.make_model(
        onnx.helper.make_graph(nodes, "net", *ends, ckptfmt.onnx.initializers(model)),
        ir_version=9,
        opset_imports=[onnx.helper.make_opsetid("", 18)],
    )
    ckptfmt.onnx.save_check(tmp_path / "old.npz", graph, model, x)
    model.set_weights([weight + 0.5 for weight in model.get_weights()])
    assert "the check passed for 'y'" in ckptfmt.reset_weights(graph, model, check=(model, x)).notes
    with pytest.raises(ckptfmt.RefusedError, match="off by"):
        ckptfmt.reset_weights(graph, model, check=tmp_path / "old.npz")
    with pytest.raises(ckptfmt.UsageError, match="not built"):
        ckptfmt.match(module, chain(kl.Dense(4)))


def test_parallel_keras_layers_have_no_order(tmp_path):
    x = keras.Input((4,))
    target = saved(Keras(keras.Model(x, kl.Dense(4)(x) * kl.Dense(4)(x))), tmp_path / "fresh")
    module = nn.ModuleDict({"up": nn.Linear(4, 4), "gate": nn.Linear(4, 4)})
    report = ckptfmt.match(target, saved(Torch(module), tmp_path / "run"))
    assert len(report.unmatched) == 4
    assert all('assume={"pairs": ' in why for why in report.unmatched.values())


def test_keras_shows_a_flattened_map_of_any_shape_across_nested_models(tmp_path):
    body = chain(keras.Input((7, 2)), kl.Conv1D(3, 2), kl.MaxPooling1D(2))
    model = Keras(chain(keras.Input((7, 2)), body, kl.Flatten(), kl.Dropout(0.5), kl.Dense(2)))
    module = nn.Sequential(nn.Conv1d(2, 3, 2), nn.MaxPool1d(2), nn.Flatten(), nn.Linear(9, 2))
    source = Torch(module, lambda module, x: module(x.movedim(-1, 1)))
    model.load(
        moved(saved(model, tmp_path / "fresh"), saved(source, tmp_path / "run"), tmp_path)[0]
    )
    x = np.random.default_rng(0).normal(size=(2, 7, 2)).astype("f4")
    np.testing.assert_allclose(model.outputs(x), source.outputs(x), atol=1e-5)
