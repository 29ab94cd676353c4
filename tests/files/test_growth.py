"""Checkpoints past what one header, or a process's descriptors, can hold."""

import io
import os
import resource

import h5py
import numpy as np
import pytest

import ckptfmt
from ckptfmt import Checkpoint
from ckptfmt._model import limits


def numbered(count, middle="mlp", offset=0):
    weights = {f"h.{i}.{middle}.w": np.full(2, i + offset, "f4") for i in range(count)}
    return Checkpoint(weights=weights)


def first_values(checkpoint):
    return {name: tensor.numpy()[0] for name, tensor in checkpoint.weights.items()}


@pytest.fixture
def small_headers(monkeypatch):
    monkeypatch.setattr(limits, "HEADER_BYTES", 5_000)


@pytest.fixture
def few_descriptors():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = 2 * len(os.listdir("/dev/fd")) + 100
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, before[1]))
    yield limit
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


@pytest.mark.usefixtures("small_headers")
@pytest.mark.parametrize("large", [numbered(200), Checkpoint(state={"losses": [0.1] * 1000})])
def test_a_save_too_large_for_a_header_becomes_a_folder(tmp_path, large):
    ckptfmt.save(numbered(1), tmp_path / "replaced.ckptfmt")
    for name in ("new.ckptfmt", "replaced.ckptfmt"):
        ckptfmt.save(large, tmp_path / name)
        assert (tmp_path / name).is_dir()
        assert ckptfmt.diff(large, tmp_path / name).equal
    assert sorted(os.listdir(tmp_path)) == ["new.ckptfmt", "replaced.ckptfmt"]


@pytest.mark.usefixtures("small_headers")
def test_a_manager_goes_on_when_its_saves_outgrow_a_header(tmp_path):
    with ckptfmt.Manager(tmp_path, keep_last=1) as manager:
        for step, count in enumerate([1, 1000, 2000]):
            state = {"losses": [0.1] * count}
            manager.save(Checkpoint(weights=numbered(1).weights, state=state, step=step))
    with ckptfmt.load(tmp_path) as loaded:
        assert loaded.state["losses"] == [0.1] * 2000
    assert len(list(tmp_path.glob("*.ckptfmt"))) == 1


@pytest.mark.usefixtures("small_headers")
@pytest.mark.parametrize("format", ["safetensors", "huggingface"])
def test_other_folders_get_shards_whose_headers_fit(tmp_path, format):
    ckptfmt.save(numbered(200), tmp_path / "m", format=format)
    with ckptfmt.load(tmp_path / "m") as loaded:
        assert first_values(loaded) == first_values(numbered(200))


@pytest.mark.usefixtures("small_headers")
def test_what_must_be_one_file_is_refused_with_a_way_on(tmp_path):
    for destination in (io.BytesIO(), tmp_path / "a.safetensors"):
        with pytest.raises(ckptfmt.UnsupportedError, match="can become a folder"):
            ckptfmt.save(numbered(200), destination)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("format", ["ckptfmt", "safetensors"])
def test_no_manifest_is_written_that_could_not_be_read(tmp_path, monkeypatch, format):
    monkeypatch.setattr(limits, "MANIFEST_BYTES", 1_000)
    with pytest.raises(ckptfmt.UnsupportedError, match="over the limit of 1,000"):
        ckptfmt.save(numbered(50), tmp_path / "m", format=format, max_shard_size=100)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("format", ["safetensors", "huggingface"])
def test_more_shards_than_descriptors(tmp_path, few_descriptors, format):
    saved = numbered(few_descriptors + 10)
    ckptfmt.save(saved, tmp_path / "m", format=format, max_shard_size=8, fsync=False)
    assert ckptfmt.diff(tmp_path / "m", tmp_path / "m").equal
    with ckptfmt.load(tmp_path / "m") as loaded:
        assert first_values(loaded) == first_values(saved)
    with pytest.raises(ckptfmt.UsageError, match="closed"):
        list(loaded.weights.values())[-1].numpy()


def test_a_shard_that_was_replaced_before_its_reopening_is_refused(tmp_path, few_descriptors):
    options = {"format": "huggingface", "max_shard_size": 8, "fsync": False}
    ckptfmt.save(numbered(few_descriptors), tmp_path / "m", **options)
    with ckptfmt.load(tmp_path / "m") as loaded:
        ckptfmt.save(numbered(few_descriptors, offset=1), tmp_path / "m", **options)
        tensors = list(loaded.weights.values())
        assert tensors[0].numpy()[0] == 0
        with pytest.raises(ckptfmt.StorageError, match="replaced while it was open"):
            tensors[-20].numpy()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_dcp_folder_with_more_files_than_descriptors(tmp_path, few_descriptors):
    torch = pytest.importorskip("torch")
    dcp = pytest.importorskip("torch.distributed.checkpoint")
    weights = {f"w{i}": torch.full((2,), float(i)) for i in range(few_descriptors + 10)}
    writer = dcp.FileSystemWriter(tmp_path, single_file_per_rank=False, sync_files=False)
    dcp.save(weights, storage_writer=writer, no_dist=True)
    assert len(os.listdir(tmp_path)) > few_descriptors
    with ckptfmt.load(tmp_path) as loaded:
        for name, expected in weights.items():
            assert loaded.weights[name].numpy().tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("shape", "chunks"), [((5000,), (1,)), ((71, 101), (2, 3)), ((3, 5, 2500), (2, 1, 2))]
)
def test_hdf5_data_in_many_chunks(tmp_path, monkeypatch, shape, chunks):
    monkeypatch.setattr("ckptfmt.converters.hdf5.contents.CHUNK", 4_001)
    values = np.random.default_rng(0).normal(size=shape).astype(">f4")
    texts = [str(i).encode() for i in range(1100)]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("w", data=values, chunks=chunks)
        file.create_dataset("t", data=texts, chunks=(1,), dtype=h5py.string_dtype())
    with ckptfmt.load(tmp_path / "a.h5") as loaded:
        assert np.array_equal(loaded.weights["w"].numpy(), values)
        assert repr(texts) in repr(loaded.state)


def test_hdf5_chunks_that_were_never_written_count_as_expansion(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("w", (10**9,), "u1", chunks=(1,))
    with pytest.raises(ckptfmt.UnsupportedError, match="1,000,000,000 chunks"):
        ckptfmt.load(tmp_path / "a.h5")


def test_a_schema_names_new_names_however_many_weights_were_renamed(tmp_path):
    ckptfmt.schema(numbered(500), tmp_path / "schema.toml")
    report = ckptfmt.validate(numbered(500, "moe"), schema=tmp_path / "schema.toml")
    assert len(report.findings) == 1000
    assert report.findings[7].message.endswith("was it renamed to 'h.7.moe.w'?")
