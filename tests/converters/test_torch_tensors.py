"""Tensors as torch stores them, in both of its containers."""

import sys
import zipfile

import numpy as np
import pytest
import torch

import ckptfmt
from ckptfmt import Checkpoint, Group, InvalidFileError, Optimizer, UnsupportedError
from ckptfmt._frameworks.torch.memory_order import axis_order
from ckptfmt._model.blob import CHUNK
from ckptfmt._storage import zip_writer
from tests.converters.helpers import (
    anatomy,
    assert_is_torch_tensor,
    assert_returns_as_saved,
    assert_same_checkpoint,
    convert,
    flip_bit_in,
    notes_on,
    read_all,
    rezip,
    save,
    there_and_back,
    torch_bytes,
    torch_file,
    training_checkpoint,
)

LEGACY = {"_use_new_zipfile_serialization": False}
both_containers = pytest.mark.parametrize("options", [{}, LEGACY], ids=["zip", "legacy"])

DTYPES = [d.value for d in ckptfmt.DType if d.bits >= 8]


def assert_weights(path, expected):
    weights = ckptfmt.load(path).weights
    assert list(weights) == list(expected)
    for name, tensor in expected.items():
        assert_is_torch_tensor(weights[name], tensor)


def views():
    base = torch.arange(120.0).reshape(2, 3, 4, 5)
    complex = torch.complex(base[0, 0], base[1, 1])
    return {
        "whole": base,
        "offset": base[1],
        "element": base[1, 2, 3, 4],
        "transposed": base[1, 1].T,
        "permuted": base.permute(2, 0, 3, 1),
        "stepped": base[:, ::2, 1:, ::3],
        "expanded": base[0, 0, :, :1].expand(3, 4, 6),
        "overlapping": base.flatten().unfold(0, 7, 3),
        "diagonal": base[0, 1].diagonal(),
        "empty": base[:, 3:],
        "channels_last": base.contiguous(memory_format=torch.channels_last),
        "complex": complex,
        "conj": complex.conj(),
        "conj_transposed": complex.mH,
        "neg": base[0]._neg_view(),
    }


@both_containers
def test_every_dtype(tmp_path, options):
    bits = torch.arange(96, dtype=torch.uint8).reshape(2, 48)
    saved = {name: bits.clone().view(getattr(torch, name)) for name in DTYPES} | {"bool": bits > 9}
    assert_returns_as_saved(saved, tmp_path, **options)
    assert_weights(tmp_path / "source.pt", saved)


def test_a_float4_pair_is_two_elements(tmp_path):
    saved = {"w": torch.tensor([[0x21, 0x43]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)}
    weight = assert_returns_as_saved(saved, tmp_path).weights["w"]
    assert weight.numpy().astype(float).tolist() == [[0.5, 1, 1.5, 2]]


@both_containers
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_views_of_one_storage(tmp_path, options, protocol):
    checkpoint = assert_returns_as_saved(views(), tmp_path, pickle_protocol=protocol, **options)
    assert_weights(tmp_path / "source.pt", views())
    assert checkpoint.aliases == {}


def test_views_of_several_chunks(tmp_path):
    base = torch.arange(CHUNK // 4 + 3000, dtype=torch.int32)[: 1025 * 1025].reshape(1025, 1025)
    saved = {"transposed": base.T, "column": base[:, 7], "tail": base[1:]}
    assert_weights(torch_file(saved, tmp_path), saved)


@both_containers
def test_only_equal_views_are_tied(tmp_path, options):
    base = torch.eye(3)
    saved = {"a": base, "same": base.detach(), "transposed": base.T, "copy": base.clone()}
    assert assert_returns_as_saved(saved, tmp_path, **options).aliases == {"same": "a"}
    back = torch.load(tmp_path / "back.pt")
    assert [t.data_ptr() == back["a"].data_ptr() for t in back.values()] == [1, 1, 0, 0]


@both_containers
def test_tensors_saved_from_a_gpu(tmp_path, monkeypatch, options):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
        source = torch_file(views(), tmp_path, **options)
    assert b"cuda:3" in source.read_bytes()
    assert anatomy(torch.load(there_and_back(source))) == anatomy(views())


@pytest.mark.filterwarnings("ignore")
def test_a_file_from_a_big_endian_machine(tmp_path, monkeypatch):
    base = torch.arange(6.0).reshape(2, 3)
    saved = {str(dtype): base.to(dtype).T for dtype in (torch.bfloat16, torch.int64, torch.cfloat)}
    saved["quantized"] = torch.quantize_per_tensor(base, 0.5, 1, torch.qint32)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "byteorder", "big")
        source = torch_file(saved, tmp_path)
    # The data was not swapped in saving, so torch now reads other values, and so must we.
    by_torch = torch.load(source)
    assert anatomy(by_torch) != anatomy(saved)
    assert anatomy(torch.load(there_and_back(source))) == anatomy(by_torch)


@both_containers
def test_parameters_and_attributes(tmp_path, options):
    noted, noted_parameter = torch.ones(2), torch.nn.Parameter(torch.ones(2))
    noted.note = noted_parameter.note = "kept"
    saved = {
        "trained": torch.nn.Parameter(torch.ones(2)),
        "frozen": torch.nn.Parameter(torch.ones(2), requires_grad=False),
        "leaf": torch.ones(2, requires_grad=True),
        "noted": noted,
        "noted_parameter": noted_parameter,
    }
    checkpoint = assert_returns_as_saved(saved, tmp_path, **options)
    assert list(checkpoint.weights) == list(saved)
    assert checkpoint.kinds == dict.fromkeys(["trained", "frozen", "noted_parameter"], "parameter")


@pytest.mark.filterwarnings("ignore")
@both_containers
def test_sparse_tensors_are_kept_as_state_with_a_note(tmp_path, options):
    dense = torch.tensor([[0.0, 1.5], [2.0, 0.0]])
    odd = {
        "coo.weight": dense.to_sparse(),
        "csr.weight": dense.to_sparse_csr(),
    }
    checkpoint = assert_returns_as_saved({"fc.bias": torch.ones(2), **odd}, tmp_path, **options)
    assert list(checkpoint.weights) == ["fc.bias"]
    notes = notes_on(tmp_path / "source.pt")
    assert [name for name in odd if name not in notes] == []


def test_deflated_members(tmp_path):
    assert_weights(rezip(torch_file(views(), tmp_path), compression=zipfile.ZIP_DEFLATED), views())


@pytest.mark.parametrize("index", [slice(None), slice(2)], ids=["whole", "slice"])
def test_a_bad_crc_names_the_tensor(tmp_path, index):
    saved = {"model": {"a.weight": torch.ones(9), "b.weight": torch.arange(9.0)}}
    source = torch_file(saved, tmp_path)
    flip_bit_in(source, torch_bytes(saved["model"]["b.weight"]))
    weights = ckptfmt.load(source).weights
    assert weights["a.weight"][index].all()
    with pytest.raises(InvalidFileError, match="'b.weight' is damaged") as caught:
        weights["b.weight"][index]
    assert caught.value.tensor == "b.weight"
    assert_is_torch_tensor(
        ckptfmt.load(source, verify=False).weights["b.weight"],
        torch.load(source)["model"]["b.weight"],
    )


def test_a_damaged_pickle_is_refused_on_opening(tmp_path):
    source = torch_file({"some.weight": torch.ones(2)}, tmp_path)
    flip_bit_in(source, b"some.weight")
    with pytest.raises(InvalidFileError, match="CRC-32"):
        ckptfmt.load(source)


def test_crcs_that_were_turned_off_are_no_damage(tmp_path):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        source = torch_file(views(), tmp_path)
    with zipfile.ZipFile(source) as archive:
        assert not any(info.CRC for info in archive.infolist())
    assert_weights(source, views())


@pytest.mark.parametrize("data", [None, b"", bytes(7)], ids=["absent", "empty", "short"])
def test_a_storage_too_small_for_its_tensor(tmp_path, data):
    source = torch_file({"w": torch.ones(2)}, tmp_path)
    rezip(source, lambda name, old: data if name.endswith("data/0") else old)
    with pytest.raises(InvalidFileError):
        read_all(source)


def test_a_legacy_file_cut_short(tmp_path):
    source = torch_file({"w": torch.ones(2), "v": torch.ones(3)}, tmp_path, **LEGACY)
    data = source.read_bytes()
    for size in range(0, len(data), 3):
        source.write_bytes(data[:size])
        with pytest.raises(ckptfmt.CheckpointError):
            read_all(source)


def test_a_view_that_would_fill_the_disk(tmp_path):
    with pytest.raises(UnsupportedError, match="would expand"):
        ckptfmt.load(torch_file({"w": torch.ones(1).expand(2**40)}, tmp_path))


def test_torch_opens_a_dtype_that_it_lacks_as_bytes(tmp_path):
    weight = np.array([1, 2, 3], ckptfmt.DType.UINT4.numpy())
    path = save(Checkpoint(weights={"w": weight}), tmp_path / "out.pt")
    assert torch.load(path, mmap=True)["w"].tolist() == [0x21, 0x03]


@pytest.mark.parametrize("threshold", [0, 60, 1500])
@pytest.mark.parametrize("format", ["torch", "npz"])
def test_zip64(tmp_path, monkeypatch, format, threshold):
    monkeypatch.setattr(zip_writer, "_ZIP64_FROM", threshold)
    checkpoint = training_checkpoint()
    path = save(checkpoint, tmp_path / "out", format)
    assert b"PK\x06\x06" in path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
    assert_same_checkpoint(ckptfmt.load(path), checkpoint)
    by_torch = torch.load(convert(path, tmp_path / "out.pt"), mmap=True, weights_only=True)
    for name, tensor in checkpoint.weights.items():
        assert_is_torch_tensor(tensor, by_torch["model"][name])


@pytest.mark.parametrize("slots", [["exp_avg"], ["exp_avg", "grad"]])
def test_the_pickle_and_the_manifest_share_the_slots(tmp_path, slots):
    optimizer = Optimizer(
        groups=[Group(["w"])],
        slots={"w": {slot: np.full(64, 7, "uint8") for slot in slots}},
        roles={"grad": "gradient"},
    )
    path = tmp_path / "run.pt"
    ckptfmt.save(Checkpoint(weights={"w": np.ones(64)}, optimizers={"main": optimizer}), path)
    with zipfile.ZipFile(path) as archive:
        assert sum("/data/" in name for name in archive.namelist()) == 1 + len(slots)
    assert list(torch.load(path)["optimizer"]["state"][0]) == ["exp_avg"]

    # Opening reads no slot, and so can't see this damage.
    path.write_bytes(path.read_bytes().replace(bytes([7]) * 64, bytes(64)))
    with ckptfmt.load(path) as checkpoint, pytest.raises(ckptfmt.InvalidFileError, match="damaged"):
        checkpoint.optimizers["main"].slots["w"]["exp_avg"].numpy()


@both_containers
def test_the_order_in_memory_is_recorded(tmp_path, options):
    matrix = torch.arange(6.0).reshape(2, 3)
    source = torch_file({"a.weight": matrix, "b.weight": matrix.clone().T}, tmp_path, **options)
    for path in (source, there_and_back(source)):
        with ckptfmt.load(path) as checkpoint:
            assert axis_order(checkpoint.weights["a.weight"]) is None
            assert axis_order(checkpoint.weights["b.weight"]) == (1, 0)
            assert_is_torch_tensor(checkpoint.weights["b.weight"], matrix.T)
