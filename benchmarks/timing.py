"""Timing contestants against each other, so that a drift of the machine reaches all alike."""

import gc
import time
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple, TypeVar

Name = TypeVar("Name", bound=Hashable)


class Sample(NamedTuple):
    seconds: float
    # The peak of resident memory, for a whole process.
    megabytes: float | None = None


# Prepares, times its work, and, if it is passed True, checks the result.
Attempt = Callable[[bool], Sample]


def timed(work: Callable[..., object], *arguments: object) -> Sample:
    gc.collect()
    start = time.perf_counter()
    result = work(*arguments)
    seconds = time.perf_counter() - start
    del result  # Freeing what was asked for is no part of the job.
    return Sample(seconds)


def race(attempts: Mapping[Name, Attempt], rounds: int) -> dict[Name, list[Sample]]:
    """One round to warm up and check, and then `rounds` that count."""
    for attempt in attempts.values():
        attempt(True)
    names = list(attempts)
    samples: dict[Name, list[Sample]] = {name: [] for name in names}
    for number in range(rounds):
        first = number % len(names)
        order = names[first:] + names[:first]
        # Rotation alone would have each follow the same rival every time.
        for name in order[:1] + order[:0:-1] if number % 2 else order:
            samples[name].append(attempts[name](False))
    return samples
