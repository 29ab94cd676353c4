"""A save that goes on in another thread, and whose outcome is never lost."""

import _thread
import atexit
import os
import sys
import traceback
from collections.abc import Callable
from multiprocessing.util import Finalize
from queue import SimpleQueue

from ckptfmt._model.errors import warn


class BackgroundJob:
    """Work that starts at once in a thread, and that Python waits for when it exits.

    A signal handler may start a job or wait for one, whatever the main thread was doing. So this
    takes no lock that the main thread could hold, which rules out `threading`'s threads and events.

    Args:
        work: returns the warnings that it has for the user.
    """

    def __init__(self, work: Callable[[], list[str]]) -> None:
        self._process = os.getpid()
        self._has_ended = False
        self._waiters: list[SimpleQueue[None]] = []
        self._error: BaseException | None = None
        self._warnings: list[str] = []
        self._unstarted = [work]
        _thread.start_new_thread(self._run, ())
        atexit.register(self._finish_at_exit)
        # A process that multiprocessing has forked runs these, and not atexit's functions.
        self._finalizer = Finalize(None, self._finish_at_exit, exitpriority=sys.maxsize)

    def _run(self) -> None:
        try:
            # The work's tensors must be freed before its end is announced: torch aborts the
            # process if a thread is freeing one while Python exits.
            self._warnings = self._unstarted.pop()()
        except BaseException as error:
            self._error = error
        self._has_ended = True
        while self._waiters:
            self._waiters.pop().put(None)

    @property
    def is_running(self) -> bool:
        """False also in a forked process, which has no such thread."""
        return not self._has_ended and self._process == os.getpid()

    def join(self) -> None:
        """Wait until the work has ended. An interrupt leaves everything as it was."""
        waiter: SimpleQueue[None] = SimpleQueue()
        self._waiters.append(waiter)
        if self.is_running:
            waiter.get()

    def report(self) -> None:
        """Raise the error of a job that has ended, or give its warnings, once."""
        atexit.unregister(self._finish_at_exit)
        self._finalizer.cancel()
        error, self._error = self._error, None
        warnings, self._warnings = self._warnings, []
        if self._process != os.getpid():
            return
        if error is not None:
            raise error
        for message in warnings:
            warn(message)

    def _finish_at_exit(self) -> None:
        self.join()
        try:
            self.report()
        except Exception as error:
            print("ckptfmt: the last background save failed:", file=sys.stderr)
            traceback.print_exception(error)
