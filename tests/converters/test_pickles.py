"""Plain pickles of arrays."""

import collections
import io
import pickle

import ml_dtypes
import numpy as np
import pytest

import ckptfmt
from ckptfmt import UnsupportedError
from ckptfmt._model import limits
from tests.converters.helpers import assert_same_array

Run = collections.namedtuple("Run", "params opt_state")


def loaded(value, protocol=4, **options):
    return ckptfmt.load(io.BytesIO(pickle.dumps(value, protocol)), **options)


@pytest.mark.parametrize("protocol", range(6))
def test_arrays_of_every_layout_under_every_protocol(protocol):
    long = np.random.default_rng(0).normal(size=(6, 10, 20)).astype("f4")
    model = {
        "a.weight": long,
        "fortran": np.asfortranarray(long),
        "permuted": long.transpose(1, 0, 2),
        "big-endian": long.astype(">f8"),
        "brain": long.astype(ml_dtypes.bfloat16),
        "short": np.arange(3),
        "tied": long,
    }
    extra = {"__author__": "é" * 2000, "words": np.array(["x" * 1000])}
    checkpoint = loaded({"model": model, "iteration": 5, **extra}, protocol)
    assert checkpoint.weights.keys() == model.keys()
    for name, array in model.items():
        assert_same_array(checkpoint.weights[name], array.astype(array.dtype.newbyteorder("=")))
    assert checkpoint.aliases == {"tied": "a.weight"}
    assert (checkpoint.step, checkpoint.state) == (5, extra)


def test_python_2s_strings():
    array = np.arange(300, dtype="f4")
    data = pickle.dumps({"blobs": {"w": array, "w_momentum": array + 1}}, 3)
    checkpoint = ckptfmt.load(io.BytesIO(data.replace(b"B\xb0\x04\0\0", b"T\xb0\x04\0\0")))
    assert list(checkpoint.weights) == ["w"]
    assert_same_array(checkpoint.optimizers["main"].slots["w"]["momentum"], array + 1)


@pytest.mark.parametrize("container", [dict, Run])
def test_a_jax_run(container):
    import jax.numpy as jnp
    import optax
    from flax.core import freeze

    params = freeze({"dense": {"kernel": jnp.ones((20, 20)), "bias": jnp.ones(2, jnp.bfloat16)}})
    optimizer = optax.adamw(0.1)
    _, state = optimizer.update(params, optimizer.init(params), params)
    checkpoint = loaded(container(params=params, opt_state=state))
    kernel, bias = sorted(checkpoint.weights, reverse=True)
    assert kernel.endswith("dense.kernel")
    assert_same_array(checkpoint.weights[bias], np.asarray(params["dense"]["bias"]))
    moment = checkpoint.optimizers["main"].slots[kernel]["mu"]
    assert_same_array(moment, np.asarray(state[0].mu["dense"]["kernel"]))
    assert checkpoint.step == 1


@pytest.mark.parametrize("name", ["", "a.pdparams", "a.pdopt"])
def test_paddles_two_files(tmp_path, name):
    weight = np.ones((2, 3), "f4")
    model = {"0.weight": weight, "StructuredToParameterName@@": {"0.weight": "linear_0.w_0"}}
    slots = {"moment1": weight * 2, "moment2": weight * 3}
    slots |= {"beta1_pow_acc": np.float32([0.9**4]), "beta2_pow_acc": np.float32([0.999**4])}
    optimizer = {f"linear_0.w_0_{slot}_0": value for slot, value in slots.items()}
    (tmp_path / "a.pdparams").write_bytes(pickle.dumps(model))
    (tmp_path / "a.pdopt").write_bytes(pickle.dumps(optimizer | {"LR_Scheduler": {"last_lr": 1}}))
    checkpoint = ckptfmt.load(tmp_path / name)
    assert (list(checkpoint.weights), checkpoint.step) == (["0.weight"], 3)
    assert_same_array(checkpoint.optimizers["main"].slots["0.weight"]["moment2"], weight * 3)
    assert checkpoint.state == {"LR_Scheduler": {"last_lr": 1}}


def test_paddles_state_dicts_in_one_file():
    class Variable:
        def __init__(self, name):
            self.name = name

        def __reduce__(self):
            return tuple, ((self.name, np.ones(2, "f4")),)

    slot = "linear_0.w_0_velocity_0"
    saved = {"model": {"weight": Variable("linear_0.w_0")}, "opt": {slot: Variable(slot)}, "n": 3}
    checkpoint = loaded(saved)
    assert (list(checkpoint.weights), checkpoint.state) == (["weight"], {"n": 3})
    assert list(checkpoint.optimizers["main"].slots["weight"]) == ["velocity"]


def test_nothing_is_run(tmp_path):
    class Writes:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    assert type(loaded({"w": np.ones(1), "x": Writes()}).state["x"]) is ckptfmt.Record
    assert not list(tmp_path.iterdir())


def test_what_would_be_read_in_part_is_refused():
    import torch

    with pytest.raises(UnsupportedError, match="only a part"):
        ckptfmt.load(io.BytesIO(pickle.dumps({"w": np.ones(1)}) * 2))
    with pytest.raises(UnsupportedError, match="torch.save"):
        loaded({"w": np.ones(1), "b": torch.ones(1)})


def test_only_the_data_of_arrays_may_be_long(monkeypatch):
    monkeypatch.setattr(limits, "HEADER_BYTES", 2000)
    assert loaded({"w": np.ones(2000)}).weights["w"].size == 2000
    with pytest.raises(UnsupportedError, match="besides its arrays"):
        loaded({"w": np.ones(1), "text": "x" * 3000})
