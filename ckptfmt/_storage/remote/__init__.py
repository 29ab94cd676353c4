"""Files by URL, through fsspec."""

from ckptfmt._storage.remote.store import Remote

__all__ = ["Remote"]
