"""What is to be new at a URL replaces nothing, whoever else writes there."""

import contextvars
import uuid

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import ckptfmt
from ckptfmt._native.folder_writer import MANIFEST
from ckptfmt._storage.stores import store_for
from ckptfmt._storage.stores.exclusive import TakenError, creating
from ckptfmt._storage.stores.remote import RemoteStore
from ckptfmt.torch import StorageWriter
from tests.s3 import ONE_SERVER, confined_to
from tests.storage.servers import answering
from tests.storage.test_remote import DATA, folder, get, put  # noqa: F401

pytestmark = ONE_SERVER


def error(status, code):
    return status, {}, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()


@pytest.fixture
def local(tmp_path):
    ckptfmt.save(ckptfmt.Checkpoint(weights={"w": [1.0]}), tmp_path / "a.ckptfmt")
    return tmp_path / "a.ckptfmt"


@pytest.mark.parametrize("size", [10, len(DATA)])
def test_a_file_that_appears_during_an_upload_stays(folder, size, request):  # noqa: F811
    url = f"{folder}/a"

    def chunks():
        yield DATA[:size]
        put(url, b"first")

    with creating(url), pytest.raises(TakenError, match="exists already"):
        store_for(url).upload(url, size, chunks())
    assert (list(store_for(url).list(folder)), get(url)) == (["a"], b"first")
    assert not url.startswith("s3") or not request.getfixturevalue("s3").unfinished_uploads()


@pytest.mark.parametrize("name", ["a.ckptfmt", "a.onnx", "a.toml"])
def test_an_object_that_cannot_be_seen_is_replaced_only_by_force(run, local, name):
    objects = {}

    def answer(request):
        if request.command != "PUT":
            return error(403, "AccessDenied")
        if request.headers["If-None-Match"] == "*" and request.path in objects:
            return error(412, "PreconditionFailed")
        objects[request.path] = request.body
        return 200, {"ETag": '"new"'}, b""

    url, key = f"s3://bucket/{name}", f"/bucket/{name}"
    command = ("schema", local, "-o", url) if name == "a.toml" else ("convert", local, url)
    with answering(answer) as port, confined_to(port):
        run(*command)
        objects[key] = b"old"
        assert "exists already; --force replaces it" in run(*command, status=1).output
        assert objects == {key: b"old"}
        run(*command, "--force")
    assert objects[key] != b"old"


def test_a_server_without_conditions_is_written_to(run, local):
    written = []

    def answer(request):
        if request.command != "PUT":
            return error(403, "AccessDenied")
        if "If-None-Match" in request.headers:
            return error(501, "NotImplemented")
        written.append(request.path)
        return 200, {"ETag": '"new"'}, b""

    with answering(answer) as port, confined_to(port):
        run("convert", local, "s3://bucket/a.ckptfmt")
    assert written == ["/bucket/a.ckptfmt"]


def filled(value, step):
    weights = {"same": np.zeros(100, np.uint8), "own": np.full(100, value, np.uint8)}
    return ckptfmt.Checkpoint(weights=weights, step=step)


@pytest.mark.parametrize("scheme", ["s3", "memory"])
@pytest.mark.parametrize("is_one_run", [False, True])
@pytest.mark.parametrize(("shard", "upload"), [(None, 0), (100, 0), (100, 1), (100, 2)])
def test_two_saves_of_one_step_both_stay(scheme, is_one_run, shard, upload, request, monkeypatch):
    """A second process makes a whole save just before one of the first one's uploads."""
    url = request.getfixturevalue("s3").url if scheme == "s3" else f"memory://{uuid.uuid4().hex}"
    slow, quick = (ckptfmt.Manager(url, max_shard_size=shard) for _ in range(2))
    if is_one_run:
        slow.save(filled(0, step=1))
        quick.load().close()
    paths, uploads, real = {}, [], RemoteStore.upload

    def overtaken(store, target, *arguments):
        if not target.endswith(".unfinished"):
            uploads.append(target)
            if len(uploads) == upload + 1:
                paths[1] = quick.save(filled(1, step=2))
        real(store, target, *arguments)

    monkeypatch.setattr(RemoteStore, "upload", overtaken)
    paths[2] = slow.save(filled(2, step=2))
    for value in (1, 2):
        assert ckptfmt.validate(paths[value]).ok
        with ckptfmt.load(paths[value]) as saved:
            assert np.array_equal(saved.weights["own"], np.full(100, value))
    with ckptfmt.Manager(url).load() as resumed:
        assert np.array_equal(resumed.weights["own"], np.full(100, 2))


def test_a_distributed_save_that_loses_spares_the_winners_shards():
    url = f"memory://{uuid.uuid4().hex}/a.ckptfmt"

    class Overtaken(StorageWriter):
        def finish(self, *arguments, **options):
            contextvars.Context().run(ckptfmt.save, filled(1, step=2), url, max_shard_size=100)
            super().finish(*arguments, **options)

    with (
        creating(f"{url}/{MANIFEST}"),
        pytest.raises(dcp.CheckpointException, match="exists already"),
        pytest.warns(UserWarning, match="torch.distributed is"),
    ):
        dcp.save({"model": {"w": torch.ones(3)}}, storage_writer=Overtaken(url))
    assert ckptfmt.diff(url, filled(1, step=2)).equal
