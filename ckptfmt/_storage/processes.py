"""Processes that work on one checkpoint together, and fail together."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from ckptfmt._model.errors import CheckpointError, printable

T = TypeVar("T")


class Processes:
    """One process alone. A group of several overrides `rank`, `size` and `gather`."""

    rank, size = 0, 1

    def gather(self, value: T) -> list[T]:
        """Return each rank's value, on every rank."""
        return [value]

    @contextmanager
    def together(self) -> Iterator[Callable[..., list[Any]]]:
        """Run a block that fails on every rank if it fails on one.

        It yields a function that waits for all to get that far, and raises if one didn't. It may
        be given a value, and returns each rank's.
        """
        # Whether the ranks have learnt of a failure, or lost contact, and so meet no more.
        is_settled = False

        def agree(value: Any = None, error: BaseException | None = None) -> list[Any]:
            nonlocal is_settled
            is_settled = True
            reports = self.gather((value, None if error is None else account_of(error)))
            failures = [(rank, failure) for rank, (_, failure) in enumerate(reports) if failure]
            # All raise the same kind of error, so that all go the same way afterwards. An
            # interrupt or an exit stays one.
            if failures and isinstance(error, Exception | None):
                first_rank, failure = failures[0]
                if first_rank != self.rank:
                    raise failure_on(first_rank, *failure)
            is_settled = False
            return [value for value, _ in reports]

        try:
            yield agree
        except BaseException as error:
            if not is_settled:
                agree(error=error)
            raise
        agree()

    def from_first(self, work: Callable[[], T]) -> T:
        """Do some work on the first rank alone, and return its result, or raise, on every rank."""
        with self.together() as agree:
            result: T = agree(work() if self.rank == 0 else None)[0]
        return result


Failure = tuple[type[CheckpointError], str]


def account_of(error: BaseException) -> Failure:
    """Return what another process needs to know of an error."""
    if isinstance(error, CheckpointError):
        return type(error), str(error)
    return CheckpointError, printable(f"{type(error).__name__}: {error}")


def failure_on(rank: int, kind: type[CheckpointError], message: str) -> CheckpointError:
    """Return the error to raise here for one that `account_of` described on another rank."""
    return kind(f"on rank {rank}: {message}".split("\n"))
