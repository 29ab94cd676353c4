"""Bytes that one CRC covers from end to end."""

import threading
from abc import abstractmethod
from collections.abc import Iterator

from ckptfmt._model.blob import Blob, Bytes


class CheckedWhole(Blob):
    """Bytes that are checked as a whole, before any part of them is handed out."""

    def __init__(self, data: Blob, *, verify: bool) -> None:
        self._data, self.size = data, data.size
        self._wants_check = self._unproven = verify
        self._lock = threading.Lock()

    def _start_crc(self) -> int:
        return 0

    @abstractmethod
    def _extend(self, data: Bytes, crc: int) -> int:
        """Return the CRC after these further bytes."""

    @abstractmethod
    def _check(self, crc: int) -> None:
        """Raise unless this is the CRC that all the bytes should have."""

    def read_into(self, buffer: memoryview, offset: int) -> None:
        if self._wants_check and len(buffer) == self.size:
            crc = self._start_crc()
            self._data.read_into(buffer, 0)
            self._check(self._extend(buffer, crc))
            self._unproven = False
            return
        with self._lock:
            if self._unproven:
                for _ in self.chunks():
                    pass
        self._data.read_into(buffer, offset)

    def chunks(self) -> Iterator[memoryview]:
        crc, left = self._start_crc(), self.size
        for chunk in self._data.chunks():
            left -= len(chunk)
            if self._wants_check:
                crc = self._extend(chunk, crc)
                if not left:
                    self._check(crc)
                    self._unproven = False
            yield chunk
