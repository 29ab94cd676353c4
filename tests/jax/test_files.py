"""A live tree and its files are one checkpoint."""

from dataclasses import replace

import jax
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization

import ckptfmt
from ckptfmt.jax import capture, restore, save
from ckptfmt.testing import assert_same
from tests.jax.runs import Model, bits, parameters, repeat, start, update, with_raw_key

pytestmark = [
    pytest.mark.xdist_group("jax"),
    pytest.mark.filterwarnings("error::ckptfmt.CheckpointWarning"),
]

TX = optax.adamw(0.1, nesterov=True)
ASSUME = {"algorithm": "adamw", "learning_rate": 0.1, "nesterov": True}


@pytest.fixture(scope="module")
def state():
    return repeat(update, start(TX), 2)


def test_a_live_tree_is_read_and_written_as_its_flax_file(tmp_path, state):
    path, state = tmp_path / "flax.msgpack", with_raw_key(state)
    path.write_bytes(serialization.to_bytes(state))
    live = capture(state, assume=ASSUME, global_rng=False)
    with ckptfmt.load(path, assume={key: str(value) for key, value in ASSUME.items()}) as file:
        assert_same(file, live)
        assert file.kinds == live.kinds
        actual, expected = live.optimizers["main"], file.optimizers["main"]
        assert (actual.roles, actual.variant) == (expected.roles, expected.variant)
    assert actual.groups[0].hyperparameters == {"learning_rate": 0.1, "nesterov": True}
    save(tmp_path / "ours.msgpack", state, assume=ASSUME, global_rng=False)
    assert (tmp_path / "ours.msgpack").read_bytes() == path.read_bytes()


def test_a_run_is_saved_in_shards(tmp_path, state):
    save(tmp_path / "run", state, max_shard_size=32)
    assert len(list((tmp_path / "run").iterdir())) > 2
    assert bits(restore(tmp_path / "run", start(TX, 1)).model) == bits(state)


def test_a_flax_file_restores_from_under_another_key(tmp_path, state):
    path = tmp_path / "flax.msgpack"
    path.write_bytes(serialization.to_bytes({"state": with_raw_key(state), "seed": 7}))
    restored = restore(path, jax.eval_shape(lambda: start(TX)), assume=ASSUME)
    assert bits(restored.model) == bits(state)
    assert restored.state == {"seed": 7}


def test_a_train_state_restores_as_separate_trees(state):
    new = start(TX, 1)
    restored = restore(capture(state), new.params, new.opt_state, batch_stats=new.batch_stats)
    expected = state.params, state.opt_state, {"batch_stats": state.batch_stats, "key": state.key}
    assert bits((restored.model, restored.optimizer, restored.state)) == bits(expected)


def test_an_orbax_checkpoint_of_nnx_restores(tmp_path):
    def build(seed):
        model = Model(seed)
        return model, nnx.Optimizer(model, TX, wrt=nnx.Param)

    model, optimizer = build(0)
    optimizer.update(model, nnx.state(model, nnx.Param))
    with ocp.StandardCheckpointer() as writer:
        writer.save(
            tmp_path / "run", {"model": nnx.state(model), "optimizer": nnx.state(optimizer)}
        )
    restored = restore(tmp_path / "run", *build(1))
    assert bits((restored.model, restored.optimizer)) == bits((model, optimizer))


def test_nnx_tells_kinds():
    saved = capture(Model(0))
    assert (saved.kinds["layers.1.scale"], saved.kinds["layers.1.mean"]) == ("parameter", "buffer")


def test_weights_from_elsewhere_leave_the_templates_key(state):
    weights = replace(capture(state), optimizers={}, state={}, origin=None)
    new = start(TX, 1)
    restored = restore(weights, new, missing="keep")
    assert bits((restored.model.params, restored.model.key)) == bits((state.params, new.key))
    assert any("no 'key'" in note for note in restored.report.notes)


def test_injected_hyperparameters_come_before_assumed_ones():
    opt_state = optax.inject_hyperparams(optax.sgd)(0.5).init(parameters())
    saved = capture(parameters(), opt_state, assume={"learning_rate": 0.1, "rate_first": "False"})
    settings = saved.optimizers["main"].groups[0].hyperparameters
    assert settings == {"learning_rate": 0.5, "rate_first": False}


@pytest.mark.parametrize("assume", [{"nesterov": "maybe"}, {"b1": "high"}, {"beta1": 0.9}])
def test_a_setting_that_makes_no_sense_is_refused(assume):
    with pytest.raises(ckptfmt.UsageError, match=next(iter(assume))):
        capture(parameters(), TX.init(parameters()), assume=assume)
