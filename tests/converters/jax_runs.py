"""Training runs as flax and Orbax store them."""

from functools import cache

import jax
import numpy as np
import optax
from flax import serialization, traverse_util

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
