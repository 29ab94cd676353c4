"""Sharing chunks of work among the cores."""

import os
import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def worker_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # Beyond this, memory bandwidth is the limit, and each thread holds a chunk.
    return max(2, min(cores or 1, 8))


def for_each(work: Callable[[T], object], items: Iterable[T]) -> None:
    """Do the work on several threads, which take turns to draw the next item.

    The first error stops them all, and is raised here. Plain threads are used because
    concurrent.futures refuses work at exit, just when a background save must finish.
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

    helpers = []
    for _ in range(worker_count() - 1):
        helper = threading.Thread(target=run, name="ckptfmt-worker")
        try:
            helper.start()
        except RuntimeError:  # Out of threads, or Python is shutting down.
            break
        helpers.append(helper)
    run()
    for helper in helpers:
        while helper.is_alive():
            try:
                helper.join()
            except BaseException as error:  # An interrupt: the files must outlive the helpers.
                errors.append(error)
    if errors:
        raise errors[0]
