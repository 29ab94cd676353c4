"""The names and owners of a Keras 3 optimizer's variables, judged by Keras."""

import pytest

import ckptfmt
from tests.converters.helpers import (
    notes_on,
)
from tests.frameworks.keras.models import (
    MARKS,
    SUFFIXES,
    assert_bound_as_in_keras,
    key,
    mlp,
    saved,
    scrambled,
    there_and_back,
)

pytestmark = MARKS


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
    for suffix in SUFFIXES if cls == "Adafactor" else [*SUFFIXES, ".h5"]:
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


def test_what_a_bare_file_cannot_tell_is_said(keras, tmp_path):
    def read(optimizer):
        path = saved(scrambled(mlp(keras, optimizer)), tmp_path, ".weights.h5")
        there_and_back(path)
        return ckptfmt.load(path).optimizers["main"], notes_on(path)

    parsed, notes = read(keras.optimizers.SGD(momentum=0.9))
    assert parsed.roles == {"momentum": "momentum"}
    assert "no EMA" in notes
    parsed, notes = read(keras.optimizers.RMSprop(centered=True))
    assert list(parsed.slots["z/bias"]) == ["velocity", "slot_1"]
    assert 'assume={"momentum": ..., "centered": ...}' in notes
    parsed, notes = read(keras.optimizers.Adam(gradient_accumulation_steps=2))
    assert (parsed.step, parsed.binding) == (None, "inferred")
    parsed, notes = read(keras.optimizers.Adam(name="mine"))
    assert (parsed.algorithm, parsed.binding, parsed.step) == (None, "unbound", 7)
    assert 'assume={"algorithm": ...}' in notes


@pytest.mark.parametrize("assume", [{"algorithm": "adma"}, {"use_ema": "3"}, {"amsgrad": "maybe"}])
def test_a_senseless_assumption_is_named_as_it_was_given(files, run, assume):
    [(name, value)] = assume.items()
    with pytest.raises(ckptfmt.UsageError, match=f'assume={{"{name}": ...}} must'):
        ckptfmt.load(files[".weights.h5"], assume=assume)
    result = run("inspect", files[".weights.h5"], "--assume", f"{name}={value}", status=2)
    assert f"--assume {name}=... must" in result.output
