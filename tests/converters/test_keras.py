"""Keras 3's files, judged by Keras."""

import contextlib
import io
import os
import zipfile
from dataclasses import replace

import numpy as np
import pytest

import ckptfmt
from ckptfmt import CheckpointError
from tests.converters.helpers import (
    assert_same_array,
    assert_same_checkpoint,
    convert,
    flip_bit_in,
    read_all,
    rezip,
)
from tests.frameworks.keras import models
from tests.frameworks.keras.models import (
    MARKS,
    SUFFIXES,
    X,
    Y,
    datasets,
    key,
    mlp,
    saved,
    scrambled,
    there_and_back,
)

pytestmark = MARKS
keras, files = models.keras, models.files


os.environ["KERAS_BACKEND"] = "jax"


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
    middle = convert(files[".weights.h5"], tmp_path / "middle.h5")
    assert ckptfmt.convert(middle, tmp_path / "back.weights.h5").source_format == "hdf5"
    assert datasets(tmp_path / "back.weights.h5") == datasets(files[".weights.h5"])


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
