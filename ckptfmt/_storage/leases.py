"""Reading a file through a map, which a read lease makes safe.

A map saves a copy, but a mapped file that is cut short kills the process, and one that is
overwritten changes values that were already checked. While Linux grants a read lease, whoever
opens the file for writing has to wait: until the lease ends, or by default for 45 seconds.
"""

import fcntl
import math
import mmap
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from ckptfmt._model.blob import Blob
from ckptfmt._storage import kernel
from ckptfmt._storage.descriptors import is_scarce
from ckptfmt._storage.files import FileBlob, stamp_of
from ckptfmt._storage.signals import signals_deferred

# Each takes two descriptors, and keeps its file open.
_MOST_LEASES = 16
# A writer that comes after a lease was confirmed still has to wait for a second at least.
_FRESH_SECONDS = 0.25


class Lease:
    """A mapped file that nobody has written to since it was opened."""

    def __init__(self, descriptor: int, pages: mmap.mmap) -> None:
        self._descriptor, self._pages = descriptor, pages
        self._confirmed = -math.inf

    def use(self, offset: int, size: int, work: Callable[[memoryview], bool]) -> bool:
        """Call a function with some of the file's bytes, and return whether it succeeded.

        It has not if a writer is waiting, or if the disk can't deliver the bytes. An ordinary
        read then gives the values, or the error. The function must ask `holds` just before each
        access.
        """
        data = memoryview(self._pages)[offset : offset + size]
        try:
            return self.holds() and kernel.map_in(data) and work(data) and self.holds()
        finally:
            kernel.map_out(data)  # Mapped pages count as our memory.

    def holds(self) -> bool:
        """Tell whether the file is sure to stay as it is for the next moments.

        The kernel's answer may be old by the time that we have it: a thread of this process can
        wait for the lease with the interpreter's lock in hand, as one in `torch.save` does.
        """
        now = time.monotonic()
        if now - self._confirmed < _FRESH_SECONDS:
            return True
        if fcntl.fcntl(self._descriptor, fcntl.F_GETLEASE) == fcntl.F_RDLCK:
            self._confirmed = now
        return time.monotonic() - self._confirmed < _FRESH_SECONDS


class Leases:
    """The leases of one job, each taken when its file is first read. Any thread may ask for one."""

    def __init__(self) -> None:
        self._leases: dict[Blob, Lease] = {}
        self._refused: set[object] = set()
        self._lock = threading.Lock()
        self._stack = ExitStack()

    def on(self, file: Blob) -> Lease | None:
        """Return the lease on a file, or None if none can be had."""
        if not isinstance(file, FileBlob):
            return None
        with self._lock:
            is_new = file not in self._leases and file.stamp not in self._refused
            if is_new and len(self._leases) < _MOST_LEASES:
                try:
                    self._leases[file] = self._take(file)
                except OSError:  # The file is another user's, or someone has it open for writing.
                    self._refused.add(file.stamp)
            return self._leases.get(file)

    def _take(self, file: FileBlob) -> Lease:
        # On a network, another machine may write without asking.
        if not kernel.is_on_local_disk(file.descriptor) or is_scarce(file):
            raise OSError("no lease is to be had here")
        with ExitStack() as stack:
            # Opened anew, since all the copies of a descriptor would share one lease.
            descriptor = os.open(f"/proc/self/fd/{file.descriptor}", os.O_RDONLY)
            stack.callback(os.close, descriptor)
            # A waiting writer sends SIGIO, which kills. SIGURG is ignored unless a program asks
            # for it, and none is sent once the descriptor has no owner.
            fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            stack.callback(_release, descriptor)
            fcntl.fcntl(descriptor, fcntl.F_SETOWN, 0)
            if stamp_of(os.fstat(descriptor)) != file.stamp:
                raise OSError("the file has changed")
            pages = mmap.mmap(descriptor, 0, prot=mmap.PROT_READ)
            stack.callback(_unmap, pages)
            kernel.use_huge_pages(memoryview(pages))  # The disk is then read in larger pieces.
            self._stack.push(stack.pop_all())
        return Lease(descriptor, pages)

    def close(self) -> None:
        if not self._leases:
            return
        with signals_deferred():  # A lease that is left would stall the next writer.
            self._leases.clear()
            self._stack.close()


def _unmap(pages: mmap.mmap) -> None:
    with suppress(BufferError):  # A traceback has a view of it, and will take it along.
        pages.close()


def _release(descriptor: int) -> None:
    """End a lease. Closing would not, if a process has been forked meanwhile."""
    with suppress(OSError):  # It has run out.
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
