"""A save over an older one: it is what loads, and it deletes nothing but the old checkpoint."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch
from onnx import numpy_helper

import ckptfmt
from ckptfmt import Checkpoint, RefusedError, UsageError
from ckptfmt.converters.onnx import _files

pytestmark = pytest.mark.xdist_group("huggingface")

INDEX = "model.safetensors.index.json"
AS_FOLDER = {"format": "huggingface"}
AS_SHARDS = {"format": "safetensors", "max_shard_size": 2000}


def filled(value):
    return Checkpoint(weights={name: np.full(400, value, "f4") for name in "ab"})


def save(value, path, **options):
    ckptfmt.save(filled(value), path, fsync=False, **options)
    return path


def value_in(path):
    with ckptfmt.load(path) as checkpoint:
        assert list(checkpoint.weights) == ["a", "b"]
        [value] = {value for tensor in checkpoint.weights.values() for value in tensor.numpy()}
    return value


def contents_of(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def add_model(path, value=9):
    path.parent.mkdir(parents=True, exist_ok=True)
    arrays = {name: np.full(400, value, "f4") for name in "ab"}
    if path.suffix == ".safetensors":
        safetensors.numpy.save_file(arrays, path)
    else:
        torch.save({name: torch.from_numpy(array) for name, array in arrays.items()}, path)


def assert_refused(folder, message, action):
    before = contents_of(folder)
    with pytest.raises(RefusedError, match=message):
        action()
    assert contents_of(folder) == before


@pytest.fixture
def folder(tmp_path):
    """A model's folder as save_pretrained leaves it, whose weights are zeros."""
    add_model(tmp_path / "out" / "model.safetensors", 0)
    (tmp_path / "out" / "config.json").write_text("{}")
    return tmp_path / "out"


def gpt(seed):
    from transformers import GPT2Config, GPT2Model

    torch.manual_seed(seed)
    return GPT2Model(GPT2Config(n_layer=1, n_head=1, n_embd=8, n_positions=8, vocab_size=16))


def save_gpt(model, folder, way):
    from huggingface_hub import save_torch_state_dict

    folder.mkdir(exist_ok=True)
    state = model.state_dict()
    checkpoint = Checkpoint(weights={name: tensor.numpy() for name, tensor in state.items()})
    match way:
        case "library file":
            model.save_pretrained(folder)
        case "library shards":
            model.save_pretrained(folder, max_shard_size=2000)
        case "library pickle":
            torch.save(state, folder / "pytorch_model.bin")
        case "library pickled shards":
            save_torch_state_dict(state, folder, max_shard_size=2000, safe_serialization=False)
        case "file":
            ckptfmt.save(checkpoint, folder / "model.safetensors", fsync=False)
        case "shards":
            ckptfmt.save(checkpoint, folder, fsync=False, **AS_SHARDS)
        case "folder":
            ckptfmt.save(checkpoint, folder, fsync=False, **AS_FOLDER)
        case "sharded folder":
            ckptfmt.save(checkpoint, folder, fsync=False, max_shard_size=2000, **AS_FOLDER)


CKPTFMT_WAYS = ["file", "shards", "folder", "sharded folder"]
LIBRARY_WAYS = ["library file", "library shards", "library pickle", "library pickled shards"]


@pytest.mark.parametrize("new_way", CKPTFMT_WAYS)
@pytest.mark.parametrize("old_way", CKPTFMT_WAYS + LIBRARY_WAYS)
def test_what_was_saved_last_is_what_loads(tmp_path, old_way, new_way):
    old, new, folder = gpt(0), gpt(1), tmp_path / "out"
    old.config.save_pretrained(folder)
    save_gpt(old, folder, old_way)
    save_gpt(new, folder, new_way)
    torch.testing.assert_close(type(new).from_pretrained(folder).state_dict(), new.state_dict())
    with ckptfmt.load(folder) as loaded:
        weights = {name: torch.tensor(tensor.numpy()) for name, tensor in loaded.weights.items()}
    torch.testing.assert_close(weights, dict(new.state_dict()))
    if new_way != "file":  # Only a save to the folder itself may delete anything in it.
        save_gpt(new, tmp_path / "fresh", new_way)
        shutil.copy(folder / "config.json", tmp_path / "fresh")
        assert contents_of(folder) == contents_of(tmp_path / "fresh")


def test_a_file_saved_among_shards_is_what_loads_without_a_config_too(tmp_path):
    save(1, tmp_path, **AS_SHARDS)
    save(2, tmp_path / "model.safetensors")
    assert (value_in(tmp_path), value_in(tmp_path / INDEX)) == (2, 1)
    save(3, tmp_path, **AS_SHARDS)
    assert value_in(tmp_path) == 3


def test_a_save_fails_if_the_file_that_would_load_instead_cannot_be_deleted(folder, monkeypatch):
    def unlink(path, unlink=os.unlink, **options):
        if os.path.basename(path) == "model.safetensors":
            raise PermissionError(errno.EPERM, "Operation not permitted")
        unlink(path, **options)

    monkeypatch.setattr(os, "unlink", unlink)
    with pytest.raises(ckptfmt.StorageError, match="not permitted"):
        save(1, folder, **AS_SHARDS)
    assert value_in(folder) == 0


def test_a_folder_with_two_models_stands_for_neither(tmp_path):
    save(1, tmp_path / "teacher.safetensors.index.json")
    save(2, tmp_path, **AS_FOLDER)
    with pytest.raises(UsageError, match="name one of 'model.safetensors', 'teacher"):
        ckptfmt.load(tmp_path)
    assert value_in(tmp_path / "teacher.safetensors.index.json") == 1


def test_shards_replace_a_file_and_stay_shards(tmp_path):
    path = save(1, tmp_path / "out", format="safetensors")
    assert value_in(save(2, path, **AS_SHARDS)) == 2
    assert value_in(save(3, path, format="safetensors")) == 3
    assert len(os.listdir(path)) == 2


@pytest.mark.parametrize("name", ["pytorch_model.bin", INDEX])
def test_a_file_that_its_folder_would_pass_over_must_be_a_second_copy(folder, name):
    assert_refused(folder, "go on loading as 'model.safetensors'", lambda: save(1, folder / name))
    ckptfmt.convert(folder / "model.safetensors", folder / name)
    assert value_in(folder / name) == value_in(folder) == 0


def test_files_of_one_name_are_independent_in_a_plain_folder(tmp_path):
    paths = [save(1, tmp_path / "model.safetensors"), save(2, tmp_path / "model.bin")]
    assert list(map(value_in, paths)) == [1, 2]


@pytest.mark.parametrize("options", [AS_FOLDER, AS_SHARDS], ids=["folder", "shards"])
def test_other_models_and_files_stay(folder, options):
    for name in ("best/model.safetensors", "ema.safetensors", "checkpoint-5/pytorch_model.bin"):
        add_model(folder / name)
    for name in ("README.md", ".git", "checkpoint-5/config.json", "checkpoint-5/optimizer.pt"):
        (folder / name).write_text("{}")
    save(8, folder / "teacher.safetensors.index.json")
    others = contents_of(folder)
    del others["model.safetensors"]
    assert value_in(save(1, folder, **options) / (INDEX if options is AS_SHARDS else "")) == 1
    assert others.items() <= contents_of(folder).items()


@pytest.mark.parametrize(
    "name", ["critic/model.safetensors", "adapter_model.safetensors", "model_1.safetensors"]
)
def test_a_model_that_would_load_with_the_new_one_is_neither_deleted_nor_mixed_in(folder, name):
    add_model(folder / name)
    (folder / name).with_name("config.json").write_text("{}")
    assert_refused(folder, name, lambda: save(1, folder, **AS_FOLDER))


def test_an_adapter_does_not_replace_its_base_model(folder, tmp_path):
    add_model(tmp_path / "adapter" / "adapter_model.safetensors")
    assert_refused(
        folder,
        "model.safetensors",
        lambda: ckptfmt.convert(tmp_path / "adapter", folder, **AS_FOLDER),
    )


def test_the_old_training_state_goes_with_the_old_weights(folder):
    add_model(folder / "model_1.safetensors")
    for name in ("optimizer.bin", "random_states_0.pkl", "trainer_state.json"):
        (folder / name).write_text("{}")
    assert_refused(folder, "'optimizer.bin'.*huggingface", lambda: save(1, folder, **AS_SHARDS))
    save(1, folder, **AS_FOLDER)
    assert sorted(os.listdir(folder)) == ["config.json", "model.safetensors"]


def test_training_state_without_a_model_is_not_ours_to_delete(tmp_path):
    add_model(tmp_path / "optimizer.pt")
    assert_refused(tmp_path, "optimizer.pt", lambda: save(1, tmp_path, **AS_FOLDER))


def test_a_new_tokenizer_replaces_the_old_one_whole(folder, tmp_path):
    source = shutil.copytree(folder, tmp_path / "source")
    (folder / "chat_template.jinja").write_text("old")
    ckptfmt.convert(source, folder, **AS_FOLDER)
    assert (folder / "chat_template.jinja").exists()
    (source / "tokenizer.json").write_text("{}")
    ckptfmt.convert(source, folder, **AS_FOLDER)
    assert sorted(os.listdir(folder)) == sorted(os.listdir(source))


@pytest.mark.parametrize("options", [AS_FOLDER, AS_SHARDS], ids=["folder", "shards"])
@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_the_source_is_never_deleted(folder, name, options):
    add_model(folder / name)
    assert_refused(
        folder, f"the source, '{name}'", lambda: ckptfmt.convert(folder / name, folder, **options)
    )


@pytest.mark.parametrize("options", [AS_FOLDER, AS_SHARDS], ids=["folder", "shards"])
def test_the_current_folder_stays_the_current_folder(folder, options, monkeypatch):
    monkeypatch.chdir(folder)
    save(1, ".", **options)
    assert value_in(".") == value_in(folder) == 1


@pytest.mark.parametrize("options", [AS_FOLDER, AS_SHARDS], ids=["folder", "shards"])
def test_a_folder_of_another_format_is_not_written_into(tmp_path, options):
    np.savez(tmp_path / "tensors.npz", tensor_0000=np.ones(1))
    assert_refused(tmp_path, "holds a snnlab checkpoint", lambda: save(1, tmp_path, **options))


@pytest.mark.parametrize("options", [AS_FOLDER, AS_SHARDS], ids=["folder", "shards"])
def test_shards_that_another_index_lists_stay(tmp_path, options):
    save(1, tmp_path, **AS_SHARDS)
    shutil.copy(tmp_path / INDEX, tmp_path / "best.safetensors.index.json")
    save(2, tmp_path, **options)
    assert value_in(tmp_path / "best.safetensors.index.json") == 1


def test_a_model_saved_among_a_runs_saves_is_what_loads_or_is_refused(tmp_path):
    save(1, tmp_path / "step-00000001.ckptfmt")
    assert_refused(tmp_path, "a run's saves", lambda: save(2, tmp_path, **AS_FOLDER))
    (tmp_path / "config.json").write_text("{}")
    assert value_in(save(2, tmp_path, **AS_FOLDER)) == 2
    assert value_in(tmp_path / "step-00000001.ckptfmt") == 1


@pytest.fixture
def external_data(monkeypatch):
    monkeypatch.setattr(_files, "EXTERNAL_FROM", 0)


def onnx_value_in(path):
    return numpy_helper.to_array(onnx.load(path).graph.initializer[0])[0]


@pytest.mark.parametrize("copy", ["best.onnx", "best"])
def test_a_data_file_stays_while_another_graph_uses_it(tmp_path, external_data, copy):
    latest = save(1, tmp_path / "latest.onnx")
    shutil.copy(latest, tmp_path / copy)
    save(2, latest)
    save(3, latest)
    assert (onnx_value_in(tmp_path / copy), onnx_value_in(latest)) == (1, 3)
    assert len(list(tmp_path.glob("*.data"))) == 2
    (tmp_path / copy).unlink()
    save(4, latest)
    assert len(os.listdir(tmp_path)) == 2


def test_a_data_file_stays_if_a_graph_beside_it_cannot_be_read(tmp_path, external_data):
    latest = save(1, tmp_path / "latest.onnx")
    [data_file] = tmp_path.glob("*.data")
    (tmp_path / "best.onnx").write_bytes(latest.read_bytes()[:-1])
    save(2, latest)
    assert data_file.exists()


def test_a_reset_leaves_the_data_file_of_its_target(tmp_path):
    arrays = [numpy_helper.from_array(np.zeros(400, "f4"), name) for name in "ab"]
    model = onnx.helper.make_model(onnx.helper.make_graph([], "graph", [], [], arrays))
    onnx.save(model, tmp_path / "graph.onnx", save_as_external_data=True, location="out.onnx.data")
    ckptfmt.reset(tmp_path / "graph.onnx", filled(1), tmp_path / "out.onnx")
    assert (onnx_value_in(tmp_path / "graph.onnx"), onnx_value_in(tmp_path / "out.onnx")) == (0, 1)


KILLED_BEFORE_THE_COMMIT = """
import json, os, signal, sys, numpy as np, ckptfmt
from ckptfmt._storage.output import Output
from ckptfmt.converters.onnx import _files
_files.EXTERNAL_FROM = 0
Output._commit = lambda self: os.kill(os.getpid(), signal.SIGKILL)
weights = {name: np.full(400, 5, "f4") for name in "ab"}
ckptfmt.save(ckptfmt.Checkpoint(weights=weights), sys.argv[1], **json.loads(sys.argv[2]))
"""


@pytest.mark.parametrize(
    ("name", "killed", "following"),
    [
        ("out.onnx", {}, {}),
        ("out.npz", {}, {}),
        ("out.safetensors.index.json", {}, {}),
        ("out", AS_SHARDS, AS_SHARDS),
        ("out", AS_SHARDS, AS_FOLDER),
        ("out", AS_FOLDER, AS_SHARDS),
    ],
)
def test_the_next_save_clears_what_a_killed_one_left(tmp_path, name, killed, following):
    for folder in ("used", "fresh"):
        (tmp_path / folder).mkdir()
    command = [sys.executable, "-c", KILLED_BEFORE_THE_COMMIT, tmp_path / "used" / name]
    assert subprocess.run([*command, json.dumps(killed)]).returncode == -signal.SIGKILL
    assert contents_of(tmp_path / "used")
    for folder in ("used", "fresh"):
        save(1, tmp_path / folder / name, **following)
    assert contents_of(tmp_path / "used") == contents_of(tmp_path / "fresh")
