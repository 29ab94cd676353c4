"""Templates, policies and refusals."""

import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import ckptfmt
from ckptfmt.jax import capture, restore, save
from ckptfmt.rules import Move
from tests.jax.runs import bits, parameters

pytestmark = [
    pytest.mark.xdist_group("jax"),
    pytest.mark.filterwarnings("error::ckptfmt.CheckpointWarning"),
]

ADAM = optax.inject_hyperparams(optax.adam)
NAMED = {"algorithm": "adam"}


def trained(tx):
    params = parameters()
    return params, tx.update(params, tx.init(params), params)[1]


def template(tx):
    return parameters(1), tx.init(parameters(1))


def test_the_three_policies_for_the_optimizer():
    params, opt_state = trained(ADAM(0.1))
    saved, used = capture(params, opt_state), trained(ADAM(0.5))[1]
    with pytest.warns(ckptfmt.CheckpointWarning, match="learning_rate was 0.1 and is 0.5 here"):
        assert bits(restore(saved, params, used).optimizer) == bits(opt_state)
    with pytest.warns(ckptfmt.CheckpointWarning, match="keeps slots"):
        assert bits(restore(saved, params, used, optimizer="ignore").optimizer) == bits(used)
    fresh = restore(saved, parameters(1), used, optimizer="fresh", assume=NAMED)
    assert bits((fresh.model, fresh.optimizer)) == bits((params, ADAM(0.5).init(params)))
    with pytest.raises(ckptfmt.RefusedError, match="no place"):
        restore(saved, params)
    assert bits(restore(saved, parameters(1), optimizer="ignore").model) == bits(params)


def test_hyperparameters_can_be_kept():
    params, opt_state = trained(ADAM(0.1))
    new = restore(
        capture(params, opt_state), *template(ADAM(0.5)), hyperparameters="keep"
    ).optimizer
    assert new.hyperparams["learning_rate"] == 0.5
    assert bits(new.inner_state) == bits(opt_state.inner_state)


def test_what_a_template_of_shapes_keeps_is_never_made_up():
    saved, shapes = capture(*trained(ADAM(0.1))), jax.eval_shape(lambda: template(ADAM(0.5)))
    with pytest.warns(ckptfmt.CheckpointWarning, match="hyperparams/b1.*without values"):
        new = restore(saved, *shapes, hyperparameters="keep", assume={"learning_rate": 0.5})
    assert new.optimizer.hyperparams["learning_rate"] == 0.5
    assert isinstance(new.optimizer.hyperparams["b1"], jax.ShapeDtypeStruct)
    wider = shapes[0] | {"head": jax.ShapeDtypeStruct((2,), "float32")}
    with pytest.warns(ckptfmt.CheckpointWarning, match="params/head.*without values"):
        new = restore(saved, wider, optimizer="ignore", missing="keep")
    assert new.model["head"] is wider["head"]


def test_rules_take_the_slots_along():
    tx = optax.adam(0.1)
    params, opt_state = trained(tx)
    renamed = {"fc": parameters(1)["dense"]}
    rules = [Move("dense.*", "fc.*")]
    new = restore(capture(params, opt_state), renamed, tx.init(renamed), rules=rules)
    assert bits(new.optimizer[0].nu["fc"]) == bits(opt_state[0].nu["dense"])
    assert new.optimizer[0].count == 1


@pytest.mark.parametrize(("saved", "given"), [(NAMED, None), (None, NAMED | {"b1": 0.9})])
def test_the_algorithm_may_be_named_on_one_side_only(saved, given):
    params, opt_state = trained(optax.adam(0.1))
    new = restore(
        capture(params, opt_state, assume=saved), *template(optax.adam(0.1)), assume=given
    )
    assert bits(new.optimizer) == bits(opt_state)


@pytest.mark.parametrize(
    ("tx", "assume", "message"),
    [
        (optax.sgd(0.1, 0.9), None, "trace"),
        (optax.adamax(0.1), {"algorithm": "adamax"}, "adamax"),
        (ADAM(0.1), None, "learning_rate"),
    ],
)
def test_another_optimizer_is_refused(tx, assume, message):
    with pytest.raises(ckptfmt.RefusedError, match=message):
        restore(capture(*trained(optax.adam(0.1)), assume=NAMED), *template(tx), assume=assume)


@pytest.mark.parametrize(
    ("saved", "wanted", "message"),
    [
        ({}, jax.random.key(0), "state/rng"),
        ({"rng": "seed"}, jax.random.key(0), "but a str"),
        ({"rng": np.zeros(4, "uint32")}, jax.random.key(0), r"uint32\[4\]"),
        ({"rng": jax.random.key(0, impl="rbg")}, jax.random.key(0, impl="unsafe_rbg"), "key rbg"),
        ({"rng": np.zeros(2, "float64")}, jnp.zeros(2), "jax_enable_x64"),
        ({"rng": 0.5}, jnp.asarray(0), "int32 .* can't hold the source's 0.5"),
        ({"rng": 2**40}, jnp.asarray(0), "can't hold"),
        ({"rng": np.int64(2**40 + 1)}, jnp.asarray(0), "can't hold"),
        ({"rng": 1e300}, jnp.asarray(0.0), "can't hold"),
        ({"rng": 1j}, jnp.asarray(0.0), "can't hold"),
    ],
)
def test_state_that_does_not_fit_is_refused(saved, wanted, message):
    with pytest.raises(ckptfmt.RefusedError, match=message):
        restore(capture(parameters(), **saved), parameters(), rng=wanted)


def test_plain_state_takes_the_templates_dtype():
    state = {"loss": 0.1, "best": float("inf"), "seen": 3.0, "rng": np.array([0, 5], "uint32")}
    saved = ckptfmt.Checkpoint(weights={"w": np.ones(2, "float32")}, state=state)
    zero = jnp.zeros((), "float32")
    like = {"loss": zero, "best": zero, "seen": jnp.zeros((), "int32"), "rng": jax.random.key(0)}
    expected = {"loss": zero + 0.1, "best": zero + jnp.inf, "seen": like["seen"] + 3}
    new = restore(saved, {"w": jnp.zeros(2)}, **like).state
    assert bits(new) == bits(expected | {"rng": jax.random.key(5)})


def test_a_step_is_not_wrapped_around():
    saved = capture({"params": parameters(), "step": 3 * 10**9})
    with pytest.raises(ckptfmt.RefusedError, match="'step' is int32.*3000000000"):
        restore(saved, {"params": parameters(), "step": jnp.asarray(0)})


def test_a_changed_hyperparameter_is_put_back_only_with_a_warning():
    schedule = optax.linear_schedule(0.1, 0.01, 10)
    params, state = trained(ADAM(schedule))
    saved = capture(params, ADAM(schedule).update(params, state, params)[1])
    restore(saved, *template(ADAM(schedule)))
    restore(saved, *jax.eval_shape(lambda: template(ADAM(schedule, b1=0.5))))
    restore(saved, *template(ADAM(schedule, b1=0.5)), hyperparameters="restore")
    with pytest.warns(ckptfmt.CheckpointWarning, match="settings: b1 was 0.9 and is 0.5 here"):
        restored = restore(saved, *template(ADAM(schedule, b1=0.5)))
    assert restored.optimizer.hyperparams["b1"] == np.float32(0.9)


def test_a_hyperparameter_is_not_cut_to_an_integer():
    adamw = optax.inject_hyperparams(optax.adamw)
    saved = capture(*trained(adamw(0.1, weight_decay=0.25)))
    with pytest.raises(ckptfmt.RefusedError, match="0.25 doesn't fit the int32"):
        restore(saved, *template(adamw(0.1, weight_decay=0)))


def test_typed_and_raw_keys_take_each_others_place():
    typed, raw = jax.random.key(5), jax.random.PRNGKey(5)
    saved = capture(parameters(), a=typed, b=raw)
    state = restore(saved, parameters(), a=jax.random.PRNGKey(0), b=jax.random.key(0)).state
    assert bits(state) == bits({"a": raw, "b": typed})


def test_a_refusal_leaves_the_generators_alone():
    saved = capture(parameters(), first=np.random.default_rng(0), second=3)
    first, second = np.random.default_rng(1), np.random.default_rng(2)
    with pytest.raises(ckptfmt.RefusedError, match="suit second"):
        restore(saved, parameters(), first=first, second=second)
    assert first.random() == np.random.default_rng(1).random()


def test_state_that_a_keyword_has_no_place_for_is_pointed_out():
    saved = capture(parameters(), stats={"a": jnp.ones(2), "b": jnp.ones(2)})
    with pytest.warns(ckptfmt.CheckpointWarning, match="more was saved"):
        restore(saved, parameters(), stats={"a": jnp.zeros(2)})


def test_a_donated_array_is_a_template_but_cannot_be_saved(tmp_path):
    params = parameters()
    saved = capture(params)
    params["dense"]["w"].delete()
    assert bits(restore(saved, params).model) == bits(parameters())
    with pytest.raises(ckptfmt.UsageError, match="params/dense/w.*no values"):
        save(tmp_path / "run", params)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"optimizer": optax.sgd(0.1)}, "optimizer's state"),
        ({"params": 1}, "already has"),
        ({"step": 1.5}, "integer"),
        ({"step": 4}, "own is 3"),
        ({"assume": {"algorithm": "adam"}}, "doesn't apply"),
    ],
)
def test_wrong_usage(arguments, message):
    with pytest.raises(ckptfmt.UsageError, match=message):
        capture({"params": parameters(), "step": 3}, **arguments)


def test_an_object_of_an_older_nnx_is_refused_with_the_release_to_install(monkeypatch):
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    older = SimpleNamespace(Object=nnx.Module, VariableState=nnx.Variable, Variable=nnx.Variable)
    monkeypatch.setitem(sys.modules, "flax.nnx", older)
    with pytest.raises(ckptfmt.UnsupportedError, match="flax 0.12"):
        ckptfmt.jax.capture(model)
    assert list(ckptfmt.jax.capture({"w": jnp.ones(2)}).weights) == ["w"]
