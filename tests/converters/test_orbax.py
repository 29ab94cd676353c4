"""Orbax folders, which real Orbax writes."""

import contextlib
import hashlib
import json
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization

import ckptfmt
from ckptfmt import CheckpointError, InvalidFileError, StorageError, UnsupportedError
from tests.converters.helpers import assert_same_array, read_all
from tests.frameworks.flax.trees import PARAMETERS, adamw, assert_same_tree, start, train

pytestmark = pytest.mark.xdist_group("jax")

W = np.arange(6, dtype="float32").reshape(2, 3)
LAYOUTS = {
    "ocdbt": {},
    "zarr": {"use_ocdbt": False},
    "ocdbt-zarr3": {"use_zarr3": True},
    "zarr3": {"use_ocdbt": False, "use_zarr3": True},
}


def saved(tree, path, layout="zarr", **options):
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**LAYOUTS[layout])).save(path, tree, **options)
    return path


def as_flax(folder, tmp_path):
    ckptfmt.convert(folder, tmp_path / "native", fsync=False)
    ckptfmt.convert(tmp_path / "native", tmp_path / "out.msgpack", fsync=False)
    return (tmp_path / "out.msgpack").read_bytes()


def test_a_managers_run_goes_on_in_flax(tmp_path):
    state = train(start(adamw()), 3)
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        manager.save(70, args=ocp.args.StandardSave(state))
    for folder in ("run", "run/70", "run/70/default"):
        with ckptfmt.load(tmp_path / folder) as checkpoint:
            assert (checkpoint.step, set(checkpoint.optimizers["main"].slots)) == (3, PARAMETERS)
    resumed = serialization.from_bytes(start(adamw(), 1), as_flax(tmp_path / "run/70", tmp_path))
    assert_same_tree(resumed, state)
    assert_same_tree(train(resumed, 2), train(state, 2))
    shutil.copytree(tmp_path / "run/70", tmp_path / "run/80")
    with pytest.raises(UnsupportedError, match="name one of '70', '80'"):
        ckptfmt.load(tmp_path / "run")


def test_nnx_in_composite_items(tmp_path):
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(2, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)
    model = nnx.Sequential(*layers)
    optimizer = nnx.Optimizer(model, adamw(), wrt=nnx.Param)
    optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model, nnx.Param)))
    items = ocp.args.Composite(
        model=ocp.args.StandardSave(nnx.state(model)),
        optimizer=ocp.args.StandardSave(nnx.state(optimizer)),
        config=ocp.args.JsonSave({"step": 99, "sizes": [2, 3]}),
        key=ocp.args.JaxRandomKeySave(jax.random.key(5)),
    )
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        manager.save(7, args=items)
    checkpoint = read_all(tmp_path / "run/7")
    trained = {"layers.0.kernel", "layers.0.bias", "layers.1.scale", "layers.1.bias"}
    assert set(checkpoint.weights) == trained | {"layers.1.mean", "layers.1.var"}
    assert set(checkpoint.optimizers["main"].slots) == set(checkpoint.kinds) == trained
    assert (checkpoint.step, checkpoint.optimizers["main"].step) == (1, 1)
    assert checkpoint.state["config"] == {"step": 99, "sizes": [2, 3]}
    assert_same_array(checkpoint.weights["layers.0.kernel"], layers[0].kernel[...])
    tree = serialization.msgpack_restore(as_flax(tmp_path / "run/7", tmp_path))
    key = tree["model"]["layers"]["2"]["rngs"]["key"]["value"]
    assert_same_array(key, jax.random.key_data(layers[2].rngs.key[...]))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_kind_of_value(tmp_path, layout):
    params = {"a/b": W, "zeros": W * 0, "half": W.astype(jnp.bfloat16), "q": W.astype(jnp.int4)}
    params |= {"long": np.arange(1_500_000, dtype="float32").reshape(-1, 3), "flag": W > 1}
    tree = {"params": params, "name": "run", "rate": 0.1, "none": None, "list": [1, {}]}
    chunks = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=2**20), tree)
    folder = saved(tree, tmp_path / "5", layout, save_args=chunks)
    assert_same_tree(serialization.msgpack_restore(as_flax(folder, tmp_path)), tree)
    assert read_all(folder).step is None


def test_an_uncommitted_folder_is_refused(tmp_path):
    folder = saved({"w": W}, tmp_path / "3").rename(tmp_path / "3.orbax-checkpoint-tmp")
    for path in (folder, tmp_path):
        with pytest.raises(InvalidFileError, match="never committed"):
            ckptfmt.load(path)
    metadata = folder.rename(tmp_path / "3") / "_CHECKPOINT_METADATA"
    unfinished = json.loads(metadata.read_text()) | {"commit_timestamp_nsecs": None}
    metadata.write_text(json.dumps(unfinished))
    with pytest.raises(InvalidFileError, match="never committed"):
        ckptfmt.load(tmp_path / "3")


@pytest.mark.parametrize(
    ("layout", "file"), [("zarr", "w/0.0"), ("zarr", "w/.zarray"), ("zarr3", "w/c/0/0")]
)
def test_missing_data_is_not_read_as_zeros(tmp_path, layout, file):
    (saved({"w": W}, tmp_path / "run", layout) / file).unlink()
    with pytest.raises(InvalidFileError, match="'w'"):
        read_all(tmp_path / "run")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("accident", ["saved over", "pruned"])
def test_a_folder_that_changes_while_it_is_open_gives_no_mixture(tmp_path, layout, accident):
    folder = saved({"a": W, "b": W}, tmp_path / "run", layout)
    with ckptfmt.load(folder) as checkpoint:
        assert_same_array(checkpoint.weights["a"], W)
        if accident == "pruned":
            shutil.rmtree(folder)
        else:
            saved({"a": -W, "b": -W}, folder, layout, force=True)
        with pytest.raises(StorageError, match="changed while it was open"):
            checkpoint.weights["b"].numpy()


def test_a_chunk_that_is_copied_over_while_its_folder_is_open_is_noticed(tmp_path):
    folder, other = saved({"w": W}, tmp_path / "run"), saved({"w": -W}, tmp_path / "other")
    with ckptfmt.load(folder) as checkpoint:
        shutil.copyfile(other / "w/0.0", folder / "w/0.0")
        with pytest.raises(StorageError, match="changed while it was open"):
            checkpoint.weights["w"].numpy()


def test_nothing_outside_the_folder_is_read(tmp_path):
    other, folder = (saved({"w": W}, tmp_path / name) for name in ("other", "run"))
    original = (folder / "_METADATA").read_text()
    for name in ("../other/w", str(other / "w")):
        (folder / "_METADATA").write_text(original.replace('"key": "w"', f'"key": "{name}"'))
        with pytest.raises(InvalidFileError, match="the folder doesn't"):
            read_all(folder)
    (folder / "_METADATA").write_text(original)
    (folder / "w/0.0").unlink()
    (folder / "w/0.0").symlink_to(other / "w/0.0")
    with pytest.raises(InvalidFileError, match="not a file in its folder"):
        read_all(folder)


@pytest.mark.parametrize("layout", ["ocdbt", "zarr"])
def test_damage_raises_only_our_errors(tmp_path, layout):
    folder = saved({"w": W, "step": 1}, tmp_path / "run", layout)
    for file in [path for path in folder.rglob("*") if path.is_file()]:
        data = file.read_bytes()
        for at in range(0, len(data), 13):
            for damaged in (data[:at], data[:at] + bytes([data[at] ^ 2]) + data[at + 1 :]):
                file.write_bytes(damaged)
                with contextlib.suppress(CheckpointError):
                    read_all(folder).close()
        file.write_bytes(data)
    assert_same_array(read_all(folder).weights["w"], W)


def test_without_tensorstore_the_error_says_how_to_get_it(tmp_path, monkeypatch):
    folder = saved({"w": W}, tmp_path / "run")
    monkeypatch.setitem(sys.modules, "tensorstore", None)
    with pytest.raises(UnsupportedError, match="pip install tensorstore"):
        ckptfmt.load(folder)


def test_the_corpus_converts_without_jax(corpus, tmp_path):
    folder, index = corpus
    rows = [row for path, row in index.items() if path.startswith(("flax/", "orbax/"))]
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['jax', 'flax', 'orbax', 'torch']));"
        "import ckptfmt; [ckptfmt.convert(p, f'{n}.mpk') for n, p in enumerate(sys.argv[1:])]"
    )
    paths = [folder.resolve() / row["path"] for row in rows]
    subprocess.run([sys.executable, "-c", script, *paths], cwd=tmp_path, check=True)
    assert rows
    for number, row in enumerate(rows):
        for checkpoint in map(read_all, (paths[number], tmp_path / f"{number}.mpk")):
            sums = [hashlib.sha256(w.tobytes()).hexdigest() for w in checkpoint.weights.values()]
            assert sorted(digest[:16] for digest in sums) == sorted(row["weights"])
            assert (checkpoint.step, dict(checkpoint.optimizers)) == (row["step"], {})


@pytest.mark.parametrize("dtype", ["float32", "int4"])
def test_more_chunks_than_one_read_takes(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr("ckptfmt._model.chunked._CHUNKS_PER_READ", 3)
    tree = {"params": {"w": (np.arange(8 * 16).reshape(8, 16) % 7).astype(jnp.dtype(dtype))}}
    chunks = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=16), tree)
    folder = saved(tree, tmp_path / "5", save_args=chunks)
    assert len(list((folder / "params.w").iterdir())) > 4
    assert_same_tree(serialization.msgpack_restore(as_flax(folder, tmp_path)), tree)


def test_millions_of_absent_chunks_are_refused(tmp_path):
    folder = saved({"w": W}, tmp_path / "5")
    metadata = json.loads((path := folder / "w/.zarray").read_text())
    path.write_text(json.dumps(metadata | {"shape": [5000, 5000], "chunks": [1, 1]}))
    with pytest.raises(UnsupportedError, match="25,000,000 chunks"):
        ckptfmt.load(folder)
