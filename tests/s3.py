"""A real S3 server on loopback, SeaweedFS, which the tests start and stop.

A test module that uses the fixture `s3` sets `pytestmark = ONE_SERVER`.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path

import fsspec
import pytest

from tests.proxy import Proxy
from tests.required import missing

ONE_SERVER = pytest.mark.xdist_group("s3")
KEY, SECRET = "dummy-key", "dummy-secret"
NO_SERVER = "no S3 server: put SeaweedFS's weed on PATH, or install it as .ci/run does"
_PARTS = ("master", "volume", "filer", "s3")


class Bucket:
    """A folder of its own on the server. ckptfmt and child processes reach it through `proxy`.

    Attributes:
        direct: a client that goes around the proxy.
    """

    def __init__(self, direct, proxy):
        self.direct, self.proxy = direct, proxy
        self._prefix = uuid.uuid4().hex
        self.url = f"s3://tests/{self._prefix}"

    def __truediv__(self, name):
        return f"{self.url}/{name}"

    def names(self):
        return sorted(path.split("/", 2)[2] for path in self.direct.find(self.url))

    def unfinished_uploads(self):
        uploads = self.direct.list_multipart_uploads("tests")
        return [upload["Key"] for upload in uploads if self._prefix in upload["Key"]]


@contextmanager
def confined_to(port):
    """Leave the client libraries, here and in child processes, no other place to call."""
    endpoint = f"http://127.0.0.1:{port}"
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("AWS_", "FSSPEC_")) or name.upper().endswith("_PROXY"):
                patch.delenv(name)
        for name, value in {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_MAX_ATTEMPTS": "1",
            "FSSPEC_CONFIG_DIR": os.devnull,
        }.items():
            patch.setenv(name, value)
        # fsspec has read its settings already, and keeps a client for each set of them.
        patch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint})
        yield


def find_weed():
    """Return the path of SeaweedFS's program, or None."""
    return shutil.which("weed", path=Path(sys.prefix, "seaweedfs", "bin")) or shutil.which("weed")


@contextmanager
def serving(weed):
    """Run a server with the bucket "tests", and yield its port and a client."""
    # pytest's own folders have names too long for a socket.
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "w") as log:
        command, ports = _command(weed, folder)
        port = ports["s3.port"]
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        try:
            with confined_to(port):
                client = _when_ready(server, port, Path(log.name))
            yield port, client
        finally:
            server.kill()
            server.wait()
            for part in _PARTS:
                grpc_port = ports[f"{part}.port.grpc"]
                Path(f"/tmp/seaweedfs-{part}-grpc-{grpc_port}.sock").unlink(missing_ok=True)


@pytest.fixture(scope="session")
def s3_server():
    """A client of the server, and a proxy in front of it."""
    if (weed := find_weed()) is None:
        missing(NO_SERVER)
    with serving(weed) as (port, client), Proxy(port) as proxy:
        yield client, proxy


@pytest.fixture
def s3(s3_server):
    direct, proxy = s3_server
    proxy.reset()
    with confined_to(proxy.port):
        yield Bucket(direct, proxy)


def _command(weed, folder):
    identity = {
        "name": "tests",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin", "Read", "Write", "List", "Tagging"],
    }
    Path(folder, "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{part}.port{kind}" for part in _PARTS for kind in ("", ".grpc")]
    with ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in names]
        ports = {name: server.getsockname()[1] for name, server in zip(names, sockets, strict=True)}
    options = {
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 64,
        "volume.max": 200,
        "volume.preStopSeconds": 0,
        "s3": "true",
        "s3.config": f"{folder}/s3.json",
        "s3.iam": "false",
        "s3.port.iceberg": 0,
        "filer.localSocket": f"{folder}/f.sock",
        "s3.localSocket": f"{folder}/s.sock",
        **ports,
    }
    flags = [f"-{name}={value}" for name, value in options.items()]
    return [weed, "server", *flags], ports


def _when_ready(server, port, log):
    client = fsspec.filesystem("s3", use_listings_cache=False, skip_instance_cache=True)
    deadline = time.monotonic() + 90
    while server.poll() is None and time.monotonic() < deadline:
        try:
            socket.create_connection(("127.0.0.1", port)).close()
            client.makedirs("tests", exist_ok=True)
            for _ in range(2):  # The second write waits until the server is 15 seconds old.
                client.pipe_file("tests/ready", b"ready")
            return client
        except OSError:
            time.sleep(0.1)
    pytest.fail(f"SeaweedFS did not start:\n{log.read_text()[-2000:]}")
