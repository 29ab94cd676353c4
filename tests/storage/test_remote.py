"""The store behind URLs, on S3 and on file systems that need no server."""

import gc
import os
import random
import signal
import subprocess
import sys
import tempfile
import traceback
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.spec import AbstractBufferedFile

import ckptfmt
from ckptfmt._model.errors import StorageError, UnsupportedError, UsageError
from ckptfmt._storage.stores import store_for
from ckptfmt._storage.stores.ranges import RangedFile
from ckptfmt._storage.stores.remote import part_size
from tests.s3 import ONE_SERVER, confined_to
from tests.storage.servers import answering, file_answer

pytestmark = ONE_SERVER

MB = 2**20
PART = part_size(0)
DATA = random.Random(0).randbytes(2 * PART + 1000)


class ClosingFile(AbstractBufferedFile):
    """Like adlfs's: it commits whatever it has when it is closed, or collected."""

    def _initiate_upload(self):
        self.blocks = []

    def _upload_chunk(self, final=False):
        self.blocks.append(self.buffer.getvalue())
        if final:
            MemoryFileSystem().pipe_file(self.path, b"".join(self.blocks))


class Closing(MemoryFileSystem):
    protocol = ("closing", "abfs")

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("closing://"))

    def _open(self, path, mode="rb", **options):
        return ClosingFile(self, path, mode) if mode == "wb" else super()._open(path, mode)


class Unknown(MemoryFileSystem):
    protocol = "unknown"


fsspec.register_implementation("closing", Closing, clobber=True)
fsspec.register_implementation("unknown", Unknown, clobber=True)


@pytest.fixture(params=["s3", "memory", "local", "closing"])
def folder(request, tmp_path):
    """One file system for each way to upload."""
    if request.param == "s3":
        return request.getfixturevalue("s3").url
    return f"{request.param}://{tmp_path}/{uuid.uuid4().hex}"


@pytest.fixture(autouse=True)
def private_temporary_folder(tmp_path_factory, monkeypatch):
    """Killed uploads leave notes there."""
    folder = str(tmp_path_factory.mktemp("notes"))
    monkeypatch.setenv("TMPDIR", folder)
    monkeypatch.setattr(tempfile, "tempdir", folder)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 2)


def put(url, data):
    store_for(url).upload(
        url, len(data), (data[at : at + 3 * MB] for at in range(0, len(data), 3 * MB))
    )


def get(url):
    return bytes(store_for(url).open(url).read())


@pytest.mark.parametrize("size", [0, 1, PART, len(DATA)])
def test_a_file_comes_back(folder, size):
    url = f"{folder}/a b[1]%20é.bin"
    put(url, b"old")
    put(url, DATA[:size])
    assert get(url) == DATA[:size]


def test_stat_and_list(folder):
    store = store_for(folder)
    assert (store.stat(f"{folder}/a"), store.list(folder)) == (None, {})
    with pytest.raises(FileNotFoundError, match="No such file"):
        store.open(f"{folder}/a")
    put(f"{folder}/a", b"one")
    put(f"{folder}/below/b", b"four")
    listed = store.list(f"{folder}/")
    assert listed == {name: store.stat(f"{folder}/{name}") for name in ("a", "below")}
    assert (listed["a"].is_folder, listed["a"].size, listed["below"].is_folder) == (False, 3, True)
    assert listed["a"].modified > 1e9
    with pytest.raises(StorageError, match="directory"):
        store.open(f"{folder}/below")
    store.remove_folder(f"{folder}/below")
    assert get(f"{folder}/below/b") == b"four"
    for _ in range(2):
        store.remove(f"{folder}/below/b")
        store.remove_folder(f"{folder}/below")
    assert list(store.list(folder)) == ["a"]
    assert store.stat(f"{folder}/below") is None


@pytest.mark.parametrize("failure", [ValueError("the caller's"), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize("sent", [10, PART + 10, len(DATA)])
def test_a_failed_upload_leaves_the_old_file(folder, failure, sent, request):
    def chunks():
        yield DATA[:sent]
        raise failure

    put(url := f"{folder}/a", b"old")
    with pytest.raises(type(failure)) as caught:
        store_for(url).upload(url, len(DATA), chunks())
    assert caught.value is failure
    failure.__traceback__ = None
    del caught
    gc.collect(1)
    assert (list(store_for(url).list(folder)), get(url)) == (["a"], b"old")
    assert not url.startswith("s3") or not request.getfixturevalue("s3").unfinished_uploads()


@pytest.mark.parametrize("size", [2, 4])
def test_an_upload_of_another_size_than_stated_is_refused(folder, size):
    with pytest.raises(UsageError, match="was given 3"):
        store_for(folder).upload(f"{folder}/a", size, [b"new"])
    assert store_for(folder).list(folder) == {}


@pytest.mark.parametrize("size", [0, 10_000 * PART, 10_000 * PART + 1, 5 * 2**40])
def test_parts_are_within_the_limits_of_s3(size):
    assert 5 * MB <= part_size(size) <= 5 * 2**30
    assert part_size(size) * 10_000 >= size


def test_a_replaced_file_is_not_mixed_with_the_old_one(folder):
    put(url := f"{folder}/a", DATA[:MB])
    file = store_for(url).open(url)
    assert file.read(10_000, 10) == DATA[10_000:10_010]
    put(url, DATA[MB : 2 * MB])
    with pytest.raises(StorageError, match="replaced while it was open"):
        file.read(500_000, 10)
    store_for(url).remove(url)
    with pytest.raises(StorageError):
        file.read(500_000, 10)
    file.close()
    with pytest.raises(UsageError, match="closed"):
        file.read(0, 1)


def test_threads_share_a_file(folder):
    put(url := f"{folder}/a", DATA[:MB])
    file = store_for(url).open(url)
    with ThreadPoolExecutor(4) as pool:
        pieces = pool.map(lambda at: bytes(file.read(at, 512)), range(0, MB, 512))
    assert b"".join(pieces) == DATA[:MB]


def fetches(spans):
    """The length of each request that these reads make."""
    lengths = []

    def fetch(start, end):
        lengths.append(end - start)
        return DATA[start:end]

    file = RangedFile("memory://a", len(DATA), fetch)
    assert all(file.read(at, size) == DATA[at : at + size] for at, size in spans)
    return lengths


def test_only_long_runs_of_small_reads_are_read_ahead():
    assert fetches([(0, 4096), (0, 8), (0, 5000), (0, 5000)]) == [4096, 904]
    assert fetches([(at, MB // 2) for at in range(0, 16 * MB, MB // 2)]) == [MB // 2] * 32
    assert fetches([(at, 30) for at in range(MB, 16 * MB, MB // 8)]) == [542] * 120
    tiny = fetches([(at, 400) for at in range(0, 4_000_000, 400)])
    assert len(tiny) < 120
    assert sum(tiny) <= 4_000_000 * 17 / 16


def test_reads_in_any_order_give_the_right_bytes():
    draw, at, spans = random.Random(1), 0, []
    for _ in range(5000):
        at = max(0, min(len(DATA), at + draw.randint(-3000, 10_000)))
        spans.append((at, min(draw.choice([0, 1, 100, 5000]), len(DATA) - at)))
    assert len(fetches(spans)) < len(spans) / 2


def test_a_save_by_another_client_shows_at_once(s3):
    store = store_for(s3.url)
    put(s3 / "a", b"one")
    before = store.list(s3.url)
    s3.direct.pipe({s3 / "a": b"two", s3 / "b": b"new"})
    assert list(store.list(s3.url)) == ["a", "b"]
    assert store.stat(s3 / "a").stamp != before["a"].stamp
    assert get(s3 / "a") == b"two"


@pytest.mark.parametrize(
    ("request_line", "size"),
    [("PUT .*partNumber=2", len(DATA)), ("POST .*uploadId", len(DATA)), ("PUT", MB)],
)
def test_a_dropped_upload_leaves_the_old_object(s3, impatient, request_line, size):
    put(s3 / "a", b"old")
    s3.proxy.cut(request_line, "request", after=MB // 2 if "PUT" in request_line else 0)
    with pytest.raises(StorageError, match="cannot write"):
        put(s3 / "a", DATA[:size])
    assert (get(s3 / "a"), s3.unfinished_uploads()) == (b"old", [])


def test_one_dropped_connection_is_survived(s3):
    s3.proxy.cut("PUT .*partNumber=2", "request", after=MB, times=1)
    put(s3 / "a", DATA)
    s3.proxy.cut("GET", "response", after=MB, times=1)
    assert get(s3 / "a") == DATA
    assert s3.proxy.cuts == 2


def test_a_short_read_is_refused(s3):
    put(s3 / "a", DATA[:MB])
    s3.proxy.cut("GET", "response", after=MB // 2)
    with pytest.raises(StorageError, match="asked for 1,048,576 bytes"):
        get(s3 / "a")


UPLOADER = """
import os, signal, sys
from ckptfmt._storage.stores import store_for

# A shell starts its background jobs with this signal ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)

def chunks():
    yield from [bytes(2**23)] * 3
    os.kill(os.getpid(), int(sys.argv[2]))
    yield from [bytes(2**23)] * 97

store_for(sys.argv[1]).upload(sys.argv[1], 100 * 2**23, chunks())
"""


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=lambda how: how.name)
def test_a_stopped_process_leaves_the_old_object(s3, how):
    put(s3 / "a", b"old")
    command = [sys.executable, "-c", UPLOADER, s3 / "a", str(how.value)]
    assert subprocess.run(command, capture_output=True, timeout=60).returncode == -how
    assert get(s3 / "a") == b"old"
    assert len(s3.unfinished_uploads()) == (how == signal.SIGKILL)


def test_wrong_or_absent_credentials_say_so(s3, monkeypatch):
    settings = fsspec.config.conf["s3"]
    monkeypatch.setitem(fsspec.config.conf, "s3", settings | {"key": "no", "secret": "no"})
    with pytest.raises(StorageError, match="check the credentials"):
        store_for(s3.url).stat(s3 / "a")
    monkeypatch.setitem(fsspec.config.conf, "s3", settings | {"skip_instance_cache": True})
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(StorageError, match="set AWS_ACCESS_KEY_ID"):
        store_for(s3.url).stat(s3 / "a")


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("nonesuch://a/b", "fsspec knows no nonesuch://"),
        ("simplecache::memory://a", "chained URLs"),
        ("zip://a.pt::memory://a.zip", "chained URLs"),
        ("unknown://a", "write to a local path"),
    ],
)
def test_what_cannot_be_done_safely_is_refused(url, message):
    with pytest.raises(UnsupportedError, match=message):
        put(url, b"new")


@pytest.mark.parametrize(
    ("absent", "url", "package"),
    [
        ("fsspec", "memory://a", "fsspec"),
        ("fsspec", "s3://a/b", "s3fs"),
        ("s3fs", "s3://a/b", "s3fs"),
    ],
)
def test_a_missing_package_gives_the_install_command(absent, url, package, monkeypatch):
    monkeypatch.setitem(sys.modules, absent, None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, "s3", raising=False)
    with pytest.raises(UnsupportedError, match=f"pip install {package}$"):
        store_for(url)


def test_secrets_are_not_echoed(monkeypatch):
    def fail(self, path):
        raise RuntimeError(f"no route to {url}")

    url = "unknown://me:hunter2@host/a?signature=hunter2"
    monkeypatch.setattr(Unknown, "info", fail)
    with pytest.raises(StorageError, match="no route to unknown://") as caught:
        store_for(url).open(url)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_the_next_upload_clears_a_killed_ones_parts_and_spares_a_live_ones(s3):
    command = [sys.executable, "-c", UPLOADER, s3 / "killed", str(signal.SIGKILL.value)]
    subprocess.run(command, capture_output=True, timeout=60)
    assert len(s3.unfinished_uploads()) == 1

    def chunks():
        yield DATA[:PART]
        put(s3 / "a", DATA[: PART + 1])
        yield DATA[PART:]

    store_for(s3.url).upload(s3 / "a", len(DATA), chunks())
    assert (get(s3 / "a"), s3.unfinished_uploads()) == (DATA, [])


def test_idle_parts_from_another_machine_are_cleared_for_the_same_key_only(s3, monkeypatch):
    for name in ("a", "ab"):
        target = {"Bucket": "tests", "Key": (s3 / name).removeprefix("s3://tests/")}
        target["UploadId"] = s3.direct.call_s3("create_multipart_upload", **target)["UploadId"]
        s3.direct.call_s3("upload_part", PartNumber=1, Body=b"part", **target)
    monkeypatch.setattr("ckptfmt._storage.stores.s3._IDLE_WHEN_ABANDONED", timedelta(minutes=-1))
    put(s3 / "a", DATA[: PART + 1])
    assert s3.unfinished_uploads() == [target["Key"]]


def test_the_next_upload_clears_a_killed_ones_hidden_file(tmp_path):
    url = f"local://{tmp_path}/out/a"
    command = [sys.executable, "-c", UPLOADER, url, str(signal.SIGKILL.value)]
    subprocess.run(command, capture_output=True, timeout=60)
    assert len(os.listdir(tmp_path / "out")) == 1
    put(url, b"new")
    assert os.listdir(tmp_path / "out") == ["a"]


@pytest.mark.parametrize("name", ["a.ckptfmt", "a.pt", "a.onnx", "a.safetensors"])
def test_one_file_on_s3_takes_no_right_to_list(run, tmp_path, name):
    objects = {}

    def answer(request):
        if request.command == "PUT":
            objects[request.path] = request.body
            return 200, {"ETag": '"new"'}, b""
        if request.path in objects:
            return file_answer(request, objects[request.path])
        return 403, {}, b"<Error><Code>AccessDenied</Code><Message>Denied</Message></Error>"

    ckptfmt.save(ckptfmt.Checkpoint(weights={"w": [1.0]}), local := tmp_path / "a.ckptfmt")
    with answering(answer) as port, confined_to(port):
        run("convert", local, url := f"s3://bucket/{name}")
        assert "--force" in run("convert", local, url, status=1).output
        run("diff", local, url)
        with pytest.raises(StorageError, match="check the credentials"):
            ckptfmt.load("s3://bucket/absent")
        with pytest.raises(StorageError, match="cannot list"):
            ckptfmt.convert(local, "s3://bucket/folder", format="huggingface")
    assert list(objects) == [f"/bucket/{name}"]


def test_a_zonal_bucket_is_only_read(monkeypatch):
    monkeypatch.setattr(Closing, "protocol", ("closing", "gs"))
    monkeypatch.setattr(Closing, "info", lambda self, path: {"locationType": "zone"})
    with pytest.raises(UnsupportedError, match="half-written"):
        put("closing://bucket/a", b"new")
