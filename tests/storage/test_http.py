"""Reading from web servers, which keep more or fewer of HTTP's promises."""

import random
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

import ckptfmt
from ckptfmt._model.errors import StorageError, UnsupportedError
from ckptfmt._storage.stores import store_for
from tests.storage.servers import answering, file_answer

DATA = random.Random(0).randbytes(100_000)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, status, headers = self.server, 200, {}
        if self.path not in server.files:
            self.send_error(403 if "private" in self.path else 404)
            return
        whole = body = server.files[self.path]
        if "version" not in server.lacks:
            headers["ETag"] = f'"{hash(whole)}"'
        if "ranges" not in server.lacks and "Range" in self.headers:
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            body, size = whole[first : last + 1], "*" if "size" in server.lacks else len(whole)
            status, span = (206, f"{first}-{first + len(body) - 1}") if body else (416, "*")
            headers["Content-Range"] = f"bytes {span}/{size}"
        if "size" not in server.lacks:
            headers["Content-Length"] = len(body)
        server.sent += len(body)
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[: server.most])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def web():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.lacks, server.sent, server.most = {"/a": DATA}, "", 0, None
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def opened(web, path="/a"):
    return store_for(web.url).open(web.url + path)


def test_only_the_ranges_asked_for_are_fetched(web):
    file = opened(web)
    assert (file.size, file.read(0, 8), file.read(9000, 9)) == (
        len(DATA),
        DATA[:8],
        DATA[9000:9009],
    )
    assert web.sent == 4096 + 9 + 512


@pytest.mark.parametrize("lacks", ["ranges", "size", "version", "ranges, size, version"])
def test_a_lesser_server_is_read_in_one_go(web, lacks):
    web.lacks = lacks
    file = opened(web)
    web.files["/a"] = DATA[::-1]
    assert (file.size, file.read(9000)) == (len(DATA), DATA[9000:])


@pytest.mark.parametrize("size", [0, 10])
def test_a_tiny_file(web, size):
    web.files["/a"] = DATA[:size]
    assert store_for(web.url).stat(f"{web.url}/a").size == size
    assert opened(web).read() == DATA[:size]


def test_a_replaced_file_is_refused(web):
    file = opened(web)
    web.files["/a"] = DATA[::-1]
    with pytest.raises(StorageError, match="replaced while it was open"):
        file.read()


def test_a_server_that_stops_heeding_ranges_is_refused(web):
    file = opened(web)
    web.lacks = "ranges"
    with pytest.raises(StorageError, match="did not send the bytes"):
        file.read(9000, 10)


@pytest.mark.parametrize("lacks", ["", "ranges"])
def test_a_body_that_is_cut_short_is_refused(web, lacks):
    web.lacks, web.most = lacks, 50_000
    with pytest.raises(StorageError, match="cannot read"):
        opened(web).read()


def test_a_signature_is_sent_as_it_is_spelled(web):
    web.files[path := "/a%20b?credential=x%2Fy&signature=%2B%3D"] = DATA
    assert opened(web, path).read() == DATA


def test_absent_is_told_from_forbidden(web):
    assert store_for(web.url).stat(f"{web.url}/b") is None
    with pytest.raises(StorageError, match="403 Forbidden") as caught:
        store_for(web.url).stat(f"{web.url}/private?signature=hunter2")
    assert "hunter2" not in str(caught.value)


def test_writing_is_refused(web):
    with pytest.raises(UnsupportedError, match="only read"):
        store_for(web.url).upload(f"{web.url}/a", 1, [b"a"])


def test_a_folder_of_shards_is_read_by_its_manifest(web, tmp_path):
    ckptfmt.save(ckptfmt.Checkpoint(weights={"w": list(range(9))}), tmp_path, max_shard_size=40)
    web.files = {f"/run/{path.name}": path.read_bytes() for path in tmp_path.iterdir()}
    assert ckptfmt.diff(f"{web.url}/run/ckptfmt.json", tmp_path).equal


@pytest.mark.parametrize(
    ("location", "requested"),
    [
        ("/cdn?name=%2A%3D%27a%27&sig=%7E%2F", "/cdn?name=%2A%3D%27a%27&sig=%7E%2F"),
        ("/a%3Ab%7E", "/a%3Ab%7E"),
        ("/not quoted", "/not%20quoted"),
    ],
)
def test_a_redirect_is_followed_as_it_is_spelled(location, requested):
    def answer(request):
        if request.path == "/a":
            return 307, {"Location": location}, b""
        return file_answer(request, DATA) if request.path == requested else (403, {}, b"")

    with answering(answer) as port:
        url = f"http://127.0.0.1:{port}/a"
        assert store_for(url).open(url).read() == DATA


@pytest.fixture
def waits(monkeypatch):
    """The seconds for which the store would have slept."""
    asked = []

    async def sleep(seconds):
        asked.append(seconds)

    monkeypatch.setattr("ckptfmt._storage.stores.web.asyncio", SimpleNamespace(sleep=sleep))
    return asked


def read_after(refusals):
    """Open a file, and read it while the server gives these answers first."""
    pending = []

    def answer(request):
        return (*pending.pop(0), b"") if pending else file_answer(request, DATA)

    with answering(answer) as port:
        url = f"http://127.0.0.1:{port}/a"
        file = store_for(url).open(url)
        pending += refusals
        return file.read()


def test_a_busy_server_is_asked_again_ever_later(waits):
    assert read_after([(status, {}) for status in (429, 500, 502, 503, 504)]) == DATA
    assert waits == sorted(waits)
    assert waits[-1] >= 8 * waits[0] > 0


def test_retry_after_is_heeded(waits):
    asked = ["7", "Thu, 01 Jan 1970 00:00:00 GMT", formatdate(time.time() + 200, usegmt=True)]
    assert read_after([(503, {"Retry-After": when}) for when in asked]) == DATA
    assert waits == [7, 0, pytest.approx(170, abs=30)]


@pytest.mark.parametrize(
    ("status", "headers", "count"),
    [(503, {}, 6), (429, {"Retry-After": "86400"}, 0), (501, {}, 0), (403, {}, 0)],
)
def test_a_lasting_refusal_ends_the_read(waits, status, headers, count):
    with pytest.raises(StorageError, match=f"answered {status}"):
        read_after([(status, headers)] * 7)
    assert len(waits) == count
