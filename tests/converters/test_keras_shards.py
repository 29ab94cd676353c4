"""The weights that Keras saves in shards."""

import os
import shutil

import pytest

import ckptfmt
import ckptfmt.testing
from tests.converters.helpers import assert_same_checkpoint

os.environ["KERAS_BACKEND"] = "jax"


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    import keras

    folder = tmp_path_factory.mktemp("keras")
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(8), keras.layers.Dense(8)])
    model.compile("adam")
    model.optimizer.build(model.trainable_variables)
    (folder / "shards").mkdir()
    model.save_weights(folder / "whole_00007.weights.h5")
    model.save_weights(folder / "shards/m.weights.json", max_shard_size=270 / 2**30)
    return folder


@pytest.mark.parametrize("name", ["", "m.weights.json", "m_00000.weights.h5", "m_00001.weights.h5"])
def test_shards_are_read_as_the_one_file_is(saves, name):
    whole = ckptfmt.load(saves / "whole_00007.weights.h5")
    sharded = ckptfmt.load(saves / "shards" / name)
    assert len(whole.weights) == 4
    ckptfmt.testing.assert_same(sharded, whole)


@pytest.mark.parametrize("number", range(4))
def test_one_shard_is_not_taken_for_the_model(saves, tmp_path, number):
    path = shutil.copy(saves / f"shards/m_0000{number}.weights.h5", tmp_path)
    with pytest.raises(ckptfmt.UnsupportedError, match="one shard"):
        ckptfmt.load(path)


def test_a_missing_shard_is_named(saves, tmp_path):
    folder = shutil.copytree(saves / "shards", tmp_path / "shards")
    (folder / "m_00002.weights.h5").unlink()
    with pytest.raises(FileNotFoundError, match="m_00002"):
        ckptfmt.load(folder)


def test_shards_convert_to_one_file(saves, tmp_path):
    ckptfmt.convert(saves / "shards", tmp_path / "a.weights.h5")
    assert_same_checkpoint(ckptfmt.load(tmp_path / "a.weights.h5"), ckptfmt.load(saves / "shards"))
