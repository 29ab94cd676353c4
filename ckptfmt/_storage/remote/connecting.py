"""From a URL to the driver of its file system."""

import re
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any, ParamSpec, TypeVar

from ckptfmt._model.errors import UnsupportedError
from ckptfmt._storage.remote.driver import Driver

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


def driver_for(url: str) -> Driver:
    if _CHAIN.match(url):
        raise UnsupportedError(
            "chained URLs are not supported, since a cache would hide a new save; "
            "name the file itself"
        )
    kind = _file_system(url.partition("://")[0])
    protocols = {kind.protocol} if isinstance(kind.protocol, str) else set(kind.protocol)

    def connect(driver: type[Driver]) -> Any:
        system = kind(**kind._get_kwargs_from_urls(url), **driver.options)
        if system.async_impl:
            _keep_working_at_exit(system.loop)
        return system

    if "s3" in protocols and hasattr(kind, "_call_s3"):
        from ckptfmt._storage.remote.s3 import S3

        return S3(connect(S3))
    if "http" in protocols and hasattr(kind, "set_session"):
        from ckptfmt._storage.remote.web import Web

        return Web(connect(Web))
    from ckptfmt._storage.remote.others import Other

    return Other(connect(Other), protocols)


def _file_system(scheme: str) -> Any:
    packages = _PACKAGES.get(scheme)
    try:
        import fsspec
    except ImportError:
        raise UnsupportedError(_needs(scheme, packages or "fsspec")) from None
    try:
        return fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        cause = error.__cause__ or error
        # A package that is there, but broken, needs other advice than to install it.
        is_absent = packages and isinstance(cause, ModuleNotFoundError)
        message = _needs(scheme, packages) if is_absent else f"{scheme}:// URLs: {error} ({cause})"
        raise UnsupportedError(message) from error
    except ValueError:
        raise UnsupportedError(
            f"fsspec knows no {scheme}:// URLs; it knows s3://, gs://, az://, https:// and more"
        ) from None


def _needs(scheme: str, packages: str | None) -> str:
    return f"{scheme}:// URLs need a further package: pip install {packages}"


class _Persistent(ThreadPoolExecutor):
    """Does the work on the spot once Python is exiting, when a pool refuses it."""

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
    """aiohttp looks up hosts and reads bodies in its loop's pool, and a last save needs both."""
    loop.set_default_executor(_Persistent(thread_name_prefix="fsspec"))
