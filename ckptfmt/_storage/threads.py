"""Sharing chunks of work among the cores."""

import _thread
import contextvars
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

T = TypeVar("T")

_chosen_count = contextvars.ContextVar("chosen_count", default=0)


@contextmanager
def using_workers(count: int) -> Iterator[None]:
    """Share the jobs of a block among so many threads, since they wait for more than a core."""
    token = _chosen_count.set(count)
    try:
        yield
    finally:
        _chosen_count.reset(token)


def worker_count() -> int:
    """Return how many threads share a job."""
    if chosen := _chosen_count.get():
        return chosen
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # Beyond this, memory bandwidth is the limit, and each thread holds a chunk.
    return max(2, min(cores or 1, 8))


class _Helper:
    """A thread that can be started and awaited anywhere.

    concurrent.futures refuses work at exit, just when a background save must finish. And
    `threading.Thread` takes global locks, which the code that a signal interrupted may hold.
    """

    def __init__(self, run: Callable[[], None]) -> None:
        self._run = run
        self._is_running = False
        self._finished = threading.Lock()
        self._finished.acquire()

    def start(self) -> None:
        # The context says how a message is to spell an option.
        _thread.start_new_thread(contextvars.copy_context().run, (self._main,))

    def _main(self) -> None:
        self._is_running = True
        try:
            self._run()
        finally:
            self._is_running = False
            self._finished.release()

    def join(self) -> None:
        """Wait for the work in hand. A helper that has not begun yet will find none left."""
        if self._is_running:
            self._finished.acquire()
        # A thread that frees the last torch tensor while Python exits aborts the process.
        self._run = lambda: None


def for_each(work: Callable[[T], object], items: Iterable[T]) -> None:
    """Do the work on several threads, which take turns to draw the next item.

    The first error stops them all, and is raised here.
    """
    pending, lock = iter(items), threading.Lock()
    errors: list[BaseException] = []

    def run() -> None:
        try:
            while not errors:
                with lock:
                    try:
                        item = next(pending)
                    except StopIteration:
                        return
                work(item)
                del item
        except BaseException as error:
            errors.append(error)

    helpers = [_Helper(run) for _ in range(worker_count() - 1)]
    try:
        with suppress(RuntimeError):  # Out of threads, or Python is shutting down.
            for helper in helpers:
                helper.start()
        run()
    except BaseException as error:
        errors.append(error)
    while helpers:
        try:
            helpers[-1].join()
            helpers.pop()
        except BaseException as error:  # An interrupt: the files must outlive the helpers.
            errors.append(error)
    if errors:
        raise errors[0]
