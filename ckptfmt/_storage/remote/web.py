"""HTTP, for reading. fsspec's reader pins no version, and calls any failure a missing file."""

import errno
import os
import re
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
from fsspec.asyn import sync
from yarl import URL

from ckptfmt._model.blob import CHUNK
from ckptfmt._model.errors import UnsupportedError
from ckptfmt._storage.files import FileBlob, OpenFile, name_of
from ckptfmt._storage.remote.driver import Driver, Upload, replaced
from ckptfmt._storage.remote.ranges import HEAD, RangedFile
from ckptfmt._storage.stores import FileInfo

_PARTIAL, _OUT_OF_RANGE = 206, 416
_ERRORS = {401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT, 410: errno.ENOENT}
_READ_ONLY = "HTTP is only read; write to a local path or to an object store"
# aiohttp's own limit is five minutes in all, which a large file needs more than.
_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=60)


class Web(Driver):
    def facts(self, url: str) -> FileInfo:
        # A URL that is signed for GET refuses HEAD.
        async def ask() -> FileInfo:
            async with self._get(url, (0, 1)) as response:
                size = _whole_size(response) or 0
                return FileInfo(False, size, (size, _version(response)))

        facts: FileInfo = sync(self.system.loop, ask)
        return facts

    def listing(self, url: str) -> dict[str, FileInfo]:
        return {}

    def open(self, url: str) -> OpenFile:
        file: OpenFile = sync(self.system.loop, self._open, url)
        return file

    def remove(self, url: str) -> None:
        raise UnsupportedError(_READ_ONLY)

    def upload(self, url: str, size: int, part_count: int) -> Upload:
        raise UnsupportedError(_READ_ONLY)

    async def _open(self, url: str) -> OpenFile:
        async with self._get(url, (0, HEAD)) as response:
            if response.status == 200:
                return await _download(response, url)
            size, version = _whole_size(response), _version(response)
            if size and version and _is_span(response, 0, min(HEAD, size)):

                def fetch(start: int, end: int) -> bytes:
                    data: bytes = sync(self.system.loop, self._fetch, url, start, end, pinned)
                    return data

                pinned = size, version
                return RangedFile(url, size, fetch, head=await _body(response))
        # Without a size and a version, only one response is sure to be of one file.
        async with self._get(url, None) as response:
            return await _download(response, url)

    async def _fetch(self, url: str, start: int, end: int, pinned: tuple[int, str]) -> bytes:
        async with self._get(url, (start, end)) as response:
            if (_whole_size(response), _version(response)) != pinned:
                raise replaced()
            if not _is_span(response, start, end):
                raise OSError(errno.EIO, f"the server did not send the bytes {start}-{end - 1}")
            return await _body(response)

    @asynccontextmanager
    async def _get(self, url: str, span: tuple[int, int] | None) -> AsyncIterator[Any]:
        options = dict(self.system.kwargs)
        if "timeout" not in self.system.client_kwargs:
            options.setdefault("timeout", _TIMEOUT)
        options["headers"] = {**options.get("headers", {}), "Accept-Encoding": "identity"}
        if span:
            options["headers"]["Range"] = f"bytes={span[0]}-{span[1] - 1}"
        session = await self.system.set_session()
        # A signature covers the query as it is spelled, which requoting would change.
        address = URL(url, encoded=True) if "?" in url else self.system.encode_url(url)
        async with session.get(address, **options) as response:
            if response.status not in ((200, _PARTIAL, _OUT_OF_RANGE) if span else (200,)):
                raise OSError(
                    _ERRORS.get(response.status, errno.EIO),
                    f"the server answered {response.status} {response.reason}",
                )
            yield response


def _version(response: Any) -> str | None:
    version: str | None = response.headers.get("ETag") or response.headers.get("Last-Modified")
    return version


def _is_plain(response: Any) -> bool:
    """Whether lengths and ranges count the file's bytes, and not compressed ones."""
    return response.headers.get("Content-Encoding", "") in ("", "identity")


def _whole_size(response: Any) -> int | None:
    if response.status == 200:
        size = response.headers.get("Content-Length", "")
    else:
        size = response.headers.get("Content-Range", "").rpartition("/")[2]
    return int(size) if re.fullmatch("[0-9]+", size) and _is_plain(response) else None


def _is_span(response: Any, start: int, end: int) -> bool:
    sent: str = response.headers.get("Content-Range", "")
    return sent.startswith(f"bytes {start}-{end - 1}/")


async def _body(response: Any) -> bytes:
    try:
        return bytes(await response.read())
    except (aiohttp.ClientError, TimeoutError):
        return b""


async def _download(response: Any, url: str) -> FileBlob:
    with tempfile.TemporaryFile() as spool:
        async for data in response.content.iter_chunked(CHUNK):
            spool.write(data)
        spool.flush()
        return FileBlob(os.dup(spool.fileno()), name_of(url))
