import io
import pickle
import subprocess
import sys

import numpy as np
import pytest

import ckptfmt

PLUG_IN = """
import ckptfmt
from ckptfmt.converters import Format

def read(source):
    return ckptfmt.Checkpoint(weights={"w": source.tensor("uint8", [source.size - 4], 4)})

TOY = Format(name="toy", suffixes=(".toy",), summary="a toy",
             detect=lambda source: source.head.startswith(b"TOY!"), read=read)
"""


def test_a_plug_in_adds_a_format_and_a_broken_one_fails_alone(tmp_path):
    (tmp_path / "toy.py").write_text(PLUG_IN)
    (info := tmp_path / "toy-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: toy\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[ckptfmt.formats]\nbad = toy:NONE\ntoy = toy:TOY\n")
    (tmp_path / "in").write_bytes(b"TOY!\1\2")
    command = [sys.executable, "-m", "ckptfmt", "convert", "in", "out.npz"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "toy:NONE is skipped" in done.stderr
    assert np.load(tmp_path / "out.npz")["w"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("name", "format", "expected"),
    [
        ("a.PT", None, "torch"),
        ("a.pth.tar", None, "torch"),
        ("a.unknown", None, "ckptfmt"),
        ("a.pt", "onnx", "onnx"),
        ("a", "H5", "hdf5"),
    ],
)
def test_output_follows_the_option_then_the_suffix_and_input_its_content(
    tmp_path, name, format, expected
):
    ckptfmt.save(ckptfmt.Checkpoint(weights={"w": np.ones(1)}), tmp_path / name, format=format)
    assert ckptfmt.validate((tmp_path / name).rename(tmp_path / "lie.npz")).format == expected


def npy(value):
    np.save(stream := io.BytesIO(), value)
    return stream.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (bytes(500), "zeros"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b"GGUF\3\0\0\0", "GGUF"),
        (b"\x1c\0\0\0TFL3", "TensorFlow Lite"),
        (b"7z\xbc\xaf\x27\x1c", "7z x"),
        (npy(np.ones(2)), "one NumPy array"),
        (npy(np.ones(2)) * 2, "equinox"),
        (b'{"width": 2}\n' + npy(np.ones(2)), "equinox"),
        (npy({"w": np.ones(2)}), "allow_pickle"),
        (pickle.dumps({"a": 1}), "plain pickle has no arrays"),
        (bytes(40) + bytes.fromhex("57fb808b247547db"), "TensorFlow"),
        (b'model_checkpoint_path: "ckpt-1"', "'ckpt-1.index', which it needs"),
        (b"PK\3\4" + bytes(range(200)), "cut short"),
        (b"hello", "no format that ckptfmt reads"),
    ],
)
def test_lookalikes_are_named(tmp_path, content, message):
    (tmp_path / "model.pt").write_bytes(content)
    with pytest.raises(ckptfmt.CheckpointError, match=message):
        ckptfmt.load(tmp_path / "model.pt")


def test_a_folder_stands_for_its_only_checkpoint(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    ckptfmt.save(ckptfmt.Checkpoint(step=1), tmp_path / "a.safetensors")
    assert ckptfmt.load(tmp_path).step == 1
    ckptfmt.save(ckptfmt.Checkpoint(step=2), tmp_path / "b.pt")
    with pytest.raises(ckptfmt.UnsupportedError, match="name one of 'a.safetensors', 'b.pt'"):
        ckptfmt.load(tmp_path)


@pytest.mark.parametrize("name", ["model.gguf", "model.TFLITE", "model.engine"])
def test_a_name_that_promises_an_export_gets_no_native_file(tmp_path, name):
    checkpoint = ckptfmt.Checkpoint(weights={"w": [1.0]})
    with pytest.raises(ckptfmt.UsageError, match="doesn't export"):
        ckptfmt.save(checkpoint, tmp_path / name)
    assert not list(tmp_path.iterdir())
    ckptfmt.save(checkpoint, tmp_path / name, format="ckptfmt")
