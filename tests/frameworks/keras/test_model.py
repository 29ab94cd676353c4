"""The names and the order of a Keras 3 model's weights, judged by Keras."""

import h5py
import numpy as np
import pytest

import ckptfmt
from tests.converters.helpers import (
    assert_same_array,
    save,
)
from tests.frameworks.keras.models import (
    MARKS,
    SUFFIXES,
    X,
    assert_bound_as_in_keras,
    compiled,
    datasets,
    key,
    mlp,
    saved,
    scrambled,
    there_and_back,
)

pytestmark = MARKS


@pytest.fixture(scope="module")
def zoo(keras):
    layers = keras.layers
    start = keras.Input((4,), dtype="int32")
    x = layers.Embedding(5, 4, name="embed")(start)
    x = layers.MultiHeadAttention(2, 2, name="attend")(x, x)
    x = layers.GroupQueryAttention(2, 2, 2, use_bias=False)(x, x)
    x = layers.Attention(use_scale=True, score_mode="concat")([x, x])
    x = layers.AdditiveAttention()([x, x])
    shared = layers.Dense(4, name="shared")
    for layer in [
        shared,
        layers.Bidirectional(layers.LSTM(2, return_sequences=True, name="lstm"), name="both"),
        layers.TimeDistributed(layers.Dense(4)),
        layers.RNN([layers.GRUCell(4), layers.SimpleRNNCell(4)], return_sequences=True),
        layers.GRU(4, return_sequences=True),
        layers.Dense(4, name="frozen", trainable=False),
        keras.Sequential(
            [
                layers.LayerNormalization(scale=False, name="shift"),
                layers.Dense(4, trainable=False),
                *(layers.Dense(4, use_bias=False) for _ in range(11)),
                layers.BatchNormalization(center=False),
            ],
            name="inner",
        ),
        shared,
        layers.Conv1D(4, 1),
        layers.Conv1DTranspose(4, 1),
        layers.SeparableConv1D(4, 1),
        layers.DepthwiseConv1D(1),
        layers.GroupNormalization(2),
        layers.RMSNormalization(),
        layers.Normalization(),
        layers.PReLU(),
        layers.EinsumDense("abc,cd->abd", (4, 4), bias_axes="d"),
        layers.Reshape((2, 2, 4)),
        layers.ConvLSTM1D(2, 1),
    ]:
        x = layer(x)
    return scrambled(compiled(keras.Model(start, x), "adam"))


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_layers_of_every_kind_have_the_names_and_slots_that_keras_gives(zoo, tmp_path, suffix):
    checkpoint = ckptfmt.load(saved(zoo, tmp_path, suffix))
    assert_bound_as_in_keras(checkpoint, zoo)
    for variable in zoo.weights:
        assert_same_array(checkpoint.weights[variable.path], variable.value)
    assert checkpoint.kinds.keys() == checkpoint.weights.keys()
    assert "frozen/kernel" not in checkpoint.optimizers["main"].slots
    assert checkpoint.origin.layout["layers"]["inner/shift"] == "LayerNormalization"


def test_without_a_config_equal_shapes_stay_unbound_and_can_be_bound(zoo, tmp_path):
    path = saved(zoo, tmp_path, ".weights.h5")
    checkpoint = ckptfmt.load(path)
    assert checkpoint.optimizers["main"].binding == "unbound"
    assert {"both/forward_lstm/lstm_cell/bias", "attend/key/bias"} <= checkpoint.weights.keys()
    there_and_back(path)
    names = {key(tensor): name for name, tensor in checkpoint.weights.items()}
    bound = checkpoint.bind(names[key(v.value)] for v in zoo.trainable_variables)
    assert_bound_as_in_keras(bound, zoo)
    assert datasets(save(bound, tmp_path / "bound.weights.h5")) == datasets(path)


def test_a_layer_that_was_frozen_after_the_optimizer_was_built(keras, tmp_path):
    model = scrambled(mlp(keras, "adam"))
    model.get_layer("a").trainable = False
    checkpoint = ckptfmt.load(saved(model, tmp_path, ".keras"))
    model.trainable = True
    assert_bound_as_in_keras(checkpoint, model)


def test_a_layer_that_is_thawed_within_a_frozen_model(keras, tmp_path):
    base = keras.Sequential([keras.layers.Dense(3), keras.layers.Dense(3)])
    model = keras.Sequential([keras.Input((3,)), base, keras.layers.Dense(3)])
    base.trainable, base.layers[1].trainable = False, True
    scrambled(compiled(model, "adam"))
    assert_bound_as_in_keras(ckptfmt.load(saved(model, tmp_path, ".keras")), model)


def test_only_the_config_tells_which_of_two_equal_layers_is_frozen(keras, tmp_path):
    layers = [keras.layers.Dense(3, trainable=False), keras.layers.Dense(3)]
    model = scrambled(compiled(keras.Sequential([keras.Input((3,)), *layers]), "adam"))
    assert_bound_as_in_keras(ckptfmt.load(saved(model, tmp_path, ".keras")), model)
    bare = ckptfmt.load(saved(model, tmp_path, ".weights.h5")).optimizers["main"]
    assert (bare.binding, list(bare.slots)) == ("unbound", ["#0", "#1"])


def test_lora_slots_belong_to_no_saved_weight(keras, tmp_path):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3, lora_rank=2)])
    path = saved(scrambled(compiled(model, "adam")), tmp_path, ".keras")
    assert ckptfmt.load(path).optimizers["main"].binding == "unbound"
    there_and_back(path)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(("width", "binding"), [(5, "inferred"), (3, "unbound")])
def test_a_subclassed_model_is_bound_only_by_shapes(keras, tmp_path, width, binding, suffix):
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.first, self.after = keras.layers.Dense(3), keras.layers.Dense(width)

        def call(self, x):
            return self.after(self.first(x))

    model = Net()
    model(X)
    path = saved(scrambled(compiled(model, "adam")), tmp_path, suffix)
    checkpoint = ckptfmt.load(path)
    assert set(checkpoint.weights) == {"first/kernel", "first/bias", "after/kernel", "after/bias"}
    assert checkpoint.optimizers["main"].binding == binding
    if binding == "inferred":
        assert_bound_as_in_keras(checkpoint, model)
    there_and_back(path)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_custom_layer_is_not_taken_for_its_built_in_namesake(keras, tmp_path, suffix):
    class MultiHeadAttention(keras.Layer):
        def __init__(self):
            super().__init__()
            self.key_dense, self.query_dense = keras.layers.Dense(3), keras.layers.Dense(3)

        def call(self, x):
            return self.key_dense(x) * self.query_dense(x)

    model = compiled(keras.Sequential([keras.Input((3,)), MultiHeadAttention()]), "adam")
    assert ckptfmt.load(saved(model, tmp_path, suffix)).optimizers["main"].binding == "unbound"


def test_the_variables_of_metrics_are_state(files, tmp_path):
    path = tmp_path / "model.weights.h5"
    path.write_bytes(files[".weights.h5"].read_bytes())
    added = {f"{owner}/vars/{at}" for owner in ("metrics/mean", "loss_tracker") for at in (0, 1)}
    with h5py.File(path, "a") as file:
        file.update(dict.fromkeys(added, np.float32(3)))
    assert ckptfmt.load(path).state["variables"].keys() == added
    there_and_back(path)
