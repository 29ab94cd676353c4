"""Every operation on URLs, against an S3 server."""

import gc
import json
import subprocess
import sys
import uuid

import fsspec
import h5py
import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import ckptfmt
import ckptfmt.torch
from ckptfmt._model.blob import Generated
from ckptfmt._model.dtypes import DType
from ckptfmt._native.folder_writer import MANIFEST
from ckptfmt._storage.stores.ranges import RangedFile
from tests.s3 import ONE_SERVER

pytestmark = ONE_SERVER

MB = 2**20
# What the HTTP headers of one response may take.
OVERHEAD = 1000


def trained(seed=0, width=4):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.Linear(width, width + 1))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(2, width)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


@pytest.fixture
def local(tmp_path):
    ckptfmt.torch.save(tmp_path / "run.ckptfmt", *trained(), step=1)
    return tmp_path / "run.ckptfmt"


@pytest.fixture
def memory():
    return f"memory://{uuid.uuid4().hex}"


def numbered(step, size=4):
    weights = {name: np.full(size, step, np.uint8) for name in "ab"}
    return ckptfmt.Checkpoint(weights=weights, step=step)


def step_at(url):
    assert ckptfmt.validate(url).ok
    with ckptfmt.load(url) as checkpoint:
        return checkpoint.step


@pytest.mark.parametrize("suffix", ["ckptfmt", "pt", "safetensors", "onnx", "h5", "npz"])
def test_each_container_there_and_back(s3, local, run, tmp_path, suffix):
    url, twin = s3 / f"run.{suffix}", tmp_path / f"twin.{suffix}"
    run("convert", local, url)
    assert "--force" in run("convert", local, url, status=1).output
    run("convert", local, twin)
    assert s3.direct.cat_file(url) == twin.read_bytes()
    assert json.loads(run("inspect", url, "--json").stdout)["step"] == 1
    run("validate", url)
    run("convert", url, s3 / "back.ckptfmt")
    run("convert", url, tmp_path / "back.ckptfmt")
    run("diff", s3 / "back.ckptfmt", local)
    run("diff", tmp_path / "back.ckptfmt", url)


def test_no_thread_collects_garbage_while_h5py_waits_for_bytes(memory, tmp_path, monkeypatch):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("w", data=np.random.default_rng(0).random(9000), compression="gzip")
    fsspec.filesystem("memory").put_file(tmp_path / "a.h5", f"{memory}/a.h5")
    under_lock, read_into = [], RangedFile.read_into

    def watched(*arguments):
        under_lock.extend([gc.isenabled()] * h5py._objects.phil._is_owned())
        read_into(*arguments)

    monkeypatch.setattr(RangedFile, "read_into", watched)
    assert ckptfmt.diff(f"{memory}/a.h5", tmp_path / "a.h5").equal
    assert set(under_lock) == {False}
    assert gc.isenabled()


def test_onnx_replaces_its_external_data(s3, monkeypatch):
    monkeypatch.setattr("ckptfmt.converters.onnx._files.EXTERNAL_FROM", 0)
    for step in (1, 2):
        ckptfmt.save(numbered(step, 5000), s3 / "a.onnx")
        assert (len(s3.names()), step_at(s3 / "a.onnx")) == (2, step)


@pytest.mark.parametrize("name", ["a.ckptfmt", "a.safetensors.index.json"])
def test_shards_replace_the_old_ones(s3, name):
    counts = []
    for step in (1, 2):
        ckptfmt.save(numbered(step, 5000), s3 / name, max_shard_size=6000)
        assert step_at(s3 / name) == step
        counts.append(len(s3.names()))
    assert counts[0] == counts[1] >= 3


def test_a_hugging_face_folder_with_parts(s3, tmp_path):
    for part in ("unet", "vae"):
        (folder := tmp_path / "model" / part).mkdir(parents=True)
        (folder / "config.json").write_text("{}")
        save_file({"w": np.ones(2)}, folder / "diffusion_pytorch_model.safetensors")
    (tmp_path / "model/model_index.json").write_text("{}")
    s3.direct.put(str(tmp_path / "model"), s3 / "model", recursive=True)
    ckptfmt.convert(s3 / "model", s3 / "copy", format="huggingface")
    with ckptfmt.load(s3 / "copy") as copy:
        assert len(copy.weights) == 2
    assert ckptfmt.diff(s3 / "copy", tmp_path / "model").equal


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_folder_of_torch_distributed(s3, tmp_path):
    from torch.distributed import checkpoint

    checkpoint.save({"model": trained()[0].state_dict()}, checkpoint_id=tmp_path / "dcp")
    s3.direct.put(str(tmp_path / "dcp"), s3 / "dcp", recursive=True)
    assert ckptfmt.diff(s3 / "dcp", tmp_path / "dcp").equal


def test_orbax_is_refused_by_name(s3):
    s3.direct.pipe_file(s3 / "run/7/default/_METADATA", b"{}")
    for url in (s3 / "run", s3 / "run/7"):
        with pytest.raises(ckptfmt.UnsupportedError, match="Orbax .* copy it"):
            ckptfmt.load(url)


def test_rules_schemas_and_reports(s3, local, run):
    run("convert", local, s3 / "a.ckptfmt", "--weights-only")
    run("schema", s3 / "a.ckptfmt", "-o", s3 / "schema.toml")
    run("validate", s3 / "a.ckptfmt", "--schema", s3 / "schema.toml", "--junit", s3 / "a.xml")
    assert b'failures="0"' in s3.direct.cat_file(s3 / "a.xml")

    with ckptfmt.load(local) as source:
        renamed = {f"net.{name}": np.asarray(w) for name, w in source.weights.items()}
    ckptfmt.save(ckptfmt.Checkpoint(weights=renamed), s3 / "b.npz")
    run("match", s3 / "b.npz", s3 / "a.ckptfmt", "-o", s3 / "rules.toml")
    run("reset", s3 / "b.npz", s3 / "a.ckptfmt", "--rules", s3 / "rules.toml", "-o", s3 / "c.npz")
    with ckptfmt.load(s3 / "c.npz") as result:
        assert np.array_equal(result.weights["net.0.bias"], renamed["net.0.bias"])


def test_a_file_is_reset_in_place(s3, local, run):
    ckptfmt.torch.save(s3 / "a.ckptfmt", *trained(seed=1), step=1)
    run("reset", s3 / "a.ckptfmt", local, "-o", s3 / "a.ckptfmt", "--force")
    with ckptfmt.load(s3 / "a.ckptfmt") as result:
        assert np.array_equal(result.weights["0.bias"], trained()[0][0].bias.detach())


@pytest.mark.parametrize("url", ["s3://tests/absent", "s3://absent/a", "s3://", "s3://b?d/a"])
def test_a_bad_url_gives_an_error_and_no_traceback(s3, run, url):
    assert run("inspect", url, status=1).output.startswith("error: ")


def test_a_live_model_is_restored(s3):
    saved, (model, optimizer) = trained(), trained(seed=1)
    ckptfmt.torch.save(s3 / "a.ckptfmt", *saved, step=1)
    assert ckptfmt.torch.restore(s3 / "a.ckptfmt", model, optimizer).step == 1
    saved_model, saved_optimizer = saved
    torch.testing.assert_close(model.state_dict(), saved_model.state_dict(), rtol=0, atol=0)
    actual, expected = optimizer.state_dict()["state"], saved_optimizer.state_dict()["state"]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_only_what_is_needed_is_fetched(s3, run, tmp_path):
    model, optimizer = trained(width=1000)
    ckptfmt.torch.save(url := s3 / "a.ckptfmt", model, optimizer, step=1)
    header = 8 + int.from_bytes(s3.direct.cat_file(url, start=0, end=8), "little")
    weights = sum(parameter.nbytes for parameter in model.parameters())
    for command, needed in [
        (["inspect", url], max(header, 4096)),
        (["convert", url, tmp_path / "a.pt", "--weights-only"], header + weights),
        (["validate", url], s3.direct.size(url)),
        (["convert", url, s3 / "a.safetensors"], s3.direct.size(url)),
    ]:
        s3.proxy.reset()
        run(*command)
        assert needed <= s3.proxy.fetched <= needed + OVERHEAD * len(s3.proxy.requests), command
        assert len(s3.proxy.requests) < 50


@pytest.mark.parametrize("suffix", ["ckptfmt", "pt", "onnx", "npz"])
def test_tiny_tensors_do_not_cost_a_request_each(s3, tmp_path, suffix):
    weights = {f"w{index}": np.full(300, index, np.float32) for index in range(1000)}
    ckptfmt.save(ckptfmt.Checkpoint(weights=weights), url := s3 / f"a.{suffix}")
    s3.proxy.reset()
    ckptfmt.convert(url, tmp_path / "a.safetensors")
    assert len(s3.proxy.requests) < 200


@pytest.mark.parametrize("shard", [None, 10 * MB])
@pytest.mark.parametrize("failure", ["exception", "dropped connection"])
def test_a_failed_save_loses_nothing(s3, monkeypatch, failure, shard):
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    ckptfmt.save(numbered(1), url := s3 / "a.ckptfmt", max_shard_size=shard)
    names = s3.names()

    def data():
        yield bytes(8 * MB)
        if failure == "exception" and any("uploads" in line for line in s3.proxy.requests):
            raise OSError("the disk is gone")
        yield bytes(MB)

    tensors = [ckptfmt.Tensor._lazy(DType.UINT8, (9 * MB,), Generated(9 * MB, data)) for _ in "ab"]
    new = ckptfmt.Checkpoint(weights=dict(zip("ab", tensors, strict=True)), step=2)
    if failure == "dropped connection":
        s3.proxy.cut("PUT .*partNumber=2", "request", after=MB // 2)
    with pytest.raises(ckptfmt.StorageError):
        ckptfmt.save(new, url, max_shard_size=shard)
    assert (step_at(url), s3.names(), s3.unfinished_uploads()) == (1, names, [])


def test_shards_outlive_a_commit_whose_answer_is_lost(s3, monkeypatch):
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    ckptfmt.save(numbered(1), url := s3 / "a.ckptfmt", max_shard_size=MB)
    s3.proxy.cut(f"PUT .*/{MANIFEST}", "response", after=50)
    with pytest.raises(ckptfmt.StorageError):
        ckptfmt.save(numbered(2), url, max_shard_size=MB)
    assert step_at(url) == 2


@pytest.mark.parametrize("options", [{}, {"background": True}, {"max_shard_size": MB}], ids=str)
def test_the_manager_keeps_the_newest(s3, options):
    reader = ckptfmt.Manager(s3.url)
    assert reader.steps() == []
    with ckptfmt.Manager(s3.url, keep_last=2, **options) as manager:
        for step in range(1, 5):
            manager.save(numbered(step))
    assert reader.steps() == [3, 4]
    assert {name.partition("/")[0] for name in s3.names()} == {
        f"step-0000000{step}.ckptfmt" for step in (3, 4)
    }
    largest = max(s3.direct.find(manager.path(4)), key=s3.direct.size)
    s3.direct.pipe_file(largest, s3.direct.cat_file(largest)[:-1] + b"?")
    with pytest.warns(ckptfmt.CheckpointWarning, match="skipped"), reader.load() as newest:
        assert newest.step == 3


def test_the_manager_does_not_take_an_outage_for_damage(s3):
    manager = ckptfmt.Manager(s3.url)
    for step in (1, 2):
        manager.save(numbered(step, MB))
    s3.proxy.cut("GET .*00000002", "response", after=MB // 2)
    with pytest.raises(ckptfmt.StorageError):
        manager.load()


LAST_SAVE = """
import sys, threading, numpy, ckptfmt
from ckptfmt._storage.stores.remote import RemoteStore

def upload_at_exit(*arguments, upload=RemoteStore.upload):
    threading.main_thread().join()
    upload(*arguments)

RemoteStore.upload = upload_at_exit
weights = {"w": numpy.ones(2**24, numpy.uint8)}
ckptfmt.Manager(sys.argv[1], background=True).save(ckptfmt.Checkpoint(weights=weights, step=5))
"""


def test_a_background_save_finishes_while_python_exits(s3, monkeypatch):
    # A name, unlike an address, is looked up in a thread pool, and those refuse work at exit.
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://localhost:{s3.proxy.port}")
    connector = {"use_dns_cache": False, "force_close": True, "keepalive_timeout": None}
    monkeypatch.setenv("FSSPEC_S3", json.dumps({"config_kwargs": {"connector_args": connector}}))
    done = subprocess.run(
        [sys.executable, "-c", LAST_SAVE, s3.url], capture_output=True, timeout=60
    )
    assert (done.returncode, done.stderr.decode()) == (0, "")
    assert step_at(s3 / "step-00000005.ckptfmt") == 5


def test_real_files_read_the_same_by_url(corpus, memory):
    folder, index = corpus
    smallest = {}
    for path in sorted(index, key=lambda path: (folder / path).stat().st_size, reverse=True):
        if (folder / path).is_file() and ckptfmt.validate(folder / path).ok:
            smallest[path.partition("/")[0]] = path
    assert len(smallest) > 5
    for path in smallest.values():
        fsspec.filesystem("memory").put_file(folder / path, f"{memory}/{path}")
        assert ckptfmt.diff(f"{memory}/{path}", folder / path).equal, path
