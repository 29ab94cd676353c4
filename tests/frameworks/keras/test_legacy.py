"""Keras 2's files: real ones, and ones laid out with h5py the way its source code does."""

import json
import subprocess
import sys

import h5py
import numpy as np
import pytest

import ckptfmt
from tests.converters.helpers import assert_same_array, assert_same_checkpoint, convert
from tests.converters.test_corpus import hashes, rows_of

RNG = np.random.default_rng(0)
# Equal shapes, in an order that is not alphabetical.
NAMES = ["z/kernel", "z/bias", "a/kernel", "a/bias"]


def values():
    return {name: RNG.normal(size=(2, 2) if "kernel" in name else 2).astype("f4") for name in NAMES}


WEIGHTS, M, V = values(), values(), values()
BLOCKS = [(slot, name, moments[name]) for slot, moments in (("m", M), ("v", V)) for name in NAMES]
INTERLEAVED = sorted(BLOCKS, key=lambda entry: NAMES.index(entry[1]))
ANONYMOUS = {f"training/Adam/Variable_{at + 8}": v for at, (_, _, v) in enumerate(BLOCKS)}
SORTED = {f"Variable_{at}": v for at, (_, _, v) in enumerate(sorted(BLOCKS, key=lambda b: b[:2]))}
PLACEHOLDERS = {f"training/Adam/Variable_{at + 16}": np.zeros(1, "f4") for at in range(4)}


def fill(group, variables):
    group.attrs["weight_names"] = np.array([f"{name}:0".encode() for name in variables])
    for name, value in variables.items():
        group[f"{name}:0"] = value


def legacy_file(folder, slots, version, cls="Adam"):
    layers = [{"class_name": "Dense", "config": {"name": n, "trainable": True}} for n in "za"]
    optimizer = {"class_name": cls, "config": {"beta_1": 0.9, "amsgrad": False}}
    with h5py.File(folder / "model.h5", "w") as file:
        file.attrs["keras_version"] = version
        file.attrs["model_config"] = json.dumps({"class_name": "Sequential", "config": layers})
        file.attrs["training_config"] = json.dumps({"optimizer_config": optimizer})
        model = file.create_group("model_weights")
        model.attrs["layer_names0"], model.attrs["layer_names1"] = [b"z"], [b"a"]
        for layer in "za":
            fill(model.create_group(layer), {n: w for n, w in WEIGHTS.items() if n[0] == layer})
        fill(file.create_group("optimizer_weights"), slots)
    return folder / "model.h5"


@pytest.mark.parametrize(
    ("version", "cls", "counter", "slots", "binding"),
    [
        ("2.0.5", "Adam", "iterations", SORTED, "inferred"),
        ("2.1.2", "Adam", "Adam/iterations", ANONYMOUS, "inferred"),
        ("2.2.4", "Adam", "Adam/iterations", ANONYMOUS | PLACEHOLDERS, "inferred"),
        ("2.4.0", "Adam", "Adam/iter", {f"Adam/{n}/{s}": v for s, n, v in BLOCKS}, "recorded"),
        (
            "2.12.0",
            "Custom>Adam",
            "iteration",
            {f"Adam/{s}/{n}": v for s, n, v in INTERLEAVED},
            "recorded",
        ),
    ],
)
def test_each_order_of_slots(tmp_path, version, cls, counter, slots, binding):
    checkpoint = ckptfmt.load(legacy_file(tmp_path, {counter: 5, **slots}, version, cls))
    optimizer = checkpoint.optimizers["main"]
    assert (optimizer.algorithm, optimizer.binding, checkpoint.step) == ("adam", binding, 5)
    assert optimizer.roles == {"m": "first_moment", "v": "second_moment"}
    assert list(checkpoint.weights) == NAMES
    for slot, name, value in BLOCKS:
        assert_same_array(optimizer.slots[name][slot], value)


@pytest.mark.parametrize(
    ("version", "cls", "binding"),
    [("2.1.2", "Adam", "inferred"), ("2.0.5", "Adam", "unbound"), ("2.1.2", "Mine", "unbound")],
)
def test_an_uncertain_order_or_class_leaves_slots_unbound(tmp_path, version, cls, binding):
    slots = {name: value for name, value in ANONYMOUS.items() if value.ndim == 2}
    path = legacy_file(tmp_path, {"iterations": 5, **slots}, version, cls)
    optimizer = ckptfmt.load(path).optimizers["main"]
    assert (optimizer.binding, sum(map(len, optimizer.slots.values()))) == (binding, 4)


def test_slots_of_one_element_are_not_taken_for_placeholders(tmp_path):
    slots = {"Variable": np.ones(1, "f4"), "Variable_1": np.full(1, 2, "f4")}
    path = legacy_file(tmp_path, {"iterations": 5, **slots}, "2.1.3")
    optimizer = ckptfmt.load(path).optimizers["main"]
    assert not optimizer.shared
    assert_same_array(optimizer.slots["#0"]["v"], slots["Variable_1"])


def test_a_listed_weight_must_be_there(tmp_path):
    path = legacy_file(tmp_path, {}, "2.4.0")
    with h5py.File(path, "a") as file:
        del file["model_weights/a/a/bias:0"]
    with pytest.raises(ckptfmt.InvalidFileError, match="a/bias"):
        ckptfmt.load(path)


def test_a_reset_does_not_pass_another_layout_off_as_a_legacy_file(tmp_path, run):
    path = legacy_file(tmp_path, {}, "2.4.0")
    assert "only read" in run("reset", path, path, "-o", tmp_path / "out.h5", status=1).output


def test_each_real_file_holds_what_the_index_says(corpus, tmp_path):
    for path, row in rows_of(corpus, ["keras2", "keras3"]):
        with ckptfmt.load(path) as checkpoint:
            assert hashes(checkpoint, "weight") == sorted(row["weights"]), path
            assert hashes(checkpoint, "slot") == sorted(row["accumulators"]), path
            assert checkpoint.step == row["step"], path
            actual = [(o.algorithm, o.binding != "unbound") for o in checkpoint.optimizers.values()]
            assert actual == ([(row["optimizer"], True)] if row["optimizer"] else []), path
            assert_same_checkpoint(ckptfmt.load(convert(path, tmp_path / "out")), checkpoint)


def test_no_framework_is_imported(corpus, tmp_path):
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['keras', 'jax', 'torch', 'tensorflow']))\n"
        "import ckptfmt\n"
        "for path in sys.argv[2:]: ckptfmt.convert(path, sys.argv[1])"
    )
    paths = [path for path, _ in rows_of(corpus, ["keras2", "keras3"])]
    subprocess.run([sys.executable, "-c", script, tmp_path / "out", *paths], check=True)
