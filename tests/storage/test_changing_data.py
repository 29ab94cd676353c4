"""Data that changes under a save or a load gives a sound result or an error, never a mixture."""

import errno
import io
import os
import shutil
import uuid
from contextlib import suppress

import numpy as np
import pytest
import torch

import ckptfmt
import ckptfmt.torch
from ckptfmt import Checkpoint
from ckptfmt._storage import kernel, pump
from ckptfmt._storage.parallel_reads import read_through

OUTPUTS = {
    **{f"a.{suffix}": {} for suffix in ("ckptfmt", "pt", "safetensors", "onnx", "h5", "npz")},
    "shards.ckptfmt": {"max_shard_size": "3MB"},
    "a.safetensors.index.json": {"max_shard_size": "3MB"},
}
# Gathered with others, copied, and mapped.
SIZES = (100, 2**17, 2**21)


@pytest.fixture
def restless(monkeypatch):
    """Arrays that change just before and after each checksum."""
    arrays, digest = [np.zeros(size, np.uint8) for size in SIZES], pump.digest

    def change():
        for array in arrays:
            array += 1

    def changing(data):
        change()
        result = digest(data)
        change()
        return result

    monkeypatch.setattr(pump, "digest", changing)
    return arrays


def numbered(arrays):
    return Checkpoint(weights={f"w{number}": array for number, array in enumerate(arrays)})


@pytest.mark.parametrize("is_local_disk", [True, False])
@pytest.mark.parametrize("name", OUTPUTS)
def test_a_changing_tensor_gives_a_sound_file(tmp_path, restless, monkeypatch, name, is_local_disk):
    monkeypatch.setattr(kernel, "is_on_local_disk", lambda descriptor: is_local_disk)
    ckptfmt.save(numbered(restless), tmp_path / name, fsync=False, **OUTPUTS[name])
    assert ckptfmt.validate(tmp_path / name).ok


@pytest.mark.parametrize("format", ["ckptfmt", "torch", "npz"])
def test_a_changing_tensor_gives_a_sound_stream(restless, format):
    ckptfmt.save(numbered(restless), stream := io.BytesIO(), format=format)
    assert ckptfmt.validate(stream).ok


def test_a_changing_live_model_gives_a_sound_file(tmp_path, restless):
    model = torch.nn.Module()
    for number, array in enumerate(restless):
        model.register_buffer(f"w{number}", torch.from_numpy(array))
    ckptfmt.torch.save(tmp_path / "a.ckptfmt", model)
    assert ckptfmt.validate(tmp_path / "a.ckptfmt").ok


@pytest.mark.parametrize("name", OUTPUTS)
def test_a_changing_tensor_is_not_uploaded(restless, name):
    url = f"memory://{uuid.uuid4().hex}/{name}"
    with pytest.raises(ckptfmt.RefusedError, match="changed while it was being saved"):
        ckptfmt.save(numbered(restless), url, **OUTPUTS[name])
    with pytest.raises(FileNotFoundError):
        ckptfmt.load(url)


@pytest.mark.parametrize("name", OUTPUTS)
def test_the_copies_of_a_changing_tied_weight_agree_or_the_save_fails(tmp_path, restless, name):
    tied = ckptfmt.Tensor(restless[-1])
    with suppress(ckptfmt.RefusedError):
        ckptfmt.save(numbered([tied, tied]), tmp_path / name, fsync=False, **OUTPUTS[name])
    assert os.listdir(tmp_path) == [] or ckptfmt.validate(tmp_path / name).ok


@pytest.fixture(params=["ckptfmt", "pt", "safetensors", "onnx", "h5", "npz"])
def versions(request, tmp_path):
    """Two files of one size, the first of ones and the second of twos."""
    paths = [tmp_path / f"{value}.{request.param}" for value in (1, 2)]
    for value, path in enumerate(paths, 1):
        ckptfmt.save(numbered([np.full(2**17, value, np.uint8)]), path, fsync=False)
        os.utime(path, (value, value))
    return paths


@pytest.mark.parametrize("copy", [shutil.copyfile, shutil.copy2])
@pytest.mark.parametrize("verify", [True, False])
def test_a_source_that_is_overwritten_in_place_raises(versions, copy, verify):
    old, new = versions
    with ckptfmt.load(old, verify=verify) as checkpoint:
        copy(new, old)
        tensor = checkpoint.weights["w0"]
        for read in (tensor.numpy, lambda: read_through([tensor])):
            with pytest.raises(ckptfmt.StorageError, match="replaced while it was open") as caught:
                read()
            assert caught.value.errno == errno.ESTALE


def test_a_source_keeps_its_bytes_whatever_happens_to_its_name(versions, tmp_path):
    old, new = versions
    with ckptfmt.load(old) as checkpoint:
        for change in (
            lambda: old.chmod(0o400),
            lambda: os.link(old, tmp_path / "link"),
            lambda: os.replace(new, old),
            (tmp_path / "link").unlink,
        ):
            change()
            assert (checkpoint.weights["w0"].numpy() == 1).all()
