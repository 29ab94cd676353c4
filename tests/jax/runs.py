"""Small training runs in real flax and optax, and a comparison that misses no bit."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.training import train_state

X = np.random.default_rng(0).normal(size=(4, 3)).astype("float32")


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
    key = jax.random.key(seed)
    return State.create(apply_fn=None, tx=tx, key=key, **_init(key, X))


def with_raw_key(state):
    return state.replace(key=jax.random.key_data(state.key))


def gradients(params, batch_stats, key):
    def loss(params):
        variables = {"params": params, "batch_stats": batch_stats}
        y, new = Net().apply(variables, X, rngs={"dropout": key}, mutable="batch_stats")
        return ((y - X) ** 2).mean(), new["batch_stats"]

    return jax.grad(loss, has_aux=True)(params)


@jax.jit
def update(state):
    key, now = jax.random.split(state.key)
    grads, stats = gradients(state.params, state.batch_stats, now)
    return state.apply_gradients(grads=grads, batch_stats=stats, key=key)


def repeat(step, state, times):
    for _ in range(times):
        state = step(state)
    return state


def parameters(seed=0, dtype="float32"):
    rng = np.random.default_rng(seed)
    w, b = (jnp.asarray(rng.normal(size=shape).astype("float32"), dtype) for shape in ((3, 3), 3))
    return {"dense": {"w": w, "b": b}}


class Model(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.layers = nnx.List([nnx.Linear(3, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs)])
        self.dropout = nnx.Dropout(0.25, rngs=rngs)
        self.again = self.layers[0]

    def __call__(self, x):
        return self.layers[0](self.dropout(self.layers[1](self.again(x))))


def bits(tree):
    def of(leaf):
        is_key = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        data = np.asarray(jax.random.key_data(leaf) if is_key else leaf)
        return str(jax.typeof(leaf)), data.tobytes()

    return {jax.tree_util.keystr(path): of(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}
