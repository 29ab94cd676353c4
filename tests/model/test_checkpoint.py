import copy
import dataclasses
import pickle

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
    listed = entries(Checkpoint(weights=weights, optimizers={"main": optimizer}))
    assert (listed[-1].name, listed[-1].part) == (f"{name}~3", "slot")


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


def trained(**changes):
    optimizer = Optimizer(
        algorithm="adam",
        variant={"framework": "torch"},
        groups=[Group(["w"], {"lr": 0.1})],
        slots={"w": {"m": np.ones(2), "v": np.full(2, 2.0)}},
        roles={"m": "first_moment", "v": "second_moment"},
        shared={"scale": 2},
    )
    tied = np.arange(2.0)
    return Checkpoint(
        weights={"w": tied, "twin": tied},
        optimizers={"main": dataclasses.replace(optimizer, **changes)},
        state={"losses": [1.0]},
    )


def mappings_of(checkpoint):
    optimizer = checkpoint.optimizers["main"]
    return [
        *(checkpoint.weights, checkpoint.kinds, checkpoint.optimizers, checkpoint.state),
        *(optimizer.variant, optimizer.slots, optimizer.slots["w"], optimizer.roles),
        *(optimizer.shared, optimizer.groups[0].hyperparameters),
    ]


def pickled(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("duplicate", [dataclasses.replace, copy.copy, copy.deepcopy, pickled])
def test_no_mapping_can_be_changed(duplicate):
    changes = {"__setitem__": ("a", 1), "__delitem__": ("a",), "__ior__": ({"a": 1},)}
    changes |= {"pop": ("a",), "setdefault": ("a", 1), "update": ({},), "clear": (), "popitem": ()}
    for mapping in mappings_of(duplicate(trained())):
        for method, arguments in changes.items():
            with pytest.raises(TypeError, match="immutable"):
                getattr(mapping, method)(*arguments)


@pytest.mark.parametrize("duplicate", [dict, copy.copy, copy.deepcopy, pickled])
def test_a_copy_of_the_state_is_an_ordinary_dict(duplicate):
    state = duplicate(trained().state)
    assert (type(state), state) == (dict, {"losses": [1.0]})


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_deep_copy_keeps_ties_and_outlives_the_file(tmp_path, duplicate):
    ckptfmt.save(trained(), path := tmp_path / "a.ckptfmt")
    with ckptfmt.load(path) as loaded:
        duplicate(loaded).close()
        twin = duplicate(loaded)
    assert twin.aliases == {"twin": "w"}
    assert ckptfmt.diff(twin, trained()).equal


def test_a_deep_copy_keeps_the_values_that_the_arrays_had():
    array = np.zeros(2)
    twin = copy.deepcopy(Checkpoint(weights={"w": array}))
    array += 1
    assert twin.weights["w"].numpy().tolist() == [0, 0]


@pytest.mark.parametrize("suffix", ["ckptfmt", "pt", "safetensors", "npz"])
@pytest.mark.parametrize(
    ("intruder", "message"), [(len, "state/losses/1 is a builtins"), (cyclic(), "contains itself")]
)
def test_what_was_slipped_into_a_nested_container_is_named(tmp_path, suffix, intruder, message):
    checkpoint = trained()
    checkpoint.state["losses"].append(intruder)
    with pytest.raises(ckptfmt.UsageError, match=message):
        ckptfmt.save(checkpoint, tmp_path / f"a.{suffix}")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "derive", [lambda c: dataclasses.replace(c, step=3), lambda c: c.bind(["w"]), copy.copy]
)
def test_closing_a_derived_checkpoint_closes_the_file(tmp_path, derive):
    ckptfmt.save(trained(), path := tmp_path / "a.ckptfmt")
    with derive(ckptfmt.load(path)) as derived:
        assert derived.weights["w"].numpy().tolist() == [0, 1]
    with pytest.raises(ckptfmt.CheckpointError, match="closed"):
        derived.weights["w"].numpy()


def test_no_function_closes_the_checkpoint_that_it_is_given(tmp_path):
    ckptfmt.save(trained(), path := tmp_path / "a.ckptfmt")
    with ckptfmt.load(path) as loaded:
        ckptfmt.save(loaded, tmp_path / "b.ckptfmt")
        ckptfmt.validate(loaded)
        ckptfmt.diff(loaded, path)
        ckptfmt.reset(path, loaded, tmp_path / "c.ckptfmt")
        assert loaded.weights["w"].numpy().tolist() == [0, 1]


@pytest.mark.parametrize(
    ("changes", "place"),
    [
        ({"roles": {"m": "second_moment", "v": "first_moment"}}, "roles/m"),
        ({"variant": {"framework": "keras"}}, "variant/framework"),
        ({"variant": {"framework": "torch", "epsilon": "inside the root"}}, "variant/epsilon"),
        ({"variant": {"framework": "torch", "lookahead": 5}}, "variant/lookahead"),
    ],
)
def test_what_slots_mean_is_part_of_the_contents(changes, place):
    report = ckptfmt.diff(trained(), trained(**changes))
    assert not report.equal
    assert report.values[0].name == f"optimizers/main/{place}"


def test_how_a_file_held_an_optimizer_is_no_part_of_the_contents():
    roles = {"m": "first_moment", "v": "second_moment", "unused": "momentum"}
    variant = {"framework": "torch", "fixed_slots": True, "weight_decay": "unknown"}
    assert ckptfmt.diff(trained(), trained(roles=roles, variant=variant)).equal
