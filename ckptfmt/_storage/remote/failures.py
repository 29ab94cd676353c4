"""Turning whatever a client library raises into one of our errors."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

from ckptfmt._model.errors import CheckpointError, storage_error
from ckptfmt._storage.files import name_of

_PASSWORD = re.compile(r"(://[^/:@\s]*):[^/\s]*@")
_QUERY = re.compile(r"(://[^?\s]*)\?[^\s'\"]+")
_HINTS = {
    "NoCredentialsError": "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE; "
    """for a public bucket, set FSSPEC_S3='{"anon": true}'""",
    "PermissionError": "check the credentials, and what they allow",
}


def _without_secrets(text: str) -> str:
    """Leave the passwords and the queries, where signatures go, out of any URLs in a text."""
    return _QUERY.sub(r"\1?...", _PASSWORD.sub(r"\1:...@", text))


@contextmanager
def reporting(action: str, url: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        error.path = error.path or name_of(url)
        raise
    except MemoryError:
        raise
    except Exception as error:
        reason = OSError(_number(error), _without_secrets(_reason(error, url)))
        # A traceback would print the cause, and with it the whole URL.
        cause = error if name_of(url) == url else None
        raise storage_error(reason, action, name_of(url)) from cause


def _number(error: Exception) -> int:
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
    return text if text and isinstance(error, OSError) else f"{kind}: {text}".rstrip(": ")
