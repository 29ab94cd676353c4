"""TensorFlow's bundles. samples/make_tensorflow.py wrote them, and their truth, with TensorFlow."""

import os
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch

import ckptfmt
import ckptfmt.torch
from ckptfmt import InvalidFileError, UnsupportedError
from ckptfmt._model import limits
from ckptfmt._storage.source import Source
from ckptfmt.converters.tensorflow import files
from ckptfmt.converters.tensorflow._bundle import Bundle
from tests.converters.helpers import (
    assert_same_array,
    assert_same_checkpoint,
    convert,
    flip_bit_in,
    read_all,
)

os.environ["KERAS_BACKEND"] = "jax"

# case → the step, and the algorithm of each optimizer
CASES = {
    "saver-adam": (3, {"main": "adam", "average": "average"}),
    "saver-rmsprop": (3, {"main": "rmsprop", "average": "average"}),
    "saver-momentum": (3, {"main": "sgd", "average": "average"}),
    "legacy-adam": (4, {"main": "adam"}),
    "tf-keras-adam": (4, {"main": "adam"}),
    "tf-keras-saved-model": (3, {"main": "adam"}),
    "keras-adam": (4, {"main": "adam"}),
    "keras-sgd": (4, {"main": "sgd"}),
    "keras-export": (None, {}),
    "modules": (7, {"main": "adam"}),
    "shards": (None, {}),
    "two-models": (3, {"critic_optimizer": "adam", "generator_optimizer": "adam"}),
}


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tensorflow")
    with tarfile.open(Path(__file__).with_name("samples") / "tensorflow.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def copy(samples, tmp_path):
    return lambda case: shutil.copytree(samples / case / "save", tmp_path / "save")


def truth(folder, kind):
    with np.load(folder / "truth.npz") as file:
        return {key.partition("|")[2]: file[key] for key in file if key.startswith(f"{kind}|")}


@pytest.mark.parametrize("case", CASES)
def test_every_tensor_is_what_tensorflow_reads(samples, case):
    with Source(samples / case / "save") as folder:
        tensors = Bundle(folder.member(files.index_name(folder))).tensors
        expected = {key: data.tobytes() for key, data in truth(samples / case, "all").items()}
        assert {key: tensor.tobytes() for key, tensor in tensors.items()} == expected


@pytest.mark.parametrize("case", CASES)
def test_weights_and_slots_are_those_of_the_live_objects(samples, tmp_path, case):
    checkpoint = ckptfmt.load(samples / case / "save")
    algorithms = {name: optimizer.algorithm for name, optimizer in checkpoint.optimizers.items()}
    assert (checkpoint.step, algorithms) == CASES[case]
    weights = truth(samples / case, "weight")
    assert case == "modules" or checkpoint.weights.keys() == weights.keys()
    for name, expected in weights.items():
        assert_same_array(checkpoint.weights[name], expected)
    slots = {
        f"{name}|{slot}": value
        for optimizer in checkpoint.optimizers.values()
        for name, values in optimizer.slots.items()
        for slot, value in values.items()
    }
    for key, expected in truth(samples / case, "slot").items():
        if case.startswith(("legacy", "tf-keras")):
            key = {"m": f"{key[:-1]}momentum", "v": f"{key[:-1]}velocity"}[key[-1]]
        assert_same_array(slots[key], expected)
    converted = convert(samples / case / "save", tmp_path / "run.ckptfmt")
    assert_same_checkpoint(ckptfmt.load(converted), checkpoint)
    assert ckptfmt.validate(samples / case / "save").ok


def test_ties_text_and_opaque_values(samples, tmp_path):
    checkpoint = ckptfmt.load(samples / "modules/save")
    assert checkpoint.aliases in ({"net/tied": "net/w"}, {"net/w": "net/tied"})
    assert checkpoint.state["net/words"] == [b"one", b"", "é".encode() * 100]
    assert checkpoint.weights["net/typed/bfloat16"].dtype == "bfloat16"
    # Adam made one update, whatever the variable called "step" says.
    assert checkpoint.optimizers["main"].step == 1
    report = ckptfmt.convert(samples / "modules/save", tmp_path / "run.ckptfmt")
    assert any("opaque value 'batches" in note for note in report.notes)


def test_the_hyperparameters_that_are_variables(samples):
    [group] = ckptfmt.load(samples / "legacy-adam/save").optimizers["main"].groups
    expected = {"learning_rate": 0.01, "beta_1": 0.9, "beta_2": 0.999, "decay": 0.0}
    assert group.hyperparameters == expected


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("checkpoint", 4),
        ("ckpt-1", 3),
        ("ckpt-1.index", 3),
        ("ckpt-1.data-00000-of-00001", 3),
    ],
)
def test_any_file_or_the_prefix_names_a_save(samples, name, step):
    assert ckptfmt.load(samples / "keras-adam/save" / name).step == step


def test_a_saved_model_is_named_by_its_program_too(samples):
    assert ckptfmt.load(samples / "tf-keras-saved-model/save/saved_model.pb").step == 3


def test_the_newest_save_is_found_in_a_folder_that_was_moved(copy):
    folder = copy("keras-adam")
    (folder / "checkpoint").write_text('model_checkpoint_path: "/elsewhere/ckpt-1"\n')
    assert ckptfmt.load(folder).step == 3
    (folder / "checkpoint").unlink()
    with pytest.raises(UnsupportedError, match="name one of 'ckpt-1.index', 'ckpt-2.index'"):
        ckptfmt.load(folder)


def test_a_savers_momentum_goes_on_in_torch(samples, tmp_path):
    model = torch.nn.ParameterDict({"kernel": torch.zeros(3, 70), "bias": torch.zeros(70)})
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    source = ckptfmt.load(samples / "saver-momentum/save", assume={"momentum": 0.9})
    (rules := tmp_path / "rules.toml").write_text('[[rule]]\nfrom = "dense/{name}"\nto = "{name}"')
    ckptfmt.torch.restore(source, model, optimizer, rules=rules, extra="ignore")
    expected = truth(samples / "saver-momentum", "slot")["dense/bias|momentum"]
    assert np.array_equal(optimizer.state[model["bias"]]["momentum_buffer"], expected)


@pytest.mark.parametrize("case", ["legacy-adam", "tf-keras-adam", "keras-adam"])
def test_a_run_goes_on_in_keras_3(samples, tmp_path, case):
    import keras

    import ckptfmt.keras

    keras.backend.clear_session()
    layers = [keras.layers.Dense(3), keras.layers.BatchNormalization(), keras.layers.Dense(3)]
    model = keras.Sequential([keras.Input((3,)), *layers])
    model.compile("adam")
    (rules := tmp_path / "rules.toml").write_text('[[rule]]\nstrip_prefix = "sequential/"')
    ckptfmt.keras.restore(
        samples / case / "save", model, rules=rules if case == "keras-adam" else None
    )
    slots = truth(samples / case, "slot")
    [expected] = [value for key, value in slots.items() if "dense/kernel|v" in key]
    assert np.array_equal(model.optimizer._velocities[0].numpy(), expected)
    assert model.optimizer.iterations.numpy() == 4


def test_damaged_values_are_found(samples, copy):
    folder = copy("saver-adam")
    flip_bit_in(folder, truth(samples / "saver-adam", "weight")["dense/bias"].tobytes())
    with pytest.raises(InvalidFileError, match="'dense/bias' is damaged"):
        read_all(folder)
    assert read_all(folder, verify=False).step == 3


def test_damaged_names_are_found(copy):
    folder = copy("saver-adam")
    flip_bit_in(folder, b"global_step")
    with pytest.raises(InvalidFileError, match="doesn't match its checksum"):
        ckptfmt.load(folder)


def test_a_missing_shard_is_refused(copy):
    folder = copy("shards")
    next(folder.glob("*.data-00001-*")).unlink()
    with pytest.raises(FileNotFoundError, match="data-00001"):
        ckptfmt.load(folder)


def test_an_index_has_a_limit(samples, monkeypatch):
    monkeypatch.setattr(limits, "HEADER_BYTES", 200)
    with pytest.raises(UnsupportedError, match="over 200 bytes"):
        ckptfmt.load(samples / "keras-adam/save")


@pytest.mark.parametrize("name", ["checkpoint", "model.ckpt-3"])
def test_the_old_format_is_refused_by_name(samples, name):
    with pytest.raises(UnsupportedError, match="V1 format"):
        ckptfmt.load(samples / "saver-v1/save" / name)


def test_a_saved_model_without_variables_is_explained(tmp_path):
    (tmp_path / "saved_model.pb").write_bytes(b"\x08\x01")
    with pytest.raises(UnsupportedError, match="constants in its graph"):
        ckptfmt.load(tmp_path)
