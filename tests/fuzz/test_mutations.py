"""The fuzzer's targets, on seeded mutations of their seeds."""

import random

import pytest

import ckptfmt
from tests.fuzz.targets import TARGETS


def mutated(data, chance):
    data = bytearray(data)
    for _ in range(chance.randint(1, 3)):
        at, other = chance.randrange(len(data)), chance.randrange(len(data))
        replacement = chance.choice(
            [chance.randbytes(1), b"", b"\xff" * 4, b"9", data[other : other + 12]]
        )
        data[at : at + chance.randint(0, 1)] = replacement
    return bytes(data)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", TARGETS)
def test_nothing_but_our_own_error_comes_out(name):
    (feed, make_seeds), chance, refused = TARGETS[name], random.Random(0), 0
    seeds = list(make_seeds())
    for _ in range(500):
        try:
            feed(mutated(chance.choice(seeds), chance))
        except ckptfmt.CheckpointError:
            refused += 1
    assert 0 < refused < 500
