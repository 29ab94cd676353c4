"""Where paths lead: to the local disk, or to whatever fsspec reaches."""

from ckptfmt._storage.files import is_url
from ckptfmt._storage.stores.base import FileInfo, Store
from ckptfmt._storage.stores.disk import DiskStore

__all__ = ["FileInfo", "Store", "store_for"]


def store_for(path: str) -> Store:
    """Return the store that holds a path or a URL."""
    if not is_url(path):
        return DiskStore()
    from ckptfmt._storage.stores.schemes import connect  # Local work never pays for it.

    return connect(path)
