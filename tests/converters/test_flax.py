"""flax's MessagePack files, which real flax writes and reads."""

import contextlib
import io
import pickle

import jax
import jax.numpy as jnp
import msgpack
import numpy as np
import optax
import pytest
from flax import serialization

import ckptfmt
from ckptfmt import CheckpointError
from ckptfmt.converters import Source, flax
from tests.converters.helpers import assert_same_array, read_all
from tests.frameworks.flax.trees import (
    PARAMS,
    W,
    loaded,
    round_trip,
    written,
)

pytestmark = pytest.mark.xdist_group("jax")


@pytest.mark.parametrize("chunk", [2**30, 10])
def test_every_kind_of_value(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", chunk)
    names = ["bfloat16", "float8_e4m3fn", "int4", "bool", "complex64", "float64", "uint8"]
    arrays = {name: np.arange(-4, 5).astype(getattr(jnp, name)) for name in names}
    arrays |= {"matrix": W, "empty": W[:0], "one": np.array(1, "int8"), "long": np.ones(70, "f")}
    plain = [None, True, -(2**63), 2**64 - 1, -7, 0.1, 1j, "é" * 40, b"\0" * 300, {}]
    other = [*plain, np.float32(2), jnp.bfloat16.dtype.type(3)]
    checkpoint = loaded({"params": arrays, "other": other}, tmp_path)
    for name, array in arrays.items():
        assert_same_array(checkpoint.weights[name], array)
    assert list(checkpoint.state["other"].values()) == other


def test_opening_leaves_the_data_in_the_file():
    class Counting(io.BytesIO):
        total = 0

        def readinto(self, buffer):
            Counting.total += len(buffer)
            return super().readinto(buffer)

    file = Counting(serialization.to_bytes({"w": np.ones(2**22, "int8")}))
    weight = ckptfmt.load(file).weights["w"]
    assert Counting.total < 2**17
    assert weight.numpy().all()


@pytest.mark.parametrize(
    "data",
    [
        msgpack.packb({"a": [1, 2]}),
        msgpack.packb({"a": msgpack.ExtType(1, b"some other program's")}),
        pickle.dumps({"a": serialization.to_bytes(PARAMS)}),
        b"\x81" * 5000,
    ],
)
def test_other_files_are_not_claimed(data):
    assert not flax.FORMAT.detect(Source(io.BytesIO(data)))


def test_a_tree_whose_arrays_are_elsewhere_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match="Orbax folder"):
        ckptfmt.load(written({"a": W, "b": "PLACEHOLDER://b"}, tmp_path / "checkpoint"))


def test_damage_raises_only_our_errors():
    tx = optax.MultiSteps(optax.inject_hyperparams(optax.sgd)(0.1, 0.9), 2)
    data = serialization.to_bytes({"step": 1, "params": PARAMS, "opt_state": tx.init(PARAMS)})
    for at in range(len(data)):
        with pytest.raises(CheckpointError):
            read_all(io.BytesIO(data[:at]), format="flax")
        for bit in (0, 4, 7):
            flipped = data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :]
            with contextlib.suppress(CheckpointError):
                read_all(io.BytesIO(flipped), format="flax")
    with pytest.raises(CheckpointError, match="ends at byte"):
        read_all(io.BytesIO(data + b"\0"))


def test_the_corpus_comes_back_byte_for_byte(corpus, tmp_path):
    path = tmp_path / "in"
    path.write_bytes((corpus[0] / "flax/scico-dncnn6.mpk").read_bytes())
    assert round_trip(path) == path.read_bytes()
    tree = serialization.msgpack_restore(path.read_bytes())
    assert len(read_all(path).weights) == len(jax.tree.leaves(tree))
