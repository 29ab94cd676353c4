"""Keeping the garbage collector out of the way while many objects are made."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# With fewer, the collector's passes don't matter.
_MANY = 2_000


@contextmanager
def gc_paused(count: int) -> Iterator[None]:
    """Around a short burst that makes objects for this many tensors, and no garbage.

    The collector would walk the whole heap several times meanwhile, which takes as long as the
    work itself.
    """
    if count < _MANY or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
