"""HTTP, for reading. fsspec's reader pins no version, and calls any failure a missing file."""

import asyncio
import errno
import os
import re
import tempfile
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, suppress
from email.utils import parsedate_to_datetime
from random import SystemRandom
from typing import Any

import aiohttp
from fsspec.asyn import sync
from yarl import URL

from ckptfmt._model.blob import CHUNK
from ckptfmt._model.errors import UnsupportedError
from ckptfmt._storage.files import FileBlob, OpenFile, name_of, replaced_while_open
from ckptfmt._storage.stores.base import FileInfo
from ckptfmt._storage.stores.ranges import HEAD, RangedFile
from ckptfmt._storage.stores.remote import Entry, RemoteStore

_WHOLE, _PARTIAL, _OUT_OF_RANGE = 200, 206, 416
_ERRORS = {401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT, 410: errno.ENOENT}
_READ_ONLY = "HTTP is only read; write to a local path or to an object store"
# aiohttp's own limit is five minutes in all, which a large file needs more than.
_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=60)

# 501 and 505 say that the server will never do it.
_BUSY = {429, *range(500, 600)} - {501, 505}
# The seconds to wait before each new attempt, unless the server says how long.
_BACK_OFF = (0.25, 0.5, 1, 2, 4, 8)
_LONGEST_WAIT = 300

_Span = tuple[int, int]


class WebStore(RemoteStore):
    """A web server. Reads are pinned to the file's size and version."""

    def __init__(self, system: Any) -> None:
        # By default aiohttp requotes a redirect, which breaks its signature.
        client_options = {**system.client_kwargs, "requote_redirect_url": False}
        super().__init__(type(system)(client_kwargs=client_options))
        self._requoting_system = system

    def _stat(self, url: str) -> FileInfo:
        # A URL that is signed for GET refuses HEAD.
        async def ask() -> FileInfo:
            async with self._get(url, (0, 1)) as response:
                size = _whole_size(response) or 0
                return FileInfo(False, size, (size, _version(response)))

        info: FileInfo = sync(self._system.loop, ask)
        return info

    def _entries(self, url: str) -> Iterable[Entry]:
        return ()

    def _open(self, url: str) -> OpenFile:
        file: OpenFile = sync(self._system.loop, self._start_reading, url)
        return file

    def _remove(self, url: str) -> None:
        raise UnsupportedError(_READ_ONLY)

    def _upload(self, url: str, size: int, parts: Iterator[bytes]) -> None:
        raise UnsupportedError(_READ_ONLY, path=name_of(url))

    async def _start_reading(self, url: str) -> OpenFile:
        async with self._get(url, (0, HEAD)) as response:
            if response.status == _WHOLE:
                return await _download(response, url)
            size, version = _whole_size(response), _version(response)
            if size and version and _has_span(response, (0, min(HEAD, size))):
                return self._ranged_file(url, size, version, await _body(response))
        # Without a size and a version, only one response is sure to be of one file.
        async with self._get(url, None) as response:
            return await _download(response, url)

    def _ranged_file(self, url: str, size: int, version: str, head: bytes) -> RangedFile:
        async def fetch(start: int, end: int) -> bytes:
            async with self._get(url, (start, end)) as response:
                if (_whole_size(response), _version(response)) != (size, version):
                    raise replaced_while_open()
                if not _has_span(response, (start, end)):
                    raise OSError(errno.EIO, f"the server did not send the bytes {start}-{end - 1}")
                return await _body(response)

        loop = self._system.loop
        return RangedFile(url, size, lambda start, end: sync(loop, fetch, start, end), head=head)

    @asynccontextmanager
    async def _get(self, url: str, span: _Span | None) -> AsyncIterator[Any]:
        """Yield a good response for the bytes of a span or the whole file, once there is one."""
        response = await self._request(url, span)
        for back_off in _BACK_OFF:
            if response.status not in _BUSY:
                break
            wait = _seconds_to_wait(response, back_off)
            if wait > _LONGEST_WAIT:
                break
            response.release()
            await asyncio.sleep(wait)
            response = await self._request(url, span)
        async with response:
            if response.status not in ((_WHOLE, _PARTIAL, _OUT_OF_RANGE) if span else (_WHOLE,)):
                raise OSError(
                    _ERRORS.get(response.status, errno.EIO),
                    f"the server answered {response.status} {response.reason}",
                )
            yield response

    async def _request(self, url: str, span: _Span | None) -> Any:
        options = dict(self._system.kwargs)
        if "timeout" not in self._system.client_kwargs:
            options.setdefault("timeout", _TIMEOUT)
        options["headers"] = {**options.get("headers", {}), "Accept-Encoding": "identity"}
        if span:
            options["headers"]["Range"] = f"bytes={span[0]}-{span[1] - 1}"
        # A signature covers the query as it is spelled, which requoting would change.
        address = URL(url, encoded=True) if "?" in url else self._system.encode_url(url)
        session = await self._system.set_session()
        response = await session.get(address, **options)
        if not response.ok and response.history and re.search(r"[^!-~]", str(response.url)):
            # The server left a space or the like in its redirect, for the client to quote.
            response.release()
            session = await self._requoting_system.set_session()
            response = await session.get(address, **options)
        return response


def _seconds_to_wait(response: Any, back_off: float) -> float:
    """Return what Retry-After asks for, as a number or a date, or else about the back-off."""
    asked = response.headers.get("Retry-After", "").strip()
    if re.fullmatch("[0-9]+", asked):
        return float(asked)
    with suppress(ValueError):
        return max(0.0, float(parsedate_to_datetime(asked).timestamp()) - time.time())
    # Threads and ranks must not all return at once, and the run's own generator is left alone.
    return back_off * SystemRandom().uniform(0.5, 1)


def _version(response: Any) -> str | None:
    version: str | None = response.headers.get("ETag") or response.headers.get("Last-Modified")
    return version


def _whole_size(response: Any) -> int | None:
    """Return the size of the file, if the response tells it."""
    if response.headers.get("Content-Encoding", "") not in ("", "identity"):
        return None  # Its lengths count compressed bytes.
    if response.status == _WHOLE:
        size = response.headers.get("Content-Length", "")
    else:
        size = response.headers.get("Content-Range", "").rpartition("/")[2]
    return int(size) if re.fullmatch("[0-9]+", size) else None


def _has_span(response: Any, span: _Span) -> bool:
    sent: str = response.headers.get("Content-Range", "")
    return sent.startswith(f"bytes {span[0]}-{span[1] - 1}/")


async def _body(response: Any) -> bytes:
    """Return a response's bytes, or none if the line drops, so that they are asked for again."""
    try:
        return bytes(await response.read())
    except (aiohttp.ClientError, TimeoutError):
        return b""


async def _download(response: Any, url: str) -> FileBlob:
    """Copy a whole response into a temporary file."""
    with tempfile.TemporaryFile() as spool:
        async for data in response.content.iter_chunked(CHUNK):
            spool.write(data)
        spool.flush()
        return FileBlob(os.dup(spool.fileno()), name_of(url))
