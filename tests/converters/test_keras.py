"""Keras 3's files, judged by Keras."""

import contextlib
import io
import os
import zipfile
from dataclasses import replace

import h5py
import numpy as np
import pytest

import ckptfmt
from ckptfmt import CheckpointError, RefusedError
from tests.converters.helpers import (
    assert_same_array,
    assert_same_checkpoint,
    convert,
    flip_bit_in,
    notes_on,
    read_all,
    rezip,
    save,
    training_checkpoint,
)

os.environ["KERAS_BACKEND"] = "jax"

pytestmark = [
    pytest.mark.xdist_group("keras"),
    pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning"),
]

SUFFIXES = [".keras", ".weights.h5"]
RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(12, 3)).astype("f4"), RNG.normal(size=(12, 2)).astype("f4")


@pytest.fixture(scope="module")
def keras():
    keras = pytest.importorskip("keras")

    # Drawing initial values with JAX compiles a program for each shape.
    def draw(shape, *_, dtype=None, **__):
        return RNG.normal(size=shape).astype("f4") / 4

    with pytest.MonkeyPatch.context() as patch:
        for name in ("GlorotUniform", "Orthogonal", "RandomUniform"):
            patch.setattr(getattr(keras.initializers, name), "__call__", staticmethod(draw))
        yield keras


def mlp(keras, optimizer, dtype=None):
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((3,)),
            layers.Dense(4, name="z", dtype=dtype),
            layers.BatchNormalization(name="norm", dtype=dtype),
            layers.Dense(4, name="a", dtype=dtype),
            layers.Dense(2, name="out", dtype=dtype),
        ],
        name="net",
    )
    return compiled(model, optimizer)


def compiled(model, optimizer):
    model.compile(optimizer, "mse")
    model.optimizer.build(model.trainable_variables)
    return model


def scrambled(model, iterations=7):
    """Every variable gets values of its own, as after training."""
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    for variable in [*model.weights, *optimizer.variables[1:]]:
        if variable.name != "learning_rate" and "float" in variable.dtype:
            variable.assign(RNG.uniform(0.1, 1, variable.shape).astype(variable.value.dtype))
    optimizer.variables[0].assign(iterations)
    return model


def saved(model, folder, suffix, stem="model"):
    path = folder / f"{stem}{suffix}"
    (model.save_weights if suffix == ".weights.h5" else model.save)(path)
    return path


def key(value):
    return np.asarray(value).shape, np.asarray(value).tobytes()


def assert_bound_as_in_keras(checkpoint, model):
    """Each slot has the owner and the name that its path in Keras gives it."""
    names = {key(tensor): name for name, tensor in checkpoint.weights.items()}
    assert sorted(names) == sorted({key(v.value) for v in model.weights})
    ours = checkpoint.optimizers["main"]
    places = {key(t): (p, slot) for p, own in ours.slots.items() for slot, t in own.items()}
    owners = {v.path.replace("/", "_"): v for v in model.trainable_variables}
    assert len(owners) == len(model.trainable_variables)
    judged = 0
    for variable in model.optimizer.variables:
        if prefixes := [path for path in owners if variable.name.startswith(f"{path}_")]:
            path = max(prefixes, key=len)
            expected = names[key(owners[path].value)], variable.name.removeprefix(f"{path}_")
            assert places[key(variable.value)] == expected
            judged += 1
    assert judged
    assert ours.step == checkpoint.step == int(np.asarray(model.optimizer.iterations))


def datasets(path):
    found = {}

    def visit(name, node):
        is_dataset = isinstance(node, h5py.Dataset)
        found[name] = dict(node.attrs), is_dataset and (node.dtype, key(node[()]))

    members = {}
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        path = io.BytesIO(members.pop("model.weights.h5"))
    with h5py.File(path) as file:
        file.visititems(visit)
    return found, members


def there_and_back(path):
    suffix = "".join(path.suffixes)
    back = convert(convert(path, path.parent / "middle.ckptfmt"), path.parent / f"back{suffix}")
    assert datasets(back) == datasets(path)
    return back


OPTIMIZERS = [
    *((cls, {}) for cls in ("Adam", "AdamW", "Adamax", "Nadam", "Lamb", "Adadelta", "Adagrad")),
    *((cls, {}) for cls in ("Lion", "Ftrl", "Adafactor", "Muon", "RMSprop", "ScheduleFreeAdamW")),
    ("SGD", {"momentum": 0.9}),
    ("SGD", {"use_ema": True}),
    ("Adam", {"amsgrad": True}),
    ("Adam", {"amsgrad": True, "use_ema": True, "gradient_accumulation_steps": 3}),
    ("Nadam", {"gradient_accumulation_steps": 2}),
    ("RMSprop", {"centered": True}),
    ("RMSprop", {"momentum": 0.5, "centered": True}),
]


@pytest.mark.parametrize(("cls", "settings"), OPTIMIZERS, ids=str)
def test_each_optimizer_is_bound_as_in_keras_and_comes_back(keras, tmp_path, cls, settings):
    model = scrambled(mlp(keras, getattr(keras.optimizers, cls)(**settings)))
    # Keras can't write Adafactor's slots, whose names repeat, to a legacy file.
    for suffix in [*SUFFIXES, *[".h5"] * (cls != "Adafactor")]:
        path = saved(model, tmp_path, suffix)
        assume = settings if suffix == ".weights.h5" else None
        if cls == "Muon" and assume is not None:  # Its layout depends on the config.
            assert ckptfmt.load(path).optimizers["main"].binding == "unbound"
            continue
        with ckptfmt.load(path, assume=assume) as checkpoint:
            assert_bound_as_in_keras(checkpoint, model)
            assert checkpoint.optimizers["main"].algorithm == cls.lower()
            assert list(checkpoint.weights)[:2] in (
                ["z/kernel", "z/bias"],
                ["norm/gamma", "norm/beta"],
            )
            assert checkpoint.kinds["norm/moving_mean"] == "buffer"
        if suffix != ".h5":
            there_and_back(path)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("case", ["schedule", "loss scale", "bfloat16"])
def test_what_shifts_or_retypes_the_variables(keras, tmp_path, case, suffix):
    rate = keras.optimizers.schedules.CosineDecay(0.1, 9) if case == "schedule" else 0.25
    optimizer = keras.optimizers.Adam(rate)
    if case == "loss scale":
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer, initial_scale=64.0)
    model = scrambled(mlp(keras, optimizer, "bfloat16" if case == "bfloat16" else None))
    path = saved(model, tmp_path, suffix)
    checkpoint = ckptfmt.load(path)
    assert_bound_as_in_keras(checkpoint, model)
    shared = checkpoint.optimizers["main"].shared
    assert ("learning_rate" in shared) == (case != "schedule")
    assert case != "loss scale" or shared["loss_scale"].numpy() == 64
    expected = [key(v.value) for v in model.variables + model.optimizer.variables]
    scrambled(model, 1).load_weights(there_and_back(path))
    assert [key(v.value) for v in model.variables + model.optimizer.variables] == expected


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


def test_what_a_bare_file_cannot_tell_is_said(keras, tmp_path):
    def read(optimizer):
        path = saved(scrambled(mlp(keras, optimizer)), tmp_path, ".weights.h5")
        there_and_back(path)
        return ckptfmt.load(path).optimizers["main"], notes_on(path)

    ours, notes = read(keras.optimizers.SGD(momentum=0.9))
    assert ours.roles == {"momentum": "momentum"}
    assert "no EMA" in notes
    ours, notes = read(keras.optimizers.RMSprop(centered=True))
    assert list(ours.slots["z/bias"]) == ["velocity", "slot_1"]
    assert "'momentum', 'centered'" in notes
    ours, notes = read(keras.optimizers.Adam(gradient_accumulation_steps=2))
    assert (ours.step, ours.binding) == (None, "inferred")
    ours, notes = read(keras.optimizers.Adam(name="mine"))
    assert (ours.algorithm, ours.binding, ours.step) == (None, "unbound", 7)
    assert "--assume algorithm" in notes


def trained(model, batches):
    for start in batches:
        model.train_on_batch(X[start : start + 4], Y[start : start + 4])
    return [key(v.value) for v in model.weights + model.optimizer.variables]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_keras_resumes_from_a_round_trip_bit_for_bit(keras, tmp_path, suffix):
    def build():
        return mlp(keras, keras.optimizers.AdamW(0.01, gradient_accumulation_steps=2))

    def resume(path):
        if suffix == ".keras":
            return trained(keras.saving.load_model(path), range(3, 8))
        scrambled(model).load_weights(path)
        return trained(model, range(3, 8))

    model = build()
    trained(model, range(3))
    path = saved(model, tmp_path, suffix)
    uninterrupted = trained(model, range(3, 8))
    assert resume(there_and_back(path)) == resume(path) == uninterrupted


@pytest.mark.parametrize("source_suffix", SUFFIXES)
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_reset_keeps_the_structure(keras, tmp_path, run, suffix, source_suffix):
    old = scrambled(mlp(keras, keras.optimizers.Nadam(0.5, beta_1=0.25)))
    new = mlp(keras, keras.optimizers.Nadam())
    initial = [key(v.value) for v in new.optimizer.variables[2:]]
    source, target = saved(old, tmp_path, source_suffix), saved(new, tmp_path, suffix, "fresh")
    out = tmp_path / f"out{suffix}"
    run("reset", target, source, "-o", out)
    new.load_weights(out)
    assert trained(new, []) == trained(old, [])
    if suffix == source_suffix == ".keras":
        assert keras.saving.load_model(out).optimizer.beta_1 == 0.25
    run("reset", out, source, "-o", out, "--optimizer", "fresh", "--force")
    new.load_weights(out)
    assert [key(v.value) for v in new.optimizer.variables[2:]] == initial
    assert int(new.optimizer.iterations.value) == 0


@pytest.fixture(scope="module")
def files(keras, tmp_path_factory):
    model, folder = scrambled(mlp(keras, "adam")), tmp_path_factory.mktemp("keras")
    model.save(folder / "unzipped", zipped=False)
    return {"": folder / "unzipped"} | {s: saved(model, folder, s) for s in [*SUFFIXES, ".h5"]}


def test_an_archive_may_be_unzipped_or_deflated(files, tmp_path):
    deflated = tmp_path / "deflated"
    deflated.write_bytes(files[".keras"].read_bytes())
    expected = replace(ckptfmt.load(files[".keras"]), origin=None)
    for path in (files[""], rezip(deflated, compression=zipfile.ZIP_DEFLATED)):
        assert_same_checkpoint(replace(ckptfmt.load(path), origin=None), expected)


def test_a_vocabulary_comes_back(keras, tmp_path):
    path = saved(mlp(keras, "sgd"), tmp_path, ".keras")
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("assets/layers/lookup/vocabulary.txt", "a\nb")
    assert datasets(there_and_back(path))[1]["assets/layers/lookup/vocabulary.txt"] == b"a\nb"


def test_the_variables_of_metrics_are_state(files, tmp_path):
    path = tmp_path / "model.weights.h5"
    path.write_bytes(files[".weights.h5"].read_bytes())
    added = {f"{owner}/vars/{at}" for owner in ("metrics/mean", "loss_tracker") for at in (0, 1)}
    with h5py.File(path, "a") as file:
        file.update(dict.fromkeys(added, np.float32(3)))
    assert ckptfmt.load(path).state["variables"].keys() == added
    there_and_back(path)


def test_a_legacy_file_s_weights_reach_keras_3_through_a_reset(keras, files, tmp_path, run):
    model = mlp(keras, "adam")
    fresh, out = saved(model, tmp_path, ".keras"), tmp_path / "new.keras"
    run("reset", fresh, files[".h5"], "-o", out, "--optimizer", "fresh")
    model.load_weights(out)
    assert_same_array(ckptfmt.load(files[".h5"]).weights["a/kernel"], model.layers[2].kernel.value)


def test_keras_loads_a_real_archive_that_came_back(keras, corpus, tmp_path):
    path = tmp_path / "real.keras"
    path.write_bytes((corpus[0] / "keras3/flownet.keras").read_bytes())
    original, back = map(keras.saving.load_model, (path, there_and_back(path)))
    assert trained(back, []) == trained(original, [])
    assert int(back.optimizer.iterations.value) == 21600


def test_our_own_hdf5_stays_hdf5(files, tmp_path):
    ours = convert(files[".weights.h5"], tmp_path / "ours.h5")
    assert ckptfmt.convert(ours, tmp_path / "back.weights.h5").source_format == "hdf5"
    assert datasets(tmp_path / "back.weights.h5") == datasets(files[".weights.h5"])


def test_what_has_no_keras_3_layout_is_refused_with_the_way_out(files, tmp_path):
    bare, whole = ckptfmt.load(files[".weights.h5"]), ckptfmt.load(files[".keras"])
    fewer = replace(whole, weights=dict(list(whole.weights.items())[1:]))
    for checkpoint in (training_checkpoint(), ckptfmt.load(files[".h5"]), bare, fewer):
        with pytest.raises(RefusedError, match=r"ckptfmt reset fresh\.keras"):
            save(checkpoint, tmp_path / "out.keras")
    assert not list(tmp_path.iterdir())


def test_what_keras_drops_is_not_counted_as_written(files, tmp_path):
    whole = ckptfmt.load(files[".keras"])
    optimizers = {**whole.optimizers, "other": whole.optimizers["main"]}
    more = replace(whole, weights={**whole.weights, "w": X}, optimizers=optimizers, step=1000)
    plain = ckptfmt.convert(files[".keras"], tmp_path / "plain.keras")
    report = ckptfmt.convert(save(more, tmp_path / "more"), tmp_path / "a.keras", allow_loss=True)
    assert (report.weights, report.slots, report.step) == (plain.weights, plain.slots, None)


def test_what_keras_cannot_hold_is_listed(files, tmp_path):
    whole = ckptfmt.load(files[".keras"])
    more = replace(whole, weights={**whole.weights, "w": X}, epoch=3, state={"seed": 1})
    with pytest.raises(RefusedError, match=r"(?s)weight w.*state 'seed'.*epoch 3"):
        save(more, tmp_path / "out.keras")
    with pytest.raises(RefusedError, match="the config"):
        save(whole, tmp_path / "out.weights.h5")
    out = convert(files[".keras"], tmp_path / "out.weights.h5", allow_loss=True)
    assert datasets(out) == datasets(files[".weights.h5"])


@pytest.mark.parametrize("change", [{"amsgrad": True}, {"learning_rate": 0.5}, {"lr": 0.5}])
def test_settings_that_keras_would_not_honour_are_refused(files, tmp_path, change):
    whole = ckptfmt.load(files[".keras"])
    [group] = whole.optimizers["main"].groups
    group = replace(group, hyperparameters={**group.hyperparameters, **change})
    changed = replace(whole.optimizers["main"], groups=[group])
    with pytest.raises(RefusedError, match=r"amsgrad|learning rate|'lr'"):
        save(replace(whole, optimizers={"main": changed}), tmp_path / "out.keras")


def test_damaged_data_in_an_archive_is_found(files, tmp_path):
    path = tmp_path / "model.keras"
    path.write_bytes(files[".keras"].read_bytes())
    flip_bit_in(path, ckptfmt.load(files[".keras"]).weights["a/kernel"].tobytes())
    with pytest.raises(CheckpointError, match="CRC"):
        read_all(path)


@pytest.mark.parametrize("suffix", [*SUFFIXES, ".h5"])
def test_a_damaged_file_raises_only_our_errors(files, suffix):
    data, rng = files[suffix].read_bytes(), np.random.default_rng(1)
    for size in rng.integers(len(data), size=8):
        with pytest.raises(CheckpointError):
            read_all(io.BytesIO(data[:size]))
    for at in rng.integers(len(data), size=30):
        damaged = bytearray(data)
        damaged[at] ^= 1 << int(rng.integers(8))
        with contextlib.suppress(CheckpointError):
            read_all(io.BytesIO(damaged)).close()


def test_a_damaged_text_type_is_refused_before_hdf5_reads_it(files):
    data = bytearray(files[".weights.h5"].read_bytes())
    # An attribute's name, and then its type: variable-length, of the kind text.
    data[data.index(b"name\0\0\0\0\x19\x01") + 9] ^= 2
    with pytest.raises(CheckpointError):
        ckptfmt.load(io.BytesIO(data))


def test_a_damaged_heap_is_refused_before_hdf5_loops_over_it(files):
    data = bytearray(files[".weights.h5"].read_bytes())
    first_entry = data.index(b"GCOL") + 16
    data[first_entry : first_entry + 16] = bytes(16)
    with pytest.raises(CheckpointError, match="heap"):
        ckptfmt.load(io.BytesIO(data))
