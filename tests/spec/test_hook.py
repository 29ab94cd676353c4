"""The pre-commit hook checks each checkpoint that a commit touches, once, and nothing else."""

import json
import re
import shlex
import shutil
from pathlib import Path

import h5py
import msgpack
import numpy as np
import pytest
from safetensors.numpy import save_file

from spec import generate

HOOK = (generate.FOLDER.parent / ".pre-commit-hooks.yaml").read_text()
FILES, ENTRY = (re.search(rf"(?m)^  {key}: (.*)", HOOK)[1] for key in ("files", "entry"))
ONES = np.ones(2, "f4")


@pytest.fixture
def hook(run, tmp_path, monkeypatch):
    """Runs the hook as pre-commit does, in an empty folder, and returns what it checked."""
    monkeypatch.chdir(tmp_path)

    def commit(*staged, status=0):
        given = [path for path in staged if re.search(FILES, str(path))]
        result = run(*shlex.split(ENTRY)[1:], "--json", *given, status=status)
        return [report["path"] for report in json.loads(result.stdout)["files"]]

    return commit


def write_model(folder, stem="model"):
    Path(folder).mkdir(parents=True, exist_ok=True)
    shards = {f"w{i}": f"{stem}-0000{i}-of-00002.safetensors" for i in (1, 2)}
    for key, name in shards.items():
        save_file({key: ONES}, f"{folder}/{name}", {"format": "pt"})
    index = {"metadata": {}, "weight_map": shards}
    Path(folder, f"{stem}.safetensors.index.json").write_text(json.dumps(index))
    Path(folder, "config.json").write_text("{}")
    Path(folder, "vocab.txt").write_text("a")


@pytest.mark.parametrize(
    ("name", "status"), [("valid/folder-training", 0), ("invalid/data-checksum.shard", 1)]
)
def test_a_native_folder_is_checked_whichever_file_is_staged(hook, name, status):
    files = list(Path(shutil.copytree(generate.FOLDER / "conformance" / name, "m")).iterdir())
    for staged in (files, *([file] for file in files)):
        assert hook(*staged, status=status) == ["m"]


@pytest.mark.parametrize("folder", ["models/m", "."])
def test_a_hugging_face_folder_is_checked_whichever_file_is_staged(hook, folder):
    write_model(folder)
    files = list(Path(folder).iterdir())
    for staged in (files, *([file] for file in files)):
        assert hook(*staged) == [folder]
    Path(folder, "model-00002-of-00002.safetensors").unlink()
    assert hook(Path(folder, "config.json"), status=1) == [folder]


def test_a_pipeline_is_one_checkpoint(hook):
    write_model("pipe/unet", "diffusion_pytorch_model")
    Path("pipe/model_index.json").write_text("{}")
    assert hook("pipe/unet/config.json", "pipe/model_index.json") == ["pipe"]


def test_another_checkpoint_in_a_model_folder_is_checked_by_itself(hook):
    write_model("m")
    Path("m/old").mkdir()
    others = ["m/graph.onnx", "m/old/a.safetensors"]
    for name in others:
        Path(name).write_bytes(b"damaged")
    assert hook(*others, status=1) == others


def test_files_that_only_share_a_suffix_are_passed_over(hook):
    Path("paths.pth").write_text("../src\n")
    Path("page.pt").write_text('<p tal:content="title"/>')
    Path("config.json").write_text("{}")
    Path("firmware.bin").write_bytes(bytes(range(200)))
    Path("cache.msgpack").write_bytes(msgpack.packb({"a": [1, 2]}))
    np.savez("data.npz", x=np.full(2, np.nan), y=ONES)
    np.savez("objects.npz", x=np.array([{}], object))
    with h5py.File("data.h5", "w") as file:
        file["temperature"] = np.full(2, np.nan)
    assert hook(*Path().iterdir()) == []


def test_a_damaged_checkpoint_is_never_passed_over(hook):
    np.savez("nan.npz", **{"head.weight": np.full(2, np.nan)})
    Path("cut.npz").write_bytes(Path("nan.npz").read_bytes()[:100])
    Path("empty.pt").touch()
    Path("pointer.pth").write_text("version https://git-lfs.github.com/spec/v1\n")
    Path("noise.ckpt").write_bytes(bytes(range(200)))
    Path("text.safetensors").write_text("text")
    for path in Path().iterdir():
        assert hook(path, status=1) == [path.name]
