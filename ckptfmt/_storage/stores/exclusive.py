"""Writing a URL only if nothing is there.

A look beforehand is not enough: the writer may lack the right to look, and no lock keeps another
writer from coming in between.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ckptfmt._model.errors import RefusedError
from ckptfmt._model.options import Spelling
from ckptfmt._storage.files import is_url, name_of

_new_urls = ContextVar("new_urls", default=frozenset[str]())


class TakenError(RefusedError):
    """Something is at a URL that was to be new."""


@contextmanager
def creating(*paths: str) -> Iterator[None]:
    """Have a write to any of these that are URLs fail, within a block, if it would replace."""
    token = _new_urls.set(_new_urls.get().union(filter(is_url, paths)))
    try:
        yield
    finally:
        _new_urls.reset(token)


def must_be_new(path: str) -> bool:
    return path in _new_urls.get()


def taken(path: str) -> TakenError:
    advice = Spelling("--force replaces it", "another process is saving to this place")
    return TakenError(f"it exists already; {advice}", path=name_of(path))
