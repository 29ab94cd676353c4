"""Keeping the garbage collector from deadlocking h5py on a remote file.

h5py holds one global lock while it reads, and takes that lock to free any of its objects. The
bytes of a remote file come from another thread, which would wait for ever if it collected one.
"""

import gc
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from ckptfmt._storage.files import is_url
from ckptfmt._storage.source import Source


class _Pause:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders, self._was_enabled = 0, False

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            if not self._holders:
                self._was_enabled = gc.isenabled()
                gc.disable()
            self._holders += 1
        try:
            _outwait_collection()
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders and self._was_enabled:
                    gc.enable()


_pause = _Pause()


def collector_paused(source: Source) -> AbstractContextManager[None]:
    """A file object may be a remote one too."""
    return _pause.held() if source.path is None or is_url(source.path) else nullcontext()


class _Cycle:
    def __init__(self) -> None:
        self.itself = self


def _outwait_collection() -> None:
    """`gc.collect` does nothing while another thread is collecting, which a probe shows."""
    for _ in range(10_000):
        probe = weakref.ref(_Cycle())
        gc.collect(0)
        if probe() is None:
            return
        time.sleep(0.001)
