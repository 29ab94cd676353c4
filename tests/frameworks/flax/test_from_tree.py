"""What is found in the trees of real flax and optax."""

import numpy as np
import optax
import pytest
from flax import nnx, serialization

import ckptfmt
from ckptfmt import UsageError
from tests.converters.helpers import assert_same_array
from tests.frameworks.flax.trees import (
    ADAM,
    BRANCHES,
    BUFFERS,
    CHAINS,
    PARAMETERS,
    PARAMS,
    W,
    adamw,
    assert_same_tree,
    by_name,
    loaded,
    start,
    train,
)

pytestmark = pytest.mark.xdist_group("jax")


@pytest.mark.parametrize("chain", CHAINS)
def test_a_run_resumes_bit_for_bit_after_a_round_trip(tmp_path, chain):
    tx, step, roles = CHAINS[chain]
    state = train(start(tx), 3)
    checkpoint = loaded(state, tmp_path)
    optimizer = checkpoint.optimizers["main"]
    assert checkpoint.kinds == {
        **dict.fromkeys(PARAMETERS, "parameter"),
        **dict.fromkeys(BUFFERS, "buffer"),
    }
    assert (checkpoint.step, list(checkpoint.state)) == (3, ["key"])
    assert (optimizer.step, optimizer.algorithm, optimizer.binding) == (step, None, "recorded")
    assert {s: optimizer.roles.get(s) for s in optimizer.slots.get("Dense_0.kernel", {})} == roles
    from_round_trip, from_original = (
        train(serialization.from_bytes(start(tx, seed=1), (tmp_path / name).read_bytes()), 2)
        for name in ("back.msgpack", "tree.ckpt")
    )
    assert_same_tree(from_round_trip, from_original)
    assert_same_tree(from_round_trip, train(state, 2))


def test_each_slot_goes_to_its_own_weight(tmp_path):
    state = train(start(adamw()), 2)
    checkpoint = loaded(state, tmp_path)
    for name, weight in by_name(state.params).items():
        assert_same_array(checkpoint.weights[name], weight)
        for slot, value in checkpoint.optimizers["main"].slots[name].items():
            assert_same_array(value, by_name(getattr(state.opt_state[1][0], slot))[name])


def test_branches_are_groups_with_their_own_hyperparameters(tmp_path):
    inner = {
        "a": optax.inject_hyperparams(optax.adam)(0.5),
        "b": optax.inject_hyperparams(optax.sgd)(0.25, 0.5),
    }
    groups = (
        loaded(start(optax.multi_transform(inner, BRANCHES)), tmp_path).optimizers["main"].groups
    )
    rates = {name: g.hyperparameters["learning_rate"] for g in groups for name in g.parameters}
    assert rates == {name: 0.5 if "Dense" in name else 0.25 for name in PARAMETERS}


def test_the_algorithm_is_assumed_and_checked(tmp_path):
    for algorithm, role in [("adamw", "second_moment"), ("adamax", "infinity_norm")]:
        checkpoint = loaded(start(adamw()), tmp_path, assume={"algorithm": algorithm})
        optimizer = checkpoint.optimizers["main"]
        assert (optimizer.algorithm, optimizer.roles["nu"]) == (algorithm, role)
    for algorithm in ("sgd", "adagrad", "adma"):
        with pytest.raises(UsageError):
            ckptfmt.load(tmp_path / "tree.ckpt", assume={"algorithm": algorithm})


def test_models_of_one_shape_keep_their_own_optimizers(tmp_path):
    tree = {"generator": train(start(adamw()), 2), "critic": train(start(adamw()), 1), "n": "gan"}
    checkpoint = loaded(tree, tmp_path)
    assert checkpoint.step is None
    for name, step in [("generator", 2), ("critic", 1)]:
        optimizer = checkpoint.optimizers[name]
        assert (optimizer.step, set(optimizer.slots)) == (step, {f"{name}.{p}" for p in PARAMETERS})


@pytest.mark.parametrize(
    ("tree", "weights", "owners"),
    [
        (W, ["array"], {}),
        ({"model": PARAMS, "lm_head": {"w": W}}, ["model.fc.w", "lm_head.w"], {}),
        ({"state": {"w": W, "step": np.array(2)}}, ["state.w"], {}),
        ({"target": PARAMS, "state": {"param_states": {"fc": {"w": {"m": W}}}}}, ["fc.w"], {}),
        ({"0": {"mu": W, "nu": W}}, ["0.mu", "0.nu"], {}),
        ({"params": PARAMS, "batch_stats": PARAMS}, ["fc.w", "batch_stats.fc.w"], {}),
        ({"params": {"params": PARAMS}, "losses": W}, ["fc.w"], {}),
        ((PARAMS, ADAM), ["fc.w"], {"main": ["fc.w"]}),
        (ADAM, [], {"main": ["fc.w"]}),
        ({"params": W, "opt_state": optax.adam(0.1).init(W)}, ["params"], {"main": ["params"]}),
        ({"a": PARAMS, "b": PARAMS, "opt": ADAM}, ["a.fc.w", "b.fc.w"], {"main": ["#0"]}),
        (
            {"params": PARAMS, "ema_params": PARAMS, "target_params": PARAMS, "opt_state": ADAM},
            ["fc.w", "target_params.fc.w"],
            {"main": ["fc.w"], "ema_params": ["fc.w"]},
        ),
        (
            {"pi_params": PARAMS, "q_params": PARAMS, "opt_state": {"q": ADAM, "pi": ADAM}},
            ["pi_params.fc.w", "q_params.fc.w"],
            {"q": ["q_params.fc.w"], "pi": ["pi_params.fc.w"]},
        ),
    ],
)
def test_trees_that_are_no_train_state(tmp_path, tree, weights, owners):
    checkpoint = loaded(tree, tmp_path)
    assert list(checkpoint.weights) == weights
    assert {name: list(o.slots) for name, o in checkpoint.optimizers.items()} == owners


def test_nnx_as_pure_dicts(tmp_path):
    model = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
    parts = {"model": model, "optimizer": nnx.Optimizer(model, adamw(), wrt=nnx.Param)}
    checkpoint = loaded({k: nnx.to_pure_dict(nnx.state(v)) for k, v in parts.items()}, tmp_path)
    assert set(checkpoint.weights) == set(checkpoint.optimizers["main"].slots) == {"kernel", "bias"}
    assert checkpoint.step == 0
