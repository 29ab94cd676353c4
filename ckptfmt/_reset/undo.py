"""Changing live objects so that a failure leaves them as they were."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from ckptfmt._model.errors import CheckpointError, RefusedError
from ckptfmt._storage.signals import signals_deferred

# What takes each change back, in the order of the changes.
Undo = list[Callable[[], object]]


@contextmanager
def undone_on_error() -> Iterator[Undo]:
    """Yield a list of steps, which are run in reverse if the block fails or is interrupted."""
    undo: Undo = []
    try:
        yield undo
    except BaseException:
        take_back(undo)
        raise


def take_back(undo: Undo) -> None:
    """Run the steps in reverse, every one of them."""
    with signals_deferred():
        for step in reversed(undo):
            with suppress(Exception):  # The first error is the one to report.
                step()


@contextmanager
def refusing(why: str) -> Iterator[None]:
    """Turn whatever the user's or a framework's code raises into a refusal."""
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        raise RefusedError(
            f"{why}: {type(error).__name__}: {error}. Nothing was changed."
        ) from error
