"""The Hugging Face Hub, for reading. It limits calls of its API far more than downloads."""

import errno
from typing import Any

from huggingface_hub import constants
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    http_backoff,
)

from ckptfmt._storage.files import OpenFile, replaced_while_open
from ckptfmt._storage.stores.generic import GenericStore
from ckptfmt._storage.stores.ranges import HEAD, RangedFile
from ckptfmt._storage.stores.remote import path_in_system, require_file

_WHOLE, _OUT_OF_RANGE = 200, 416


class HubStore(GenericStore):
    """A repository whose files are downloaded by range, and known by their ETag."""

    def _forget(self, path: str) -> None:
        # Without a path it would also forget that the repository exists, and ask again.
        self._system.invalidate_cache(path)

    def _open(self, url: str) -> OpenFile:
        with self._turn:
            size = require_file(self._stat(url)).size
            address = self._system.url(path_in_system(url))
        if not size:
            return RangedFile(url, 0, lambda start, end: b"")
        first = self._get(address, 0, min(HEAD, size))
        version = first.headers.get("ETag")

        def fetch(start: int, end: int) -> bytes:
            response = self._get(address, start, end)
            if response.headers.get("ETag") != version:
                raise replaced_while_open()
            return _body(response, start, end, size)

        return RangedFile(url, size, fetch, head=_body(first, 0, min(HEAD, size), size))

    def _get(self, address: str, start: int, end: int) -> Any:
        headers = build_hf_headers(token=self._system.token)
        headers |= {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        response = http_backoff("GET", address, headers=headers, timeout=timeout)
        if response.status_code == _OUT_OF_RANGE:
            raise replaced_while_open()
        hf_raise_for_status(response)
        return response


def _body(response: Any, start: int, end: int, size: int) -> bytes:
    """Return the bytes that were asked for, of a file that must still have this size."""
    body = bytes(response.content)
    if response.status_code == _WHOLE:  # A mirror may not heed ranges.
        if len(body) != size:
            raise replaced_while_open()
        return body[start:end]
    span, _, whole_size = response.headers.get("Content-Range", "").partition("/")
    if span != f"bytes {start}-{end - 1}":
        raise OSError(errno.EIO, f"the server did not send the bytes {start}-{end - 1}")
    if whole_size != str(size):
        raise replaced_while_open()
    return body
