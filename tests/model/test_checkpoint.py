import dataclasses

import numpy as np
import pytest

import ckptfmt
from ckptfmt import Checkpoint, Group, Optimizer
from ckptfmt._model.compare import differences
from ckptfmt._model.counters import as_counter
from ckptfmt._model.flat import entries


def test_one_array_under_two_names_is_tied():
    shared = np.ones(2)
    assert Checkpoint(weights={"a": shared, "b": np.ones(2), "c": shared}).aliases == {"c": "a"}


def test_slots_never_share():
    zeros = np.zeros(2)
    optimizer = Optimizer(slots={"w": {"m": zeros, "v": zeros}})
    checkpoint = Checkpoint(weights={"w": zeros}, optimizers={"main": optimizer})
    assert len({entry.tensor._identity for entry in entries(checkpoint)}) == 3


def test_it_is_a_snapshot_of_the_containers():
    state = {"losses": [1.0]}
    checkpoint = Checkpoint(state=state)
    state["losses"].append(2.0)
    assert checkpoint.state == {"losses": [1.0]}
    with pytest.raises(dataclasses.FrozenInstanceError):
        checkpoint.step = 3
    with pytest.raises(TypeError):
        checkpoint.weights["w"] = np.ones(1)


def test_a_weight_keeps_its_name_and_the_slot_gives_way():
    name = "optimizers/main/w/m"
    optimizer = Optimizer(slots={"w": {"m": np.ones(1)}})
    weights = {name: np.ones(1), f"{name}~2": np.ones(1)}
    found = entries(Checkpoint(weights=weights, optimizers={"main": optimizer}))
    assert (found[-1].name, found[-1].part) == (f"{name}~3", "slot")


def cyclic():
    loop = []
    loop.append(loop)
    return loop


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"state": {"a": [{"f": len}]}}, "state/a/0/f is a builtins.builtin_function"),
        ({"state": {"a": cyclic()}}, "contains itself"),
        ({"step": 1.0}, "step must be an integer"),
        ({"step": -1}, "at least 0"),
        ({"weights": {1: np.ones(1)}}, "name of a weight"),
        ({"weights": {"w": "text"}}, "weight 'w'"),
        ({"weights": [np.ones(1)]}, "must be a mapping"),
        ({"optimizers": {"main": {}}}, "ckptfmt.Optimizer"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(ckptfmt.UsageError, match=message):
        Checkpoint(**arguments)


def test_binding_by_hand_checks_shapes():
    unbound = Optimizer(
        groups=[Group(["#0", "#1"])], slots={"#1": {"m": np.ones(3)}}, binding="unbound"
    )
    weights = {"a": np.ones(3), "b": np.ones(2)}
    checkpoint = Checkpoint(weights=weights, optimizers={"main": unbound})
    bound = checkpoint.bind(["b", "a"]).optimizers["main"]
    assert (list(bound.slots), bound.parameters, bound.binding) == (["a"], ["b", "a"], "recorded")
    with pytest.raises(ckptfmt.UsageError, match="cannot belong to 'b'"):
        checkpoint.bind(["a", "b"])
    with pytest.raises(ckptfmt.UsageError, match="has 2 parameters"):
        checkpoint.bind(["a"])


def test_a_float_counter_that_has_stopped_growing_is_no_count():
    assert as_counter(np.float32(2**24 - 1)) == 2**24 - 1
    assert [as_counter(v) for v in (np.float32(2**24), 1.5, True, -1, float("nan"))] == [None] * 5


def test_comparison_is_by_type_and_bits():
    a = {"n": float("nan"), "one": 1, "zero": 0.0, "pair": (1, 2), "x": np.ones(2), "gone": 1}
    b = {"n": float("nan"), "one": 1.0, "zero": -0.0, "pair": [1, 2], "x": np.ones(2)}
    assert [path for path, _, _ in differences(a, b)] == [("one",), ("zero",), ("pair",), ("gone",)]
