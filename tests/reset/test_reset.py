"""The pairing's policies, on small checkpoints."""

import io
from dataclasses import replace

import numpy as np
import pytest

import ckptfmt
from ckptfmt import Checkpoint, Group, Optimizer, RefusedError


def full(value, shape=(2,), dtype=np.float32):
    return np.full(shape, value, dtype)


def training(base, names="ab", step=5, lr=0.1, algorithm="lion"):
    """The nth weight is base + n, and its moment the negative of that."""
    values = {name: base + "abc".index(name) for name in names}
    optimizer = Optimizer(
        algorithm=algorithm,
        groups=[Group(list(names), {"lr": lr})],
        slots={name: {"m": full(-value), "step": step} for name, value in values.items()},
        roles={"m": "first_moment"},
        step=step,
    )
    weights = {name: full(value) for name, value in values.items()}
    return Checkpoint(
        weights=weights, optimizers={"main": optimizer}, step=step, state={"of": base}
    )


def plain(**values):
    return Checkpoint(weights={name: full(value) for name, value in values.items()})


def with_optimizer(checkpoint, **changes):
    optimizer = replace(checkpoint.optimizers["main"], **changes)
    return replace(checkpoint, optimizers={"main": optimizer})


def reset(target, source, **policy):
    ckptfmt.save(target, saved := io.BytesIO())
    report = ckptfmt.reset(saved, source, result := io.BytesIO(), **policy)
    return ckptfmt.load(result), report


def refusal(target, source, **policy):
    with pytest.raises(RefusedError) as caught:
        reset(target, source, **policy)
    return caught.value


def weights(checkpoint):
    return {name: tensor[0] for name, tensor in checkpoint.weights.items()}


def moments(checkpoint):
    return {name: slots["m"][0] for name, slots in checkpoint.optimizers["main"].slots.items()}


def names(items):
    return [item.name for item in items]


def test_carry_moves_slots_hyperparameters_and_counters_by_name_but_not_state():
    result, _ = reset(training(10, "ba"), training(20, step=9, lr=0.5))
    optimizer = result.optimizers["main"]
    assert (weights(result), moments(result)) == ({"a": 20, "b": 21}, {"a": -20, "b": -21})
    assert optimizer.groups == (Group(["b", "a"], {"lr": 0.5}),)
    assert (result.step, optimizer.step, optimizer.slots["a"]["step"]) == (9, 9, 9)
    assert result.state == {"of": 10}


def test_ignore_leaves_the_optimizer_and_warns():
    result, report = reset(training(10), training(20, step=9), optimizer="ignore")
    assert (weights(result)["a"], moments(result)["a"], result.step) == (20, -10, 5)
    assert "gathered for the old weights" in report.warnings[0]
    assert (
        names(report.ignored)
        == names(report.kept)
        == ["optimizers/main/a/m", "optimizers/main/b/m"]
    )


def test_fresh_is_each_roles_own_start():
    slots = {"m": full(3), "sum": full(3), "product": full(0.5, ()), "ema": full(3), "step": 5}
    roles = {
        "m": "first_moment",
        "sum": "squared_sum",
        "product": "momentum_product",
        "ema": "average",
    }
    groups = [Group("a", {"initial_accumulator_value": 0.25})]
    target = with_optimizer(training(10, "a"), slots={"a": slots}, roles=roles, groups=groups)
    result, _ = reset(target, plain(a=7), optimizer="fresh")
    started = {k: np.asarray(v).max() for k, v in result.optimizers["main"].slots["a"].items()}
    assert started == {"m": 0, "sum": 0.25, "product": 1, "ema": 7, "step": 0}
    assert result.step == 0


def test_fresh_refuses_a_slot_whose_start_it_doesnt_know():
    target = with_optimizer(training(10), roles={})
    assert "initial value of slot 'm'" in str(refusal(target, plain(a=1, b=2), optimizer="fresh"))


def test_a_refusal_lists_both_sides_with_roles_and_options():
    error = refusal(plain(a=1, z=2), training(20))
    assert [(item.name, item.role) for item in error.report.extra] == [
        ("b", "weight"),
        ("optimizers/main/a/m", "first moment"),
        ("optimizers/main/b/m", "first moment"),
    ]
    assert names(error.report.missing) == ["z"]
    for text in ("optimizers/main/b/m", 'optimizer="ignore"', 'extra="ignore"', 'missing="keep"'):
        assert text in str(error)
    assert "--" not in str(error)


def test_ignoring_the_optimizer_doesnt_excuse_a_weight():
    assert names(refusal(plain(a=1), training(20), optimizer="ignore").report.extra) == ["b"]


def test_a_grown_model_keeps_what_matches_and_reports_the_rest():
    result, report = reset(training(10, "abc"), training(20), missing="keep")
    assert moments(result) == {"a": -20, "b": -21, "c": -12}
    assert names(report.kept) == ["c", "optimizers/main/c/m"]


def test_weights_alone_dont_pass_for_a_training_checkpoint():
    assert "optimizers/main/a/m" in names(refusal(training(10), plain(a=1, b=2)).report.missing)
    unstepped = with_optimizer(training(10), slots={})
    assert names(refusal(unstepped, plain(a=1, b=2)).report.missing) == ["optimizers/main"]


def test_absent_state_is_carried_as_absent():
    source = with_optimizer(training(20), slots={"a": {"m": full(1), "step": 5}})
    assert moments(reset(training(10), source)[0]) == {"a": 1}


def test_counters_are_never_extra():
    source = with_optimizer(training(20, "a"), slots={"a": {"step": full(5, ())}})
    source = replace(source, weights={"a": full(1), "bn.num_batches_tracked": np.array(4)})
    result, report = reset(plain(a=0), source)
    assert (len(report.ignored), result.step) == (2, None)


def test_a_map_displaces_the_match_by_name():
    mapping = {"optimizers/main/a/m": "b"}
    assert names(
        refusal(plain(a=0, b=0), training(20), map=mapping, optimizer="ignore").report.extra
    ) == ["b"]
    result, _ = reset(plain(a=0, b=0), training(20), map=mapping, extra="ignore")
    assert weights(result) == {"a": 20, "b": -20}


def test_slots_follow_a_mapped_weight():
    result, _ = reset(training(10), training(20), map={"a": "b", "b": "a"})
    assert (weights(result), moments(result)) == ({"a": 21, "b": 20}, {"a": -21, "b": -20})


def test_a_tensor_can_be_mapped_into_a_slot_that_isnt_made_yet():
    target = with_optimizer(training(10, "a"), slots={})
    result, _ = reset(target, plain(a=1, velocity=2), map=["velocity=optimizers/main/a/m"])
    assert moments(result) == {"a": 2}


def test_one_source_in_two_places_doesnt_tie_them():
    result, _ = reset(plain(x=0, y=0), plain(**{"k=v": 3}), map=["k=v=x", "k=v=y"])
    assert (weights(result), result.aliases) == ({"x": 3, "y": 3}, {})


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        ({"alpah": "a"}, "source doesn't have; did you mean 'alpha'"),
        ({"alpha": "z"}, "target doesn't have"),
        ([("alpha", "a"), ("beta", "a")], "both 'alpha' and 'beta'"),
    ],
)
def test_a_wrong_map_is_named(mapping, message):
    assert message in str(refusal(plain(a=0), plain(alpha=1, beta=2), map=mapping))


def test_ties():
    tied = Checkpoint(weights=dict.fromkeys("ab", full(1)))
    result, _ = reset(tied, plain(b=4))
    assert (weights(result), result.aliases) == ({"a": 4, "b": 4}, {"b": "a"})
    assert weights(reset(plain(b=0), tied)[0]) == {"b": 1}
    assert weights(reset(tied, plain(a=4, b=4))[0]) == {"a": 4, "b": 4}
    assert "differ in the source" in str(refusal(tied, plain(a=4, b=5)))


@pytest.mark.parametrize("value", [full(1, (3,)), full(1, (1, 2)), full(1, dtype=np.float64)])
def test_no_option_excuses_a_mismatch(value):
    error = refusal(plain(a=0), Checkpoint(weights={"a": value}), extra="ignore", missing="keep")
    assert "'a' is float32[2] in the target" in str(error)


def test_setting_nothing_is_always_refused():
    assert "no weight" in str(refusal(plain(a=0), plain(b=1), extra="ignore", missing="keep"))


def test_what_cannot_be_carried():
    assert "is lion, not sgd" in str(refusal(training(10), training(20, algorithm="sgd")))
    split = with_optimizer(training(20), groups=[Group("a", {"lr": 1}), Group("b", {"lr": 2})])
    assert "different hyperparameters" in str(refusal(training(10), split))
    slots = {"#0": {"m": full(1)}, "#1": {"m": full(2)}}
    unbound = with_optimizer(training(20), slots=slots, groups=[Group(slots)], binding="unbound")
    assert 'assume={"order": ...}' in str(refusal(training(10), unbound))
    assert moments(reset(training(10), unbound.bind("ba"))[0]) == {"a": 2, "b": 1}


def test_a_dict_of_arrays_changes_in_place_or_not_at_all():
    a, b = full(1), full(2)
    with pytest.raises(RefusedError):
        ckptfmt.reset_weights({"a": a, "b": b}, training(20))
    assert (a[0], b[0]) == (1, 2)
    ckptfmt.reset_weights({"a": a, "b": b}, Checkpoint(weights={"a": b, "b": a}))
    assert (a[0], b[0]) == (2, 1)


def test_a_damaged_source_changes_nothing():
    ckptfmt.save(plain(a=5, b=6), saved := io.BytesIO())
    arrays = {"a": full(1), "b": full(2)}
    with pytest.raises(ckptfmt.InvalidFileError, match="'b'"):
        ckptfmt.reset_weights(arrays, io.BytesIO(saved.getvalue()[:-1] + b"\xff"))
    assert arrays["a"][0] == 1


@pytest.mark.parametrize(
    "suffix", ["ckptfmt", "pt", "onnx", "h5", "npz", "safetensors", "index.json"]
)
def test_any_file_that_we_write_is_a_target_and_gets_a_new_manifest(tmp_path, suffix):
    ckptfmt.save(training(10), path := tmp_path / f"run.{suffix}")
    ckptfmt.reset(path, training(20, step=9), path)
    assert ckptfmt.validate(path)
    assert (moments(ckptfmt.load(path))["b"], ckptfmt.load(path).step) == (-21, 9)
