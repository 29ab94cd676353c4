import gc
import gzip
import io
import os

import numpy as np
import pytest

import ckptfmt
from ckptfmt._model.blob import CHUNK


@pytest.fixture
def path(tmp_path):
    weights = {"w": np.arange(CHUNK, dtype=np.float32), "b": np.ones(2, np.float32)}
    ckptfmt.save(ckptfmt.Checkpoint(weights=weights), tmp_path / "run")
    return tmp_path / "run"


def test_tensors_outlive_the_file_object(path):
    with open(path, "rb") as file:
        checkpoint = ckptfmt.load(file)
    assert checkpoint.weights["w"][5] == 5


def test_a_wrapper_is_read_and_not_the_file_under_it(path):
    (zipped := path.with_suffix(".gz")).write_bytes(gzip.compress(path.read_bytes(), 1))
    with gzip.open(zipped) as file:
        assert ckptfmt.load(file).weights["w"][5] == 5


def test_a_stream_is_read_from_where_it_stands_unless_that_is_its_end(path):
    stream = io.BytesIO(b"other" + path.read_bytes())
    stream.seek(5)
    assert ckptfmt.load(stream).weights["w"][5] == 5
    ckptfmt.convert(path, just_written := io.BytesIO())
    assert ckptfmt.load(just_written).weights["w"][5] == 5


def test_a_closed_checkpoint_says_so(path):
    with ckptfmt.load(path) as checkpoint:
        pass
    with pytest.raises(ckptfmt.UsageError, match="closed"):
        checkpoint.weights["b"].numpy()


def test_a_forgotten_checkpoint_closes_its_file(path):
    gc.collect()
    before = len(os.listdir("/dev/fd"))
    for _ in range(5):
        ckptfmt.load(path)
    gc.collect()
    assert len(os.listdir("/dev/fd")) == before


def test_text_mode_is_named(path):
    with open(path) as file, pytest.raises(ckptfmt.UsageError, match="binary mode"):
        ckptfmt.load(file)


def test_damage_spoils_only_its_own_chunk(path):
    data = bytearray(path.read_bytes())
    data[-100] ^= 1
    path.write_bytes(data)
    tensor = ckptfmt.load(path).weights["w"]
    assert tensor[:10].tolist() == list(range(10))
    for read in (
        tensor.numpy,
        tensor.tobytes,
        lambda: tensor[-1000],
        lambda: list(tensor.chunks()),
    ):
        with pytest.raises(ckptfmt.InvalidFileError, match="tensor 'w' is damaged"):
            read()
    unchecked = ckptfmt.load(path, verify=False).weights["w"].numpy()
    assert (unchecked != np.arange(CHUNK)).sum() == 1


def test_a_file_that_shrinks_is_noticed(path):
    checkpoint = ckptfmt.load(path, verify=False)
    os.truncate(path, 1000)
    with pytest.raises(ckptfmt.InvalidFileError, match="shrank"):
        checkpoint.weights["w"].numpy()
