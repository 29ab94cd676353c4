"""Restoring selectively, and being refused."""

import importlib
import io
import random

import numpy as np
import pytest

import ckptfmt
from ckptfmt import CheckpointError, CheckpointWarning, RefusedError, UsageError
from tests.keras import runs
from tests.keras.runs import bits, keras, mlp, optimizers, run_bits, scrambled

from ckptfmt.keras import capture, restore, save  # isort: skip

pytestmark = runs.MARKS


def weights(model):
    return [array.tobytes() for array in model.get_weights()]


def stack(*names):
    model = keras.Sequential([keras.Input((4,)), *(runs.dense(name=name) for name in names)])
    model.compile("adam", "mse")
    return model


@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize("flaw", ["extra", "state", "damage"])
def test_a_refusal_changes_nothing(flaw, built):
    def scaled(**settings):
        return mlp(optimizers.LossScaleOptimizer(optimizers.Adam(**settings)), dropout=True)

    source = scrambled(scaled(beta_1=0.5, amsgrad=flaw == "extra"))
    file = io.BytesIO()
    save(file, source, seen=[1], rng={} if flaw == "state" else random.Random(1))
    data = bytearray(file.getvalue())
    if flaw == "damage":
        data[data.index(weights(source)[0])] ^= 1
    target, seen, rng = scaled(), [2, 3], random.Random(2)
    if built:
        scrambled(target)

    def everything():
        optimizer = target.optimizer
        states = rng.getstate(), random.getstate(), optimizer.built, optimizer.inner_optimizer.built
        return run_bits(target), optimizer.get_config(), list(seen), states

    before = everything()
    with pytest.raises(CheckpointError):
        restore(io.BytesIO(data), target, seen=seen, rng=rng)
    assert everything() == before
    good = scrambled(scaled())
    restore(capture(good), target)
    assert run_bits(target) == run_bits(good)


def test_ignore_leaves_the_optimizer_and_the_generators():
    source, target = scrambled(mlp("adam")), mlp("sgd")
    saved = capture(source)
    random.random()
    generator = random.getstate()
    restore(saved, target, optimizer="ignore")
    assert weights(target) == weights(source)
    assert not target.optimizer.built
    assert random.getstate() == generator


@pytest.mark.parametrize(
    "make",
    [
        runs.Homemade,
        pytest.param(lambda: optimizers.ScheduleFreeAdamW(), id="ScheduleFreeAdamW"),
        lambda: optimizers.LossScaleOptimizer(optimizers.Ftrl(gradient_accumulation_steps=2)),
    ],
)
def test_fresh_is_as_newly_built_on_the_new_weights(make):
    source, target = mlp(make()), scrambled(mlp(make()))
    restore(capture(source), target, optimizer="fresh")
    source.optimizer.build(source.trainable_variables)
    assert run_bits(target) == run_bits(source)


def test_hyperparameters_are_restored_or_kept():
    source = scrambled(mlp(optimizers.Adam(0.25, beta_1=0.5, clipnorm=2.0)))
    restored, kept = mlp(optimizers.Adam(0.5)), mlp(optimizers.Adam(0.5))
    before = kept.optimizer.get_config()
    with pytest.warns(CheckpointWarning, match="learning_rate was 0.25 and is 0.5 here"):
        restore(capture(source), restored)
    restore(capture(source), kept, hyperparameters="keep")
    assert restored.optimizer.get_config() | {"name": ""} == source.optimizer.get_config() | {
        "name": ""
    }
    assert kept.optimizer.get_config() == before
    assert bits(kept.optimizer)[2:] == bits(source.optimizer)[2:]


@pytest.mark.parametrize(("saved", "live"), [(0.25, 9), (9, 0.25), (9, 20)])
def test_a_schedule_that_differs_is_kept_and_pointed_out(saved, live):
    def build(rate):
        is_schedule = isinstance(rate, int)
        return mlp(
            optimizers.Adam(optimizers.schedules.CosineDecay(0.1, rate) if is_schedule else rate)
        )

    source, target = capture(scrambled(build(saved))), build(live)
    before = target.optimizer.get_config()
    with pytest.warns(CheckpointWarning, match="keeps its learning rate"):
        restore(source, target)
    restore(source, target, hyperparameters="keep")
    assert target.optimizer.get_config() == before


def test_a_setting_that_needs_other_variables_is_not_set():
    source, target = capture(scrambled(mlp(optimizers.Adam(use_ema=True)))), mlp("adam")
    with pytest.raises(RefusedError, match="average"):
        restore(source, target)
    with pytest.warns(CheckpointWarning, match="keeps its own 'use_ema'"):
        restore(source, target, extra="ignore")
    assert not target.optimizer.use_ema


def test_an_accumulation_window_must_fit():
    source = scrambled(mlp(optimizers.SGD(gradient_accumulation_steps=4)), iterations=7)
    target = mlp(optimizers.SGD(gradient_accumulation_steps=2))
    with pytest.raises(RefusedError, match="accumulated 3 batches"):
        restore(capture(source), target, hyperparameters="keep")


def test_slots_follow_their_weights_by_name_and_by_rule(tmp_path):
    source, swapped, renamed = scrambled(stack("p", "q")), stack("q", "p"), stack("p", "r")
    restore(capture(source), swapped)
    moments = bits(source.optimizer)
    assert bits(swapped.optimizer) == moments[:2] + moments[6:] + moments[2:6]
    with pytest.raises(RefusedError, match="r/kernel"):
        restore(capture(source), renamed)
    (rules := tmp_path / "rules.toml").write_text('[[rule]]\nfrom = "q/*"\nto = "r/*"\n')
    restore(capture(source), renamed, rules=rules)
    assert run_bits(renamed) == run_bits(source)


def test_only_keras_s_own_numbers_are_passed_over():
    source, target = scrambled(stack(None, None)), stack(None, None)
    assert "by position" in restore(capture(source), target).report.notes[0]
    assert run_bits(target) == run_bits(source)
    with pytest.raises(RefusedError, match="block_2/kernel"):
        restore(capture(stack("block_1")), stack("block_2"))


def test_several_models_and_optimizers():
    def build():
        return {"g": mlp(), "d": mlp()}, {"g": optimizers.Adam(), "d": optimizers.RMSprop()}

    (models, trained), (new_models, new) = build(), build()
    for key in models:
        scrambled(models[key], trained[key])
    saved = capture(models, trained)
    assert saved.optimizers["d"].parameters[0] == "d/z/kernel"
    restore(saved, new_models, new)
    assert bits(*new_models.values(), *new.values()) == bits(*models.values(), *trained.values())


def test_an_optimizer_of_optimizers():
    def build():
        by_path = optimizers.OptimizerMap(optimizers.Adam(), {".*bias": optimizers.Adam(0.5)})
        return mlp(optimizers.MultiOptimizer(by_path))

    source, target = scrambled(build()), build()
    source.optimizer.optimizers[1].variables[0].assign(3)
    restore(capture(source), target)
    assert run_bits(target) == run_bits(source)


def test_a_run_saved_before_its_first_step():
    source, target = mlp("adam"), mlp("adam")
    assert restore(capture(source), target).step == 0
    assert run_bits(target) == run_bits(source)


def test_keywords():
    model, counts = mlp("sgd"), np.arange(3)
    temperature = keras.Variable(np.float32(2))
    saved = capture(model, counts=counts, best=0.5, temperature=temperature, rng=random.Random(1))
    counts += 1
    temperature.assign(0)
    with pytest.warns(CheckpointWarning, match="'rng': saved, but not passed"):
        restored = restore(saved, model, counts=counts, temperature=temperature)
    assert (counts.tolist(), temperature.numpy(), restored.state["best"]) == ([0, 1, 2], 2, 0.5)
    with pytest.raises(UsageError, match="cannot be changed in place"):
        restore(saved, model, best=0.0)
    with pytest.raises(RefusedError, match="state/other"):
        restore(saved, model, temperature=temperature, other=[])
    with pytest.raises(UsageError, match="not built"):
        capture(runs.Subclassed())


def test_reset_weights():
    source, target = scrambled(mlp("adam", named=False)), mlp("adam", named=False)
    ckptfmt.reset_weights(target, capture(source))
    assert run_bits(target) == run_bits(source)
    bare = mlp(named=False)
    with pytest.raises(RefusedError, match='optimizer="ignore"'):
        ckptfmt.reset_weights(bare, capture(source))
    ckptfmt.reset_weights(bare, capture(source), optimizer="ignore")
    assert weights(bare) == weights(source)


def test_a_torch_run_is_handed_over():
    torch = pytest.importorskip("torch")
    adapter = importlib.import_module("ckptfmt.torch")
    torch_layer, keras_layer = torch.nn.LayerNorm(4), keras.layers.LayerNormalization()
    trained = torch.optim.SGD(torch_layer.parameters(), 0.25, momentum=0.5)
    optimizer = optimizers.SGD(0.01, momentum=0.9)
    keras_layer.build((4,))

    def step():
        for parameter in torch_layer.parameters():
            parameter.grad = torch.tensor(runs.X[0])
        trained.step()
        trained.zero_grad()

    step()
    names = {"weight": "gamma", "bias": "beta"}
    with pytest.warns(CheckpointWarning, match="was built with"):
        restored = restore(
            adapter.capture(torch_layer, trained, step=1), keras_layer, optimizer, map=names
        )
    step()
    optimizer.apply([keras.ops.array(runs.X[0])] * 2, keras_layer.trainable_variables)
    assert [handover.source for handover in restored.report.handovers] == ["torch"]
    np.testing.assert_allclose(
        keras_layer.gamma.numpy(), torch_layer.weight.detach().numpy(), rtol=1e-6
    )
