"""Small training runs, in real flax and optax."""

from functools import cache

import flax.linen as nn
import jax
import numpy as np
import optax
from flax import serialization, traverse_util
from flax.training import train_state

X = np.random.default_rng(0).normal(size=(4, 3)).astype("float32")
PARAMETERS = {"Dense_0.kernel", "Dense_0.bias", "BatchNorm_0.scale", "BatchNorm_0.bias"}
BUFFERS = {"BatchNorm_0.mean", "BatchNorm_0.var"}


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=False)(nn.Dense(3)(x))
        return nn.Dropout(0.25, deterministic=False)(x)


class State(train_state.TrainState):
    batch_stats: dict
    key: jax.Array


_init = jax.jit(Net().init)


def start(tx, seed=0):
    key = jax.random.PRNGKey(seed)
    return State.create(apply_fn=None, tx=tx, key=key, **_init(key, X))


@jax.jit
def _gradients(params, batch_stats, key):
    def loss(params):
        variables = {"params": params, "batch_stats": batch_stats}
        y, new = Net().apply(variables, X, rngs={"dropout": key}, mutable="batch_stats")
        return ((y - X) ** 2).mean(), new["batch_stats"]

    return jax.grad(loss, has_aux=True)(params)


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
