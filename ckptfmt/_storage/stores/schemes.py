"""Choosing and connecting the store for a URL's scheme."""

import re
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any, ParamSpec, TypeVar

from ckptfmt._model.errors import UnsupportedError
from ckptfmt._storage.stores.base import Store
from ckptfmt._storage.stores.failures import reporting

P = ParamSpec("P")
T = TypeVar("T")

_CHAIN = re.compile(r"[^/]*::|[^?]*::[A-Za-z][\w+.-]*://|(simple|file|block)cache://")
_PACKAGES = {
    **dict.fromkeys(("s3", "s3a"), "s3fs"),
    **dict.fromkeys(("gs", "gcs"), "gcsfs"),
    **dict.fromkeys(("az", "abfs", "abfss"), "adlfs"),
    **dict.fromkeys(("http", "https"), "fsspec aiohttp"),
    **dict.fromkeys(("sftp", "ssh"), "fsspec paramiko"),
    "hf": "huggingface_hub",
}


def connect(url: str) -> Store:
    """Return the store for a URL. Each is imported only now, since it needs its own packages."""
    with reporting("connect", url):
        if _CHAIN.match(url):
            raise UnsupportedError(
                "chained URLs are not supported, since a cache would hide a new save; "
                "name the file itself"
            )
        system_class = _system_class(url.partition("://")[0])
        protocol = system_class.protocol
        protocols = {protocol} if isinstance(protocol, str) else set(protocol)
        if "s3" in protocols and hasattr(system_class, "call_s3"):
            from ckptfmt._storage.stores.s3 import S3Store

            return S3Store(_system_for(url, use_listings_cache=False))
        if "http" in protocols and hasattr(system_class, "set_session"):
            from ckptfmt._storage.stores.web import WebStore

            return WebStore(_system_for(url))
        if "hf" in protocols:
            from ckptfmt._storage.stores.hub import HubStore

            return HubStore(_system_for(url), protocols)
        from ckptfmt._storage.stores.generic import GenericStore

        return GenericStore(_system_for(url), protocols)


def _system_for(url: str, **options: object) -> Any:
    from fsspec.core import url_to_fs

    # fsspec would take any "::" for a chain, even in a file's name.
    system, _ = url_to_fs(url.partition("::")[0], **options)
    if system.async_impl:
        _keep_working_at_exit(system.loop)
    return system


def _system_class(scheme: str) -> Any:
    """Return fsspec's class for a scheme, or say what to install."""
    packages = _PACKAGES.get(scheme)
    try:
        import fsspec
    except ImportError:
        raise _needs(scheme, packages or "fsspec") from None
    try:
        return fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        cause = error.__cause__ or error
        if packages and isinstance(cause, ModuleNotFoundError):
            raise _needs(scheme, packages) from error
        # A package that is there, but broken, needs other advice than to install it.
        raise UnsupportedError(f"{scheme}:// URLs: {error} ({cause})") from error
    except ValueError:
        raise UnsupportedError(
            f"fsspec knows no {scheme}:// URLs; it knows s3://, gs://, az://, https:// and more"
        ) from None


def _needs(scheme: str, packages: str) -> UnsupportedError:
    return UnsupportedError(f"{scheme}:// URLs need a further package: pip install {packages}")


class _PersistentExecutor(ThreadPoolExecutor):
    """A pool that does the work on the spot once Python is exiting, when others refuse it."""

    def submit(self, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        try:
            return super().submit(work, *args, **kwargs)
        except RuntimeError as refusal:
            if "cannot schedule" not in str(refusal):
                raise
        done: Future[T] = Future()
        try:
            done.set_result(work(*args, **kwargs))
        except Exception as error:
            done.set_exception(error)
        return done


@cache
def _keep_working_at_exit(loop: Any) -> None:
    """Let a last background save finish: aiohttp looks up hosts and reads bodies in this pool."""
    loop.set_default_executor(_PersistentExecutor(thread_name_prefix="fsspec"))
