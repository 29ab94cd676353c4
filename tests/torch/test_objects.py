import argparse
import collections
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import ckptfmt
from ckptfmt import CheckpointWarning, RefusedError
from ckptfmt.torch import restore
from tests.torch.runs import OwnAdamW, equal, mlp, run, saved

pytestmark = [
    pytest.mark.filterwarnings("error::ckptfmt.CheckpointWarning"),
    pytest.mark.usefixtures("device"),
]


class WithExtras(nn.Linear):
    def __init__(self, note):
        super().__init__(2, 2)
        self.note = note
        self.register_buffer("sparse", (torch.eye(2) * len(note)).to_sparse())

    def get_extra_state(self):
        return {"note": self.note, "dtype": torch.float16, "size": torch.Size([2])}

    def set_extra_state(self, state):
        self.note = state


def test_extra_state_and_sparse_tensors():
    original, resumed = WithExtras("saved"), WithExtras("new")
    restore(saved(original), resumed)
    assert resumed.note == original.get_extra_state()
    equal(resumed.sparse, original.sparse)
    equal(resumed.weight, original.weight)


def test_generators_and_plain_values():
    def build():
        return {
            "python": random.Random(),
            "legacy": np.random.RandomState(),
            "philox": np.random.Generator(np.random.Philox()),
            "generator": torch.Generator().manual_seed(random.getrandbits(32)),
        }

    def draw(python, legacy, philox, generator):
        return (
            python.gauss(),
            legacy.randn(),
            philox.random(),
            torch.rand((), generator=generator).item(),
        )

    values = {"best": 0.5, "args": argparse.Namespace(out=Path("/x")), "loss": torch.tensor(2.0)}
    original, resumed = build(), build()
    draw(**original)
    assert restore(saved(mlp(0), **original, **values), mlp(0), **resumed).state == values
    assert draw(**resumed) == draw(**original)
    with pytest.raises(ckptfmt.UsageError, match=r"state\['best'\]"):
        restore(saved(mlp(0), best=0.5), mlp(0), best=0.0)


def test_a_reset_says_that_it_leaves_what_is_not_dense():
    with pytest.warns(CheckpointWarning, match="'sparse'.* not dense"):
        ckptfmt.reset_weights(WithExtras("new"), saved(WithExtras("saved")))


class Holder:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@pytest.mark.parametrize(
    "value",
    [
        collections.Counter([3, 3]),
        collections.OrderedDict(dtype=torch.float16),
        collections.defaultdict(list, a=[1]),
        collections.deque([1.0], 3),
        {1},
        Path("x"),
        1j,
    ],
    ids=lambda value: type(value).__name__,
)
def test_plain_data_in_an_objects_state_and_in_a_slot(value):
    (model, optimizer), resumed, holder = run(0, OwnAdamW), run(1, OwnAdamW), Holder()
    optimizer.state[model[0].bias]["history"] = value
    restore(saved(model, optimizer, holder=Holder(value)), *resumed, holder=holder)
    for actual in (holder.state, resumed[1].state[resumed[0][0].bias]["history"]):
        assert (type(actual), actual) == (type(value), value)


def test_tensors_and_objects_in_containers_are_refilled_in_place():
    def build(n):
        parts = torch.full((2,), n), nn.Parameter(torch.tensor(n)), np.full(2, n), Holder(n)
        return parts, {"a": parts[0], "more": [parts[1], parts[2:]], "count": n}

    (_, original), ((tensor, parameter, array, holder), resumed) = build(1.0), build(0.0)
    restore(saved(mlp(0), things=original), mlp(0), things=resumed)
    assert [tensor[0], parameter, array[0], holder.state, resumed["count"]] == [1] * 5
    assert resumed["more"][0] is parameter


def test_what_is_shared_only_until_it_is_trained_comes_back_apart():
    model, zero, empty = mlp(1), torch.zeros(()), []
    original = {"best": mlp(2).state_dict(), "a": zero + 1, "b": zero + 2, "c": [3], "d": [4]}
    resumed = {"best": model.state_dict(), "a": zero, "b": zero, "c": empty, "d": empty}
    restore(saved(mlp(0), log=original), model, log=resumed)
    equal(resumed, original)
    equal(model.state_dict(), mlp(0).state_dict())


@pytest.mark.parametrize("wrong", [torch.zeros(3, 2), torch.zeros(2, 3).long(), [Holder()]])
def test_a_value_that_doesnt_fit_is_refused_and_the_others_are_as_they_were(wrong):
    stream = saved(mlp(0), log={"a": torch.ones(2), "b": 1}, wrong=torch.ones(2, 3))
    log = {"a": (tensor := torch.zeros(2))}
    with pytest.raises(RefusedError, match="doesn't suit wrong"):
        restore(stream, mlp(0), log=log, wrong=wrong)
    assert (list(log), log["a"] is tensor, tensor.tolist()) == (["a"], True, [0, 0])


def test_gradients_of_weights_in_no_optimizer(device):
    original, resumed = mlp(0), mlp(1)
    original[0](torch.ones(2).to(device)).sum().backward()
    resumed(torch.ones(2).to(device)).sum().backward()
    assert restore(saved(original), resumed).state == {}
    equal(*([p.grad for p in model.parameters()] for model in (resumed, original)))
