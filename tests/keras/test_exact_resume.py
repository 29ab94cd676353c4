"""A run that is stopped and resumed is the run that never stopped."""

import numpy as np
import pytest

import ckptfmt
from ckptfmt.testing import assert_exact_resume
from tests.keras import runs
from tests.keras.runs import X, Y, keras, mlp, optimizers, run_bits

import ckptfmt.keras  # isort: skip

pytestmark = runs.MARKS


class Undescribed(optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return 0.1 / (1 + keras.ops.cast(step, "float32"))


def scaled():
    inner = optimizers.SGD(0.01, momentum=0.9)
    scaler = optimizers.LossScaleOptimizer(inner, initial_scale=2.0**16, dynamic_growth_steps=2)
    return mlp(scaler, dtype="mixed_float16")


def with_lora():
    model = mlp()
    model.layers[0].enable_lora(2, a_initializer=runs.drawn)
    model.compile(optimizers.SGD(Undescribed(), momentum=0.5), "mse")
    return model


RUNS = {
    "dropout, a schedule, EMA and accumulation": lambda: mlp(
        optimizers.AdamW(
            optimizers.schedules.CosineDecay(0.1, 9), use_ema=True, gradient_accumulation_steps=2
        ),
        dropout=True,
        named=False,
    ),
    "loss scaling": scaled,
    "subclassed, with a user's optimizer": lambda: runs.subclassed(runs.Homemade()),
    "LoRA, and a schedule with no config": with_lora,
}


@pytest.mark.parametrize("name", RUNS)
def test_training_goes_on_bit_for_bit(name, tmp_path):
    def train(model, steps):
        return [model.train_on_batch(X + np.random.normal(), Y) for _ in range(steps)]

    whole = RUNS[name]()
    train(whole, 5)
    ckptfmt.keras.save(tmp_path / "run.ckptfmt", whole)
    losses = train(whole, 4)

    resumed = RUNS[name]()
    ckptfmt.keras.restore(tmp_path / "run.ckptfmt", resumed)
    assert train(resumed, 4) == losses
    assert run_bits(resumed) == run_bits(whole)


def test_fit_resumes_from_a_manager(tmp_path):
    class Saving(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            if epoch < 2:
                ckptfmt.keras.save(manager, self.model, epoch=epoch + 1, loss=logs["loss"])

    whole, resumed = (mlp("adam", dropout=True, metrics=["mae"]) for _ in range(2))
    with ckptfmt.Manager(tmp_path, background=True) as manager:
        first = whole.fit(X, Y, 2, epochs=4, callbacks=[Saving()], shuffle=False, verbose=0)
        restored = ckptfmt.keras.restore(manager, resumed)
    assert (restored.step, restored.epoch) == (8, 2)
    assert restored.state == {"loss": first.history["loss"][1]}
    resumed.fit(X, Y, 2, epochs=4, initial_epoch=restored.epoch, shuffle=False, verbose=0)
    assert run_bits(resumed) == run_bits(whole)

    # Within an epoch, JAX's training step holds the values and the variables are empty.
    seen = []
    callback = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: seen.append(ckptfmt.keras.capture(whole))
    )
    whole.fit(X, Y, 2, callbacks=[callback], verbose=0)
    assert [checkpoint.step for checkpoint in seen] == [17, 18, 19, 20]
    ckptfmt.keras.restore(seen[-1], resumed)
    assert run_bits(resumed) == run_bits(whole)
    assert runs.bits(*resumed.metrics) == runs.bits(*whole.metrics)


def test_a_loop_of_ones_own_with_every_kind_of_generator():
    def train(until, resume_from, save_to):
        keras.utils.set_random_seed(0)
        model, optimizer = mlp(), optimizers.SGD(0.1, momentum=0.9)
        objects = {
            "rngs": {"data": np.random.default_rng(0), "noise": keras.random.SeedGenerator(1)},
            "mean": keras.metrics.Mean(),
            "history": [],
        }
        step = 0
        if resume_from:
            step = ckptfmt.keras.restore(resume_from, model, optimizer, **objects).step
        for _ in range(step, until):
            noise = keras.random.normal((4,), seed=objects["rngs"]["noise"])
            noise += keras.random.normal((4,)) * objects["rngs"]["data"].normal()
            variables = model.trainable_variables
            optimizer.apply([v * noise for v in variables], variables)
            objects["mean"].update_state(noise)
            objects["history"].append(float(noise[0]))
        ckptfmt.keras.save(save_to, model, optimizer, **objects)

    assert_exact_resume(train, steps=4, stop_at=2)


def test_restored_settings_reach_a_step_that_was_already_traced():
    source = mlp(optimizers.SGD(0.25, momentum=0.5))
    target = mlp(optimizers.SGD(0.01, momentum=0.9))
    for model in (source, target):
        model.train_on_batch(X, Y)
    ckptfmt.keras.restore(ckptfmt.keras.capture(source), target, hyperparameters="restore")
    for model in (source, target):
        model.train_on_batch(X, Y)
    assert run_bits(target) == run_bits(source)


def test_what_layers_derive_or_carry_besides_their_weights():
    def build():
        norm = keras.layers.Normalization()
        norm.adapt(np.random.normal(size=(8, 4)))
        rnn = keras.layers.SimpleRNN(
            4, kernel_initializer=runs.drawn, recurrent_initializer=runs.drawn, stateful=True
        )
        return keras.Sequential([keras.Input(batch_shape=(1, 8, 4)), rnn]), norm

    (source, norm), (target, new_norm) = build(), build()
    source(X[None])
    normalizing = keras.Sequential([keras.Input((4,)), new_norm])
    normalizing.predict_on_batch(X)
    saved = ckptfmt.keras.capture(source, norm=keras.Sequential([keras.Input((4,)), norm]))
    ckptfmt.keras.restore(saved, target, norm=normalizing)
    read = keras.ops.convert_to_numpy
    np.testing.assert_array_equal(read(target(X[None])), read(source(X[None])))
    np.testing.assert_allclose(normalizing.predict_on_batch(X), read(norm(X)), atol=1e-6)


def test_optimizers_that_are_attributes():
    class Adversaries(keras.Model):
        def __init__(self):
            super().__init__()
            self.d, self.g = mlp(named=False), mlp(named=False)
            self.compile()
            self.d_optimizer, self.g_optimizer = optimizers.Adam(), optimizers.Adam()

    source, target = Adversaries(), Adversaries()
    runs.scrambled(source.d, source.d_optimizer)
    runs.scrambled(source.g, source.g_optimizer)
    assert ckptfmt.keras.restore(ckptfmt.keras.capture(source), target).step == 7
    actual, expected = (runs.bits(m, m.d_optimizer, m.g_optimizer) for m in (target, source))
    assert actual == expected
