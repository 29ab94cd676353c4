"""With loss allowed, a conversion's report counts what the output has."""

import io
from dataclasses import replace

import numpy as np
import pytest

import ckptfmt
from ckptfmt import Checkpoint, Group, Optimizer
from ckptfmt._model.dtypes import DType
from ckptfmt._model.flat import entries

W = np.ones(3, "float32")
WEIGHTS = Checkpoint(weights={"w": W})
SGD = Optimizer(
    algorithm="sgd",
    variant={"framework": "torch"},
    groups=[Group(["w"], {"lr": 0.1, "momentum": 0.9, "dampening": 0, "weight_decay": 0})],
    slots={"w": {"momentum_buffer": W, "grad": W}},
    roles={"momentum_buffer": "momentum", "grad": "gradient"},
)
OTHER = Optimizer(slots={"w": {"a": W, "b": W}}, shared={"scale": ckptfmt.Tensor(W)})


def counts(checkpoint, destination, format):
    ckptfmt.save(checkpoint, source := io.BytesIO())
    report = ckptfmt.convert(source, destination, format=format, allow_loss=True)
    assert {type(item) for item in report.dropped} == {str}
    with ckptfmt.load(destination) as written:
        slots = sum(entry.part in ("slot", "optimizer") for entry in entries(written))
        actual = (len(written.weights), slots, written.step)
    assert (report.weights, report.slots, report.step) == actual
    return actual


def test_huggingface(tmp_path):
    weights = {"w": W, "odd": np.zeros(1, DType.INT2.numpy())}
    run = Checkpoint(weights=weights, optimizers={"main": SGD, "other": OTHER}, step=4)
    assert counts(run, tmp_path / "out", "huggingface") == (1, 1, 4)


def test_popart(tmp_path):
    run = replace(WEIGHTS, optimizers={"main": OTHER}, step=4)
    assert counts(run, tmp_path / "out", "popart") == (1, 0, 4)


@pytest.mark.parametrize("step", [None, 4])
def test_a_flax_tree_that_has_no_place_for_more(tmp_path, step):
    ckptfmt.save(WEIGHTS, tmp_path / "in.msgpack")
    with ckptfmt.load(tmp_path / "in.msgpack") as tree:
        run = replace(tree, optimizers={"main": OTHER}, step=step)
        assert counts(run, tmp_path / "out", "flax") == (1, 0, None)
