"""A run that is stopped and resumed is the run that never stopped."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import ckptfmt
import ckptfmt.jax
from ckptfmt.testing import assert_exact_resume
from tests.jax.runs import Model, X, bits, parameters, repeat, start, update

pytestmark = [
    pytest.mark.xdist_group("jax"),
    pytest.mark.filterwarnings("error::ckptfmt.CheckpointWarning"),
]

SCHEDULE = optax.linear_schedule(0.1, 0.01, 10)
LABELS = {"dense": {"w": "matrix", "b": "vector"}}
OPTIMIZERS = {
    "adamw": optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(SCHEDULE)),
    "plain sgd": optax.sgd(0.1),
    "adafactor": optax.adafactor(0.1, min_dim_size_to_factor=2, momentum=0.9),
    "MultiSteps": optax.MultiSteps(optax.adam(SCHEDULE), 2),
    "multi_transform": optax.multi_transform(
        {"matrix": optax.adam(0.1), "vector": optax.sgd(SCHEDULE, 0.9)}, LABELS
    ),
    "inject_hyperparams": optax.inject_hyperparams(optax.adamw)(SCHEDULE),
    "noise": optax.chain(optax.add_noise(0.1, 0.5, jax.random.key(1)), optax.lion(0.1)),
    "counts that differ": optax.chain(
        optax.conditionally_transform(optax.scale_by_adam(), lambda step: step % 2 == 0),
        optax.sgd(SCHEDULE),
    ),
    "flatten": optax.flatten(optax.adam(0.1)),
    "schedule-free": optax.contrib.schedule_free_adamw(0.1),
}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, "float32") for name in OPTIMIZERS),
        ("adamw", "bfloat16"),
        ("inject_hyperparams", "bfloat16"),
    ],
)
def test_plain_trees_resume_from_shapes_alone(tmp_path, name, dtype):
    tx = OPTIMIZERS[name]

    def begin():
        params = parameters(dtype=dtype)
        return params, tx.init(params), jax.random.PRNGKey(0)

    @jax.jit
    def step(run):
        params, opt_state, key = run
        key, now = jax.random.split(key)
        grads = jax.tree.map(lambda p: p * jax.random.uniform(now, dtype=p.dtype), params)
        updates, opt_state = tx.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, key

    stopped = repeat(step, begin(), 3)
    ckptfmt.jax.save(tmp_path / "run", *stopped[:2], step=3, rng=stopped[2])
    params, opt_state, key = jax.eval_shape(begin)
    restored = ckptfmt.jax.restore(tmp_path / "run", params, opt_state, rng=key)
    resumed = restored.model, restored.optimizer, restored.state["rng"]
    assert restored.step == 3
    assert jax.tree.structure(resumed) == jax.tree.structure(stopped)
    assert bits(resumed) == bits(stopped)
    assert bits(repeat(step, resumed, 3)) == bits(repeat(step, stopped, 3))


def test_a_train_state_with_batch_stats_and_dropout():
    tx = optax.MultiSteps(OPTIMIZERS["adamw"], 2)

    def train(until, resume_from, save_to):
        state = start(tx, seed=bool(resume_from) + 0)
        if resume_from:
            state = ckptfmt.jax.restore(resume_from, state).model
        ckptfmt.jax.save(save_to, repeat(update, state, until - int(state.step)))

    assert_exact_resume(train, steps=8, stop_at=3)


@nnx.jit
def nnx_step(model, optimizer):
    optimizer.update(model, nnx.grad(lambda model: ((model(X) - X) ** 2).mean())(model))


def test_nnx_resumes_from_shapes_alone_and_keeps_its_shared_layer(tmp_path):
    tx = optax.MultiSteps(OPTIMIZERS["inject_hyperparams"], 2)

    def build():
        model = Model(0)
        return model, nnx.Optimizer(model, tx, wrt=nnx.Param)

    whole = build()
    for _ in range(3):
        nnx_step(*whole)
    ckptfmt.jax.save(tmp_path / "run", *whole, step=100)
    restored = ckptfmt.jax.restore(tmp_path / "run", *nnx.eval_shape(build))
    resumed = restored.model, restored.optimizer
    assert restored.model.again is restored.model.layers[0]
    assert (restored.step, restored.state) == (100, {})
    for _ in range(3):
        nnx_step(*whole)
        nnx_step(*resumed)
    assert bits(resumed) == bits(whole)


def test_what_two_nnx_objects_share_stays_shared():
    def build(seed):
        model = Model(seed)
        return model, model.dropout.rngs

    (model, stream), (other, other_stream) = build(0), build(1)
    before = bits(other)
    restored = ckptfmt.jax.restore(
        ckptfmt.jax.capture(model, noise=stream), other, noise=other_stream
    )
    assert restored.state["noise"] is restored.model.dropout.rngs
    assert bits(restored.model) == bits(model)
    assert bits(other) == before


def test_nnx_metrics_and_rngs_by_keyword():
    def build(seed):
        return {"rngs": nnx.Rngs(seed), "metrics": nnx.MultiMetric(loss=nnx.metrics.Average())}

    used = build(0)
    used["rngs"].dropout()
    used["metrics"].update(values=3.0)
    restored = ckptfmt.jax.restore(ckptfmt.jax.capture(Model(0), **used), Model(1), **build(1))
    assert bits(restored.state) == bits(used)


def test_two_train_states_keep_their_own_steps():
    tx = OPTIMIZERS["adamw"]
    pair = {"generator": repeat(update, start(tx), 1), "critic": repeat(update, start(tx, 1), 3)}
    template = {name: start(tx, 2) for name in pair}
    assert bits(ckptfmt.jax.restore(ckptfmt.jax.capture(pair), template).model) == bits(pair)


def test_weak_types_come_back_as_they_were_saved():
    saved = {"w": jnp.full(2, 0.3), "v": jnp.ones(2, "float32"), "n": jnp.asarray(3)}
    template = {"w": jnp.ones(2, "float32"), "v": jnp.full(2, 0.0), "n": 0}
    restored = ckptfmt.jax.restore(ckptfmt.jax.capture(saved), template).model
    assert bits(restored) == bits(saved)
    assert (restored["w"] * jnp.ones(2, "bfloat16")).dtype == "bfloat16"


def test_keywords_and_generators_through_a_manager(tmp_path):
    params, data = parameters(), np.random.default_rng(0)
    keys = {"typed": jax.random.split(jax.random.key(1, impl="rbg")), "raw": jax.random.PRNGKey(2)}
    plain = {"history": [0.5, 0.25], "config": {1: ("a", None)}}
    with ckptfmt.Manager(tmp_path, background=True) as manager:
        ckptfmt.jax.save(
            manager,
            params,
            step=jnp.asarray(4),
            epoch=1,
            data=data,
            order=np.arange(3),
            **keys,
            **plain,
        )
        draws = data.random(), random.random(), np.random.random()
        restored = ckptfmt.jax.restore(manager, params, data=data, history=[])
    assert (data.random(), random.random(), np.random.random()) == draws
    assert (restored.step, restored.epoch) == (4, 1)
    assert bits({key: restored.state.pop(key) for key in keys}) == bits(keys)
    assert type(restored.state.pop("order")) is np.ndarray
    assert restored.state == plain
