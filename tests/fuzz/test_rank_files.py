"""Rank files with one value changed. Such a change gets past the pickle, as few bytes do."""

import copy
import os
import random

import numpy as np
import pytest

import ckptfmt
from ckptfmt.converters.torch import saved_objects
from tests.fuzz import rank_files

ROUNDS = int(os.environ.get("CKPTFMT_MUTATIONS", 120))
EDGES = [0, 1, 3, -1, 2**31, 2**70, 1.5, True, None, "", "step", [], [0, 0], (), (2**40,), {}]
EDGES += [ckptfmt.Tensor(np.zeros(shape, "f4")) for shape in [(), (0,), (5,), (2, 3)]]
EDGES += [ckptfmt.Tensor(np.zeros(4, dtype)) for dtype in ("bool", "int8", "complex64")]


def places(value):
    """Yield each container that can be changed in place, with each of its keys."""
    if isinstance(value, ckptfmt.Record):
        yield from places((value.args, value.state))
    elif isinstance(value, dict | list | tuple):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            if not isinstance(value, tuple):
                yield value, key
            yield from places(value[key])


def mutate(saved, chance):
    if candidates := list(places(saved)):
        (holder, key), (donor, other) = chance.choice(candidates), chance.choice(candidates)
        if chance.random() < 0.2:
            del holder[key]
        elif chance.random() < 0.3 and not any(places(donor[other])):
            holder[key] = donor[other]
        else:
            holder[key] = copy.copy(chance.choice(EDGES))
    return saved


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", ["deepspeed", "fsdp"])
def test_nothing_but_our_own_error_comes_out(name, monkeypatch):
    seeds, chance, refused = list(getattr(rank_files, f"{name}_seeds")()), random.Random(0), 0
    load = saved_objects.load

    def load_mutated(file):
        return mutate(load(file), chance) if chance.random() < 0.4 else load(file)

    monkeypatch.setattr(saved_objects, "load", load_mutated)
    for _ in range(ROUNDS):
        try:
            getattr(rank_files, name)(chance.choice(seeds))
        except ckptfmt.CheckpointError:
            refused += 1
    assert 0 < refused < ROUNDS
