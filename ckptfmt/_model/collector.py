"""Keeping the garbage collector out of the way while many objects are made."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# With fewer, the collector's passes don't matter.
_MANY = 2_000


@contextmanager
def gc_paused(count: int) -> Iterator[None]:
    """Pause the collector around a burst that makes objects for so many tensors, and no garbage.

    It would walk the whole heap several times meanwhile. With torch imported, saving and loading
    10,000 or 100,000 small tensors then takes a third longer.
    """
    if count < _MANY or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
