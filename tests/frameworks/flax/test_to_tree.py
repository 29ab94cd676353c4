"""The trees that checkpoints become, which real flax reads."""

from argparse import Namespace
from dataclasses import replace

import numpy as np
import pytest
from flax import serialization

import ckptfmt
from ckptfmt import Checkpoint, Group, Optimizer, RefusedError
from tests.converters.helpers import read_all
from tests.frameworks.flax.trees import (
    ADAM,
    CHAINS,
    PARAMS,
    W,
    adamw,
    assert_same_tree,
    loaded,
    start,
    train,
    written,
)

pytestmark = pytest.mark.xdist_group("jax")


def test_slots_that_were_bound_later_go_back_to_their_place(tmp_path):
    checkpoint = loaded({"a": PARAMS, "b": PARAMS, "opt": ADAM}, tmp_path)
    ckptfmt.save(checkpoint.bind(["b.fc.w"]), tmp_path / "bound.mpk")
    assert (tmp_path / "bound.mpk").read_bytes() == (tmp_path / "tree.ckpt").read_bytes()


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
