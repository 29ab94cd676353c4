"""The processes that save or restore one checkpoint together."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from ckptfmt._files import io
from ckptfmt._model.checkpoint import Checkpoint
from ckptfmt._model.errors import CheckpointError

T = TypeVar("T")


class Ranks:
    """One process alone. A framework's adapter derives the group of several from this."""

    rank, size = 0, 1

    def gather(self, value: T) -> list[T]:
        """Each rank's value, on every rank."""
        return [value]

    def side_channel(self, owner: object) -> "Ranks":
        """The same processes, on a channel that is for the owner's background thread alone."""
        return self

    def write(self, checkpoint: Checkpoint, path: str, *, fsync: bool, shard: int | None) -> None:
        """Save natively. `checkpoint` is this rank's view, and `shard` the maximum shard size."""
        io.save(checkpoint, path, format="ckptfmt", fsync=fsync, max_shard_size=shard)

    @contextmanager
    def together(self) -> Iterator[Callable[..., list[Any]]]:
        """A block that fails on every rank if it fails on one.

        It yields a function that waits for all to get that far, and raises if one didn't. It may
        be given a value, and returns each rank's.
        """
        is_settled = False

        def agree(value: Any = None, own: BaseException | None = None) -> list[Any]:
            nonlocal is_settled
            is_settled = True
            heard = self.gather((value, None if own is None else account_of(own)))
            failed = [(rank, failure) for rank, (_, failure) in enumerate(heard) if failure]
            # All raise the same kind of error, so that all go the same way afterwards.
            if failed and failed[0][0] != self.rank and isinstance(own, Exception | None):
                raise failure_on(failed[0][0], *failed[0][1])
            is_settled = False
            return [value for value, _ in heard]

        try:
            yield agree
        except BaseException as error:
            if not is_settled:
                agree(own=error)
            raise
        agree()


ALONE = Ranks()

Failure = tuple[type[CheckpointError], str]


def account_of(error: BaseException) -> Failure:
    """What another process needs to know of an error."""
    if isinstance(error, CheckpointError):
        return type(error), str(error)
    return CheckpointError, f"{type(error).__name__}: {error}"


def failure_on(rank: int, kind: type[CheckpointError], message: str) -> CheckpointError:
    return kind(f"on rank {rank}: {message}")
