"""A live model and its own Keras file read alike."""

from dataclasses import replace

import pytest

import ckptfmt
from ckptfmt import CheckpointWarning, RefusedError
from ckptfmt.testing import assert_same
from tests.keras import runs
from tests.keras.runs import keras, layers, mlp, optimizers, run_bits, scrambled

import ckptfmt.keras  # isort: skip

pytestmark = runs.MARKS

OPTIMIZERS = {
    **{
        name: lambda name=name: getattr(optimizers, name)()
        for name in (
            *("SGD", "AdamW", "Adamax", "Nadam", "Lamb", "Adadelta", "Adagrad", "Lion", "Ftrl"),
            *("Adafactor", "Muon", "ScheduleFreeAdamW"),
        )
    },
    "Adam": lambda: optimizers.Adam(amsgrad=True, use_ema=True, gradient_accumulation_steps=3),
    "RMSprop": lambda: optimizers.RMSprop(momentum=0.5, centered=True),
    "scaled": lambda: optimizers.LossScaleOptimizer(optimizers.Adam()),
    "scheduled": lambda: optimizers.SGD(optimizers.schedules.CosineDecay(0.1, 9), momentum=0.9),
}


def assert_read_alike(model, path):
    model.save(path)
    live, file = ckptfmt.keras.capture(model, global_rng=False), ckptfmt.load(path)
    assert list(live.weights) == list(file.weights)
    assert live.kinds == file.kinds
    assert live.origin.format == file.origin.format
    for key in ("layers", "places", "attributes"):
        assert live.origin.layout[key] == file.origin.layout[key]
    actual, expected = live.optimizers["main"], file.optimizers["main"]
    assert (actual.binding, actual.roles, actual.variant) == (
        "recorded",
        expected.roles,
        expected.variant,
    )
    return live, file


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer(name, tmp_path):
    model = scrambled(mlp(OPTIMIZERS[name]()))
    live, file = assert_read_alike(model, tmp_path / "theirs.keras")
    ckptfmt.keras.save(tmp_path / "ours.keras", model)
    loaded = keras.saving.load_model(tmp_path / "ours.keras", {"drawn": runs.drawn})
    assert run_bits(loaded) == run_bits(model)
    for source in (live, file):
        target = mlp(OPTIMIZERS[name]())
        assert ckptfmt.keras.restore(source, target).step == (2 if name == "Adam" else 7)
        assert run_bits(target) == run_bits(model)
    if name != "SGD":  # With no slots, a file doesn't list the parameters.
        assert_same(file, tmp_path / "ours.keras")
        assert_same(file, replace(live, state={}))


def test_nested_and_composite_layers(tmp_path):
    drawn = {"kernel_initializer": "zeros"}
    cell = {**drawn, "recurrent_initializer": "zeros"}
    start = keras.Input((4,), dtype="int32")
    x = layers.Embedding(5, 4, embeddings_initializer="zeros")(start)
    x = layers.MultiHeadAttention(1, 4, **drawn)(x, x)
    x = layers.Bidirectional(layers.GRU(4, **cell), merge_mode="sum")(x)
    shared, frozen = runs.dense(), runs.dense(trainable=False)
    model = keras.Model(start, mlp()(shared(frozen(shared(x)))))
    model.compile(optimizers.SGD(momentum=0.9), "mse")
    live, file = assert_read_alike(scrambled(model), tmp_path / "model.keras")
    assert live.optimizers["main"].parameters == file.optimizers["main"].parameters


@pytest.mark.parametrize(
    "optimizer", [optimizers.Adam, lambda: runs.Homemade(gradient_accumulation_steps=3)]
)
@pytest.mark.parametrize("suffix", [".keras", ".weights.h5"])
def test_slots_that_a_file_leaves_in_doubt_are_paired_only_on_request(optimizer, suffix, tmp_path):
    model, target = scrambled(runs.subclassed(optimizer())), runs.subclassed(optimizer())
    path = tmp_path / f"model{suffix}"
    (model.save if suffix == ".keras" else model.save_weights)(path)
    assert set(ckptfmt.keras.capture(model).weights) == set(ckptfmt.load(path).weights)
    with pytest.raises(RefusedError, match='bind="position"'):
        ckptfmt.keras.restore(path, target)
    with pytest.warns(CheckpointWarning, match="0 seed generators"):
        ckptfmt.keras.restore(path, target, bind="position")
    assert runs.bits(target.optimizer) == runs.bits(model.optimizer)


def test_a_users_optimizer_is_bound_even_where_paths_repeat():
    model = scrambled(runs.subclassed(runs.Homemade()))
    saved = ckptfmt.keras.capture(model).optimizers["main"]
    assert saved.algorithm is None
    assert set(saved.shared) == {"learning_rate", "heat"}
    for attribute, name in (("first", "first/0"), ("second", "twin/kernel")):
        at = model.optimizer._get_variable_index(getattr(model, attribute).kernel)
        slots = saved.slots[name]
        assert (slots["trace"].numpy() == model.optimizer.traces[at].numpy()).all()
        assert slots["norms"].numpy() == model.optimizer._norms[at].numpy()


def test_a_legacy_file_restores(tmp_path):
    model, target = scrambled(mlp(optimizers.Adam(0.25))), mlp("adam")
    model.save(tmp_path / "model.h5")
    with pytest.warns(CheckpointWarning, match="learning_rate was 0.25"):
        ckptfmt.keras.restore(tmp_path / "model.h5", target)
    assert run_bits(target) == run_bits(model)


def test_what_a_keras_file_has_no_place_for(tmp_path):
    model, target = scrambled(mlp("adam", dropout=True)), scrambled(mlp("adam", dropout=True))
    with pytest.warns(CheckpointWarning, match="no seed generators"):
        ckptfmt.keras.save(tmp_path / "model.weights.h5", model)
    target.load_weights(tmp_path / "model.weights.h5")
    assert runs.bits(target.optimizer) == runs.bits(model.optimizer)
    with pytest.raises(RefusedError, match="epoch 3"):
        ckptfmt.keras.save(tmp_path / "model.keras", mlp("adam"), epoch=3)


def test_a_run_is_saved_in_shards(tmp_path):
    model, other = scrambled(mlp("adam")), mlp("adam")
    ckptfmt.keras.save(tmp_path / "run", model, max_shard_size=32)
    assert len(list((tmp_path / "run").iterdir())) > 2
    ckptfmt.keras.restore(tmp_path / "run", other)
    assert run_bits(other) == run_bits(model)
