"""Trees and training runs as flax and Orbax store them."""

import io
from functools import cache

import jax
import numpy as np
import optax
from flax import serialization, traverse_util

import ckptfmt
from tests.jax import runs
from tests.jax.runs import State

PARAMETERS = {"Dense_0.kernel", "Dense_0.bias", "BatchNorm_0.scale", "BatchNorm_0.bias"}
BUFFERS = {"BatchNorm_0.mean", "BatchNorm_0.var"}


def start(tx, seed=0):
    """With a raw key, since flax can't serialize a typed one."""
    return runs.with_raw_key(runs.start(tx, seed))


_gradients = jax.jit(runs.gradients)
_apply = jax.jit(State.apply_gradients)


def train(state, steps):
    # Without weak types, the update is compiled only once.
    state = jax.tree.map(lambda leaf: np.asarray(jax.numpy.asarray(leaf)), state)
    for _ in range(steps):
        key, now = jax.random.split(state.key)
        grads, stats = _gradients(state.params, state.batch_stats, now)
        state = _apply(state, grads=grads, batch_stats=stats, key=key)
    return state


@cache
def adamw():
    return optax.chain(
        optax.clip_by_global_norm(1.0), optax.adamw(optax.linear_schedule(0.1, 0.01, 10))
    )


def written(tree, path):
    path.write_bytes(serialization.to_bytes(tree))
    return path


def by_name(tree):
    return traverse_util.flatten_dict(tree, sep=".")


def assert_same_tree(actual, expected):
    def bits(tree):
        leaves, structure = jax.tree.flatten(serialization.to_state_dict(tree))
        return structure, [(a.dtype, a.shape, a.tobytes()) for a in map(np.asarray, leaves)]

    assert bits(actual) == bits(expected)


W = np.arange(6, dtype="float32").reshape(2, 3)
PARAMS = {"fc": {"w": W}}
ADAM = optax.adam(0.1).init(PARAMS)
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
