"""`fit` with a Checkpointer, against a `fit` that never stopped."""

import numpy as np
import pytest

import ckptfmt
from ckptfmt import CheckpointWarning, RefusedError
from tests.keras import runs
from tests.keras.runs import X, Y, keras, mlp, optimizers, run_bits

import ckptfmt.keras  # isort: skip

pytestmark = runs.MARKS
callbacks = keras.callbacks


class Killed(Exception):
    pass


def kill_at(step):
    batches = iter(range(step))

    def count(batch, logs):
        if next(batches, None) is None:
            raise Killed

    return callbacks.LambdaCallback(on_train_batch_begin=count)


def fit(*given, seed=0, epochs=4, **options):
    """Epochs of two shuffled batches, with dropout, an average and a falling learning rate."""
    keras.utils.set_random_seed(seed)
    runs.RNG.bit_generator.state = np.random.default_rng(seed).bit_generator.state
    model = mlp(optimizers.Adam(0.05, use_ema=True), dropout=True)
    plateau = callbacks.ReduceLROnPlateau("loss", patience=2, min_delta=9)
    options = {"batch_size": 4, "verbose": 0, "epochs": epochs, **options}
    model.fit(X, Y, callbacks=[*given, plateau], **options)
    return model


def test_a_killed_fit_ends_as_one_that_never_stopped(tmp_path):
    options = {"validation_data": (X, Y), "epochs": 5}
    expected = run_bits(fit(**options))
    with ckptfmt.Manager(tmp_path, keep_best=1, metric="val_loss", background=True) as manager:
        for seed, step in enumerate([5, 3]):
            with pytest.raises(Killed):
                fit(ckptfmt.keras.Checkpointer(manager), kill_at(step), seed=seed, **options)
    model = fit(ckptfmt.keras.Checkpointer(tmp_path), seed=2, **options)
    assert run_bits(model) == expected
    assert model.history.epoch == [3, 4]
    assert ckptfmt.Manager(tmp_path).steps() == [8, 10]
    model.compile("sgd", "mse")
    assert model.fit(X, Y, batch_size=4, epochs=2, verbose=0).epoch == [0, 1]


def test_a_run_that_stopped_early_stays_stopped_with_its_best_weights(tmp_path):
    def stopper():
        return callbacks.EarlyStopping("loss", min_delta=9, patience=1, restore_best_weights=True)

    expected = run_bits(fit(ckptfmt.keras.Checkpointer(tmp_path), stopper()))
    with pytest.warns(CheckpointWarning, match="has ended at epoch 2"):
        assert run_bits(fit(ckptfmt.keras.Checkpointer(tmp_path), stopper(), seed=1)) == expected


def test_an_epoch_that_is_cut_short_is_not_saved_as_a_whole_one(tmp_path):
    class Stop(callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.stop_training = int(self.model.optimizer.iterations) == 3

    fit(Stop(), ckptfmt.keras.Checkpointer(tmp_path))
    assert ckptfmt.Manager(tmp_path).steps() == [2]


def test_what_cannot_be_resumed_exactly_is_pointed_out(tmp_path):
    model = fit(ckptfmt.keras.Checkpointer(tmp_path), steps_per_epoch=1, epochs=1)
    with pytest.warns(CheckpointWarning, match="part of the way through its data"):
        fit(ckptfmt.keras.Checkpointer(tmp_path), steps_per_epoch=1, epochs=2)
    ckptfmt.keras.save(ckptfmt.Manager(tmp_path / "other"), model)
    with pytest.raises(RefusedError, match="no epoch"):
        fit(ckptfmt.keras.Checkpointer(tmp_path / "other"))


@pytest.mark.parametrize("kill", [None, 0, 3])
def test_a_second_fit_with_a_new_optimizer_goes_as_without_the_callback(tmp_path, kill):
    def phases(make, *later):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input(X.shape[1:]), keras.layers.Dense(Y.shape[1])])
        options = {"batch_size": 4, "verbose": 0, "shuffle": False}
        model.compile(optimizers.Adam(0.05), "mse")
        model.fit(X, Y, epochs=2, callbacks=make(), **options)
        model.compile(optimizers.Adam(1e-3), "mse")
        model.fit(X, Y, epochs=4, initial_epoch=2, callbacks=[*make(), *later], **options)
        return run_bits(model)

    def checkpointer():
        return [ckptfmt.keras.Checkpointer(tmp_path, hyperparameters="restore")]

    def run():
        if kill is not None:
            with pytest.raises(Killed):
                phases(checkpointer, kill_at(kill))
        return phases(checkpointer)

    with pytest.warns(CheckpointWarning, match="has ended|starts a new run"):
        actual = run()
    assert actual == phases(list)


def test_further_fits_train_and_prune_as_one_run(tmp_path):
    model = mlp(optimizers.Adam())
    for _ in range(3):
        model.fit(X, Y, batch_size=4, verbose=0, callbacks=[ckptfmt.keras.Checkpointer(tmp_path)])
    assert ckptfmt.Manager(tmp_path).steps() == [4, 6]


def test_a_changed_setting_is_not_put_back_in_silence(tmp_path):
    def go_on(**options):
        model = mlp(optimizers.Adam(1e-5, use_ema=True), dropout=True)
        checkpointer = ckptfmt.keras.Checkpointer(tmp_path, **options)
        with pytest.raises(Killed):
            model.fit(X, Y, epochs=9, verbose=0, callbacks=[checkpointer, kill_at(0)])
        return float(model.optimizer.learning_rate)

    fit(ckptfmt.keras.Checkpointer(tmp_path), epochs=1)
    with pytest.warns(CheckpointWarning, match="learning_rate was 0.05 and is 1e-05 here"):
        assert go_on() == pytest.approx(0.05)
    assert go_on(hyperparameters="keep") == pytest.approx(1e-5)


@pytest.mark.filterwarnings("error::ckptfmt.CheckpointWarning")
def test_restore_tells_a_changed_setting_from_a_rate_that_a_callback_lowered(tmp_path):
    path = tmp_path / "run.ckptfmt"
    ckptfmt.keras.save(path, fit())
    model = mlp(optimizers.Adam(0.05, use_ema=True), dropout=True)
    ckptfmt.keras.restore(path, model)
    assert float(model.optimizer.learning_rate) == pytest.approx(0.005)
    model = mlp(optimizers.Adam(0.1, beta_1=0.5, use_ema=True), dropout=True)
    with pytest.warns(CheckpointWarning, match="is 0.1 here, beta_1 was 0.9 and is 0.5 here"):
        ckptfmt.keras.restore(path, model)


@pytest.mark.filterwarnings("error::ckptfmt.CheckpointWarning")
@pytest.mark.parametrize("epochs", [1, 3])
def test_a_changed_rate_is_told_from_one_that_a_callback_schedules(epochs):
    model = mlp(optimizers.Adam(0.05))
    halving = callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2 if epoch else rate)
    model.fit(X, Y, epochs=epochs, verbose=0, callbacks=[halving])
    saved = ckptfmt.keras.capture(model)
    ckptfmt.keras.restore(saved, mlp(optimizers.Adam(0.05)))
    for _ in range(2):
        with pytest.warns(CheckpointWarning, match="learning_rate was .* and is 0.1 here"):
            ckptfmt.keras.restore(saved, model := mlp(optimizers.Adam(0.1)))
        saved = ckptfmt.keras.capture(model)


@pytest.mark.filterwarnings("error::ckptfmt.CheckpointWarning")
def test_a_config_is_kept_or_warned_of():
    model, live = mlp(optimizers.Adam()), {"rate": 0.5}
    saved = ckptfmt.keras.capture(model, cfg={"rate": 0.1})
    ckptfmt.keras.restore(saved, model, cfg={"rate": 0.1})
    restored = ckptfmt.keras.restore(saved, model, cfg=live, hyperparameters="keep")
    assert (live, restored.state["cfg"]) == ({"rate": 0.5}, {"rate": 0.1})
    with pytest.warns(CheckpointWarning, match="rate was 0.1 and is 0.5 here"):
        ckptfmt.keras.restore(saved, model, cfg=live)
    assert live == {"rate": 0.1}
