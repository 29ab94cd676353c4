"""The store behind every URL."""

import io
from collections.abc import Iterable, Iterator
from contextlib import suppress

from ckptfmt._model.blob import Bytes
from ckptfmt._model.errors import UsageError
from ckptfmt._storage.files import OpenFile
from ckptfmt._storage.remote.connecting import driver_for
from ckptfmt._storage.remote.failures import reporting
from ckptfmt._storage.stores import FileInfo, Store
from ckptfmt._storage.threads import for_each

# S3's limits are 5 MiB and 10,000.
_SMALLEST_PART = 2**23
_MOST_PARTS = 10_000


class Remote(Store):
    def __init__(self, url: str) -> None:
        with reporting("connect", url):
            self._driver = driver_for(url)

    def facts(self, path: str) -> FileInfo | None:
        with suppress(FileNotFoundError), reporting("look for it", path):
            return self._driver.facts(path)
        return None

    def listing(self, folder: str) -> dict[str, FileInfo]:
        with suppress(FileNotFoundError), reporting("list", folder):
            return self._driver.listing(folder)
        return {}

    def open(self, path: str) -> OpenFile:
        with reporting("read", path):
            return self._driver.open(path)

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError), reporting("delete", path):
            self._driver.remove(path)

    def remove_folder(self, folder: str) -> None:
        with suppress(FileNotFoundError), reporting("delete", folder):
            self._driver.remove_folder(folder)

    def upload(self, path: str, size: int, chunks: Iterable[Bytes]) -> None:
        """Replace a file whole, or not at all.

        If the answer to the last request is lost, this fails though the new file is in place.
        """
        length = part_size(size)
        with reporting("write", path):
            upload = self._driver.upload(path, size, -(-size // length))

        def send(numbered: tuple[int, bytes]) -> None:
            with reporting("write", path):
                upload.send(*numbered)

        try:
            with reporting("write", path):
                upload.begin()
            parts = enumerate(_parts(chunks, size, length))
            if upload.is_parallel:
                for_each(send, parts)
            else:
                for part in parts:
                    send(part)
            with reporting("write", path):
                upload.commit()
        except BaseException:
            with suppress(Exception):  # The first failure says more.
                upload.abort()
            raise


def part_size(size: int) -> int:
    return max(_SMALLEST_PART, -(-size // _MOST_PARTS))


def _parts(chunks: Iterable[Bytes], size: int, length: int) -> Iterator[bytes]:
    """Parts of one length but for the last, as some servers demand."""
    part, total = io.BytesIO(), 0
    for chunk in chunks:
        rest = memoryview(chunk)
        total += len(rest)
        if total > size:
            break
        while rest:
            rest = rest[part.write(rest[: length - part.tell()]) :]
            if part.tell() == length:
                yield part.getvalue()
                part = io.BytesIO()
    if total != size:
        raise UsageError(f"an upload of {size:,} bytes was given {total:,}")
    if part.tell():
        yield part.getvalue()
