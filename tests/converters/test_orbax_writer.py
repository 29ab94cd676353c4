"""Folders that we write, as Orbax restores them."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import ckptfmt
from ckptfmt import Checkpoint, DType, InvalidFileError, RefusedError
from ckptfmt.converters.orbax import _zarr_writer
from tests.converters.helpers import assert_same_array, convert, random_tensor, read_all, save
from tests.frameworks.flax.trees import adamw, assert_same_tree, start, train, written

pytestmark = pytest.mark.xdist_group("jax")

W = np.arange(6, dtype="float32").reshape(2, 3)


def there_and_back(source, destination):
    return convert(convert(source, destination.with_name("native")), destination, "orbax")


@pytest.mark.parametrize("destination", ["run", "run/3"])
def test_a_flax_run_goes_on_under_a_manager(tmp_path, destination):
    state = train(start(adamw()), 3)
    convert(written(state, tmp_path / "run.msgpack"), tmp_path / destination, "orbax")
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        assert manager.all_steps() == [3]
        assert_same_tree(manager.restore(3)["params"], state.params)
        resumed = manager.restore(3, args=ocp.args.StandardRestore(start(adamw(), 1)))
        manager.save(4, args=ocp.args.StandardSave(resumed))
    assert jax.tree.structure(resumed) == jax.tree.structure(state)
    assert_same_tree(train(resumed, 2), train(state, 2))


def test_a_tree_goes_back_as_a_tree(tmp_path):
    tree = {
        "params": {"mlp/~/linear": {"w": W}, "layers": {"0": {"b": W}}},
        "history": [1, 2.5, (True, "text")],
        "empty": [{}, [], None],
        "step": 4,
    }
    checkpointer = ocp.PyTreeCheckpointer()
    checkpointer.save(tmp_path / "old", tree)
    new = checkpointer.restore(there_and_back(tmp_path / "old", tmp_path / "new"))
    assert repr(new) == repr(checkpointer.restore(tmp_path / "old"))


def test_a_managers_items_go_back_as_items(tmp_path):
    def network(seed):
        rngs = nnx.Rngs(seed)
        return nnx.state(nnx.Sequential(nnx.Linear(2, 3, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)))

    options = ocp.CheckpointManagerOptions(step_prefix="save", step_format_fixed_length=4)
    items = ocp.args.Composite(
        model=ocp.args.StandardSave(network(0)),
        config=ocp.args.JsonSave({"sizes": [2, 3]}),
        key=ocp.args.JaxRandomKeySave(jax.random.key(5)),
    )
    with ocp.CheckpointManager(tmp_path / "old", options=options) as manager:
        manager.save(7, args=items)
    wanted = ocp.args.Composite(
        model=ocp.args.StandardRestore(network(1)),
        config=ocp.args.JsonRestore(),
        key=ocp.args.JaxRandomKeyRestore(),
    )
    folder = there_and_back(tmp_path / "old", tmp_path / "new")
    with ocp.CheckpointManager(folder, options=options) as manager:
        restored = manager.restore(7, args=wanted)
    assert (restored.config, restored.key) == ({"sizes": [2, 3]}, jax.random.key(5))
    assert jax.tree.all(jax.tree.map(jnp.array_equal, restored.model, network(0)))


def test_a_step_keeps_the_number_that_its_manager_gave_it(tmp_path):
    with ocp.CheckpointManager(tmp_path / "old") as manager:
        manager.save(70, args=ocp.args.StandardSave({"params": {"w": W}, "step": 3}))
    assert ocp.CheckpointManager(there_and_back(tmp_path / "old", tmp_path / "a")).all_steps() == [
        70
    ]


def test_a_step_is_reset(tmp_path):
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        manager.save(0, args=ocp.args.StandardSave(train(start(adamw(), 1), 0)))
    state = train(start(adamw()), 3)
    source = written(state, tmp_path / "run.msgpack")
    ckptfmt.reset(tmp_path / "run/0", source, tmp_path / "run/3", fsync=False)
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        resumed = manager.restore(3, args=ocp.args.StandardRestore(start(adamw(), 2)))
    assert_same_tree([resumed.params, resumed.opt_state], [state.params, state.opt_state])


def test_every_dtype_in_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(_zarr_writer, "_CHUNK_BYTES", 64)
    dtypes = [dtype for dtype in DType if _zarr_writer.can_hold(dtype) and dtype != "bool"]
    weights = {dtype.value: random_tensor(dtype, (7, 3)) for dtype in dtypes}
    shapes = [(), (2, 0), (2, 19)]
    weights |= {f"shape{n}": random_tensor("int32", shape) for n, shape in enumerate(shapes)}
    folder = save(Checkpoint(weights=weights), tmp_path / "tree", "orbax")
    restored, again = ocp.PyTreeCheckpointer().restore(folder), ckptfmt.load(folder).weights
    for name, tensor in weights.items():
        assert_same_array(tensor, restored[name])
        assert again[name].tobytes() == tensor.tobytes()
    (folder / "shape2/1.1").unlink()
    with pytest.raises(InvalidFileError, match="shape2"):
        read_all(folder)


def test_a_step_replaces_itself_and_no_other(tmp_path):
    run = tmp_path / "run"
    save(Checkpoint(weights={"old": W}, step=1), run, "orbax")
    (run / "notes.txt").write_text("kept")
    checkpoint = Checkpoint(weights={"new": W}, step=1)
    assert list(ckptfmt.load(save(checkpoint, run, "orbax")).weights) == ["new"]
    assert not (run / "1/default/params.old").exists()
    with pytest.raises(RefusedError, match="manager's folder, with the step 1"):
        save(replace(checkpoint, step=2), run, "orbax")
    save(replace(checkpoint, step=2), run / "2", "orbax")
    assert sorted(path.name for path in run.iterdir()) == ["1", "2", "notes.txt"]


def test_a_folder_beside_the_items_is_not_deleted_with_them(tmp_path):
    folder = save(Checkpoint(weights={"w": W}), tmp_path / "5", "orbax")
    (folder / "plots").mkdir()
    (folder / "plots/loss.png").write_text("kept")
    save(Checkpoint(weights={"w": W + 1}), folder, "orbax")
    assert (folder / "plots/loss.png").read_text() == "kept"


@pytest.mark.parametrize("state", [{"../up": W}, {"_METADATA": W}, {"raw": b"1"}, {"n": 2**70}])
def test_what_has_no_place_is_refused(tmp_path, state):
    with pytest.raises(RefusedError, match="would lose"):
        save(Checkpoint(weights={"w": W}, state=state), tmp_path / "run", "orbax")
    assert not any(tmp_path.iterdir())
