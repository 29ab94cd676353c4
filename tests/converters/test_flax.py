"""flax files, which real flax writes and reads."""

import contextlib
import io
import pickle
from argparse import Namespace
from dataclasses import replace

import jax
import jax.numpy as jnp
import msgpack
import numpy as np
import optax
import pytest
from flax import nnx, serialization

import ckptfmt
from ckptfmt import Checkpoint, CheckpointError, Group, Optimizer, RefusedError, UsageError
from ckptfmt.converters import Source, flax
from tests.converters.helpers import assert_same_array, read_all
from tests.converters.jax_runs import (
    BUFFERS,
    PARAMETERS,
    adamw,
    assert_same_tree,
    by_name,
    start,
    train,
    written,
)

pytestmark = pytest.mark.xdist_group("jax")

W = np.arange(6, dtype="float32").reshape(2, 3)
MOMENTS = {"mu": "first_moment", "nu": None}
BRANCHES = {"Dense_0": "a", "BatchNorm_0": "b"}

# The optimizer, its step after three batches, and the dense kernel's slots with their roles.
CHAINS = {
    "adamw": (adamw(), 3, MOMENTS),
    "sgd": (optax.sgd(0.1), None, {}),
    "two traces": (
        optax.chain(optax.trace(0.5), optax.sgd(0.1, 0.9)),
        None,
        {"0/trace": "momentum", "1/0/trace": "momentum"},
    ),
    "rmsprop": (
        optax.rmsprop(0.1, centered=True, momentum=0.5),
        None,
        {"mu": "first_moment", "nu": "second_moment", "trace": "momentum"},
    ),
    "adafactor": (
        optax.adafactor(0.1, min_dim_size_to_factor=2),
        3,
        dict.fromkeys(["v_row", "v_col", "v"]),
    ),
    "rprop": (optax.rprop(0.1), None, dict.fromkeys(["step_sizes", "prev_updates"])),
    "sm3": (optax.sm3(0.1), None, {"nu": None}),
    "masked": (optax.masked(optax.adam(0.1), {"Dense_0": True, "BatchNorm_0": False}), 3, MOMENTS),
    "branches": (
        optax.multi_transform({"a": optax.adam(0.1), "b": optax.sgd(0.1, 0.9)}, BRANCHES),
        3,
        MOMENTS,
    ),
    "accumulating": (optax.MultiSteps(adamw(), 2), 1, {**MOMENTS, "acc_grads": "gradient"}),
    "injected": (
        optax.inject_hyperparams(optax.adam)(optax.linear_schedule(0.1, 0.01, 10)),
        3,
        MOMENTS,
    ),
    "finite": (optax.apply_if_finite(optax.adam(0.1, mu_dtype="bfloat16"), 2), 3, MOMENTS),
}


def round_trip(path):
    ckptfmt.convert(path, path.with_name("native.ckptfmt"), fsync=False)
    ckptfmt.convert(path.with_name("native.ckptfmt"), path.with_name("back.msgpack"), fsync=False)
    return path.with_name("back.msgpack").read_bytes()


def loaded(tree, folder, **options):
    """What we make of a tree, which must come back byte for byte."""
    path = written(tree, folder / "tree.ckpt")
    assert round_trip(path) == path.read_bytes()
    return ckptfmt.load(io.BytesIO(path.read_bytes()), **options)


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
    ours, theirs = (
        train(serialization.from_bytes(start(tx, seed=1), (tmp_path / name).read_bytes()), 2)
        for name in ("back.msgpack", "tree.ckpt")
    )
    assert_same_tree(ours, theirs)
    assert_same_tree(ours, train(state, 2))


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
        own = loaded(start(adamw()), tmp_path, assume={"algorithm": algorithm}).optimizers["main"]
        assert (own.algorithm, own.roles["nu"]) == (algorithm, role)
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


PARAMS = {"fc": {"w": W}}
ADAM = optax.adam(0.1).init(PARAMS)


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
    assert {name: list(own.slots) for name, own in checkpoint.optimizers.items()} == owners


def test_slots_that_were_bound_later_go_back_to_their_place(tmp_path):
    checkpoint = loaded({"a": PARAMS, "b": PARAMS, "opt": ADAM}, tmp_path)
    ckptfmt.save(checkpoint.bind(["b.fc.w"]), tmp_path / "bound.mpk")
    assert (tmp_path / "bound.mpk").read_bytes() == (tmp_path / "tree.ckpt").read_bytes()


def test_nnx_as_pure_dicts(tmp_path):
    model = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
    parts = {"model": model, "optimizer": nnx.Optimizer(model, adamw(), wrt=nnx.Param)}
    checkpoint = loaded({k: nnx.to_pure_dict(nnx.state(v)) for k, v in parts.items()}, tmp_path)
    assert set(checkpoint.weights) == set(checkpoint.optimizers["main"].slots) == {"kernel", "bias"}
    assert checkpoint.step == 0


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


@pytest.mark.parametrize("chain", ["adamw", "accumulating", "injected"])
def test_a_reset_keeps_the_structure(tmp_path, chain):
    tx = CHAINS[chain][0]
    old, new = train(start(tx, seed=1), 5), train(start(tx), 3)
    files = written(old, tmp_path / "old"), written(new, tmp_path / "new"), tmp_path / "out"
    ckptfmt.reset(*files)
    result = serialization.from_bytes(old, files[2].read_bytes())
    assert_same_tree(result, new.replace(key=old.key))
    ckptfmt.reset(*files, optimizer="fresh", assume={"algorithm": "adam"})
    result = serialization.from_bytes(old, files[2].read_bytes())
    assert_same_tree(result.params, new.params)
    # The injected rate is recomputed from the count before it is used.
    fresh = new.replace(opt_state=tx.init(new.params), key=old.key, step=result.step)
    assert_same_tree(train(result, 2), train(fresh, 2))


def test_a_file_of_variables_takes_the_weights_of_a_train_state(tmp_path):
    old, new = start(adamw(), seed=1), train(start(adamw()), 1)
    target = written({"params": old.params, "batch_stats": old.batch_stats}, tmp_path / "old")
    ckptfmt.reset(target, written(new, tmp_path / "new"), tmp_path / "out", optimizer="ignore")
    result = serialization.msgpack_restore((tmp_path / "out").read_bytes())
    assert_same_tree(result, {"params": new.params, "batch_stats": new.batch_stats})


def test_another_checkpoint_gets_a_nested_tree(tmp_path):
    group = Group(["fc.weight"], {"lr": 0.1})
    optimizer = Optimizer(algorithm="sgd", groups=[group], step=4, slots={"fc.weight": {"m": -W}})
    checkpoint = Checkpoint(
        weights={"fc.weight": W, "bn/mean": W + 1},
        kinds={"bn/mean": "buffer"},
        optimizers={"main": optimizer},
        step=4,
        state={"args": Namespace(), "size": (2, 3)},
    )
    ckptfmt.save(checkpoint, tmp_path / "run")
    with pytest.raises(
        RefusedError, match="(?s)algorithm of optimizer 'main': sgd.*'lr'.*args, a Namespace"
    ):
        ckptfmt.convert(tmp_path / "run", tmp_path / "out.msgpack")
    ckptfmt.convert(tmp_path / "run", tmp_path / "out.msgpack", allow_loss=True)
    expected = {
        "step": 4,
        "params": {"fc": {"weight": W}},
        "batch_stats": {"bn": {"mean": W + 1}},
        "opt_state": {"count": np.int32(4), "m": {"fc": {"weight": -W}}},
        "args": None,
        "size": (2, 3),
    }
    tree = serialization.msgpack_restore((tmp_path / "out.msgpack").read_bytes())
    assert_same_tree(tree, expected)
    assert list(read_all(tmp_path / "out.msgpack").optimizers["main"].slots) == ["fc.weight"]


@pytest.mark.parametrize("names", [("a", "a.b"), ("a.b", "a/b")])
def test_names_that_would_collide_stay_flat(tmp_path, names):
    weights = {names[0]: W, names[1]: -W}
    ckptfmt.save(Checkpoint(weights=weights), tmp_path / "out.mpk")
    assert_same_tree(serialization.msgpack_restore((tmp_path / "out.mpk").read_bytes()), weights)


@pytest.mark.parametrize(
    ("change", "lost"),
    [
        ({"epoch": 2}, "epoch 2"),
        ({"step": 2}, "step 2"),
        ({"state": {"note": "x"}}, "state/note"),
        ({"weights": {"renamed": W}}, "structure of the optax chain"),
    ],
)
def test_what_the_old_tree_has_no_place_for_is_refused(tmp_path, change, lost):
    checkpoint = loaded({"params": PARAMS, "opt_state": ADAM}, tmp_path)
    with pytest.raises(RefusedError, match=lost):
        ckptfmt.save(replace(checkpoint, **change), tmp_path / "out.mpk")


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
