"""Hugging Face's cache on the disk, and its Hub as a server on loopback."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save

import ckptfmt
from tests.storage.servers import answering, file_answer

WEIGHTS = save({"w": np.ones(2, np.float32)})
INDEX = json.dumps({"weight_map": {"w": "model-00001-of-00001.safetensors"}}).encode()


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))


def cached(cache, files, is_shared):
    """Lay out a snapshot as huggingface_hub does. Large files may be in the shared store."""
    repository = cache / "models--org--name"
    snapshot = repository / "snapshots" / ("f" * 40)
    for number, (name, data) in enumerate(files.items()):
        blob = stored = repository / "blobs" / f"{number:040}"
        if is_shared and name.endswith(".safetensors"):
            stored = cache / "blobs" / f"{number:02}" / (f"{number:02}" * 32)
            link(blob, stored)
        stored.parent.mkdir(parents=True, exist_ok=True)
        stored.write_bytes(data)
        link(snapshot / name, blob)
    return snapshot


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("opened", ["", "part", "part/model.safetensors.index.json"])
def test_a_snapshot_opens(tmp_path, is_shared, opened):
    files = {
        "model_index.json": b"{}",
        "part/config.json": b"{}",
        "part/model.safetensors.index.json": INDEX,
        "part/model-00001-of-00001.safetensors": WEIGHTS,
    }
    with ckptfmt.load(cached(tmp_path, files, is_shared) / opened) as checkpoint:
        assert [tensor.numpy().tolist() for tensor in checkpoint.weights.values()] == [[1, 1]]


@pytest.mark.parametrize(
    "place", ["token", "blobs/token", "blobs/ab/token", f"other/blobs/ab/{'ab' * 32}"]
)
def test_a_link_in_a_snapshot_leads_nowhere_else(tmp_path, place):
    snapshot = cached(tmp_path, {"model.safetensors.index.json": INDEX}, is_shared=True)
    (outside := tmp_path / place).parent.mkdir(parents=True, exist_ok=True)
    outside.write_bytes(WEIGHTS)
    link(blob := snapshot.parents[1] / "blobs" / "link", outside)
    link(snapshot / "model-00001-of-00001.safetensors", blob)
    with pytest.raises(ckptfmt.InvalidFileError, match="not a file in its folder"):
        ckptfmt.load(snapshot / "model.safetensors.index.json")


# The library fixes its addresses when it is imported, so it needs a process of its own.
READER = """
import sys, ckptfmt

with ckptfmt.load("hf://org/name/model.safetensors") as checkpoint:
    for tensor in checkpoint.weights.values():
        try:
            print(tensor.numpy().max())
        except ckptfmt.StorageError as error:
            sys.exit(str(error))
"""


def test_a_file_takes_few_api_calls_and_is_still_pinned(tmp_path):
    pytest.importorskip("huggingface_hub")
    old, new = (
        save({f"w{number:02}": np.full(2**18, value, np.uint8) for number in range(30)})
        for value in (1, 2)
    )
    calls = []

    def answer(request):
        assert request.headers["Authorization"] == "Bearer dummy"
        if "/resolve/" in request.path:
            wants_the_end = request.headers["Range"].endswith(f"-{len(old) - 1}")
            return file_answer(request, new if wants_the_end else old)
        calls.append(request.path)
        entry = {"type": "file", "path": "model.safetensors", "size": len(old), "oid": "0" * 40}
        about = [entry] if "/tree/" in request.path else {"id": "org/name", "sha": "f" * 40}
        return 200, {}, json.dumps(about).encode()

    with answering(answer) as port:
        environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{port}",
            "HF_HOME": str(tmp_path),
            "HF_TOKEN": "dummy",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "PYTHONPATH": os.pathsep.join(sys.path),
        }
        command = [sys.executable, "-c", READER]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert "replaced while it was open" in done.stderr
    assert done.stdout.split() == ["1"] * 29
    assert len(calls) <= 5
