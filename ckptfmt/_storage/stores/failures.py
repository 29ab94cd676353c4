"""Turning whatever a client library raises into one of our errors."""

import errno
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from ckptfmt._model.errors import CheckpointError, storage_error
from ckptfmt._storage.files import name_of
from ckptfmt._storage.logins import without_logins

_HINTS = {
    "NoCredentialsError": "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE; "
    """for a public bucket, set FSSPEC_S3='{"anon": true}'""",
    "PermissionError": "check the credentials, and what they allow",
}


@contextmanager
def reporting(action: str, url: str) -> Iterator[None]:
    """Raise a library's failure as a StorageError, which shows no secret of any URL."""
    try:
        yield
    except CheckpointError as error:
        error.path = error.path or name_of(url)
        raise
    except MemoryError:
        raise
    except Exception as error:
        reason = OSError(_error_number(error), without_logins(_reason(error, url), url))
        failure = storage_error(reason, action, name_of(url))
        if not _may_show_secrets(error, url):
            raise failure from error
        try:
            raise failure from None
        finally:
            failure.__context__ = None  # Some loggers print even a suppressed one.


def _may_show_secrets(error: Exception, url: str) -> bool:
    """Return whether a traceback must leave out this error. A redirect may have been signed."""
    printed = "".join([*traceback.format_exception(error), repr(error)])
    return name_of(url) != url or without_logins(printed) != printed


def _error_number(error: Exception) -> int:
    if isinstance(error, FileNotFoundError):
        return errno.ENOENT
    if isinstance(error, PermissionError):
        return errno.EACCES
    return getattr(error, "errno", None) or errno.EIO


def _reason(error: Exception, url: str) -> str:
    kind = type(error).__name__
    text = str(getattr(error, "strerror", None) or error).rstrip(".")
    if isinstance(error, FileNotFoundError) and text.strip("/") in url:
        return "No such file or directory"
    if kind in _HINTS:
        return f"{text}; {_HINTS[kind]}"
    if not text:
        return kind
    return text if isinstance(error, OSError) else f"{kind}: {text}"
