"""One job at a time on another thread, whose error is never lost."""

import atexit
import sys
import threading
import traceback
from collections.abc import Callable


class Background:
    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None

    def start(self, job: Callable[[], object]) -> None:
        def run() -> None:
            try:
                job()
            except BaseException as error:
                self._error = error

        self.wait()
        atexit.register(self._report)
        # Python waits at exit for a thread that is no daemon.
        self._thread = threading.Thread(target=run, name="ckptfmt-save", daemon=False)
        self._thread.start()

    def wait(self) -> None:
        """Raises the job's error, once."""
        if self._thread is not None:
            self._thread.join()
            self._thread = None
            atexit.unregister(self._report)
        error, self._error = self._error, None
        if error is not None:
            raise error

    def _report(self) -> None:
        if self._error is not None:
            print("ckptfmt: the last background save failed:", file=sys.stderr)
            traceback.print_exception(self._error)
