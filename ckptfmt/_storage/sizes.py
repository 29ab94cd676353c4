"""Sizes as people type them."""

import re

from ckptfmt._model.errors import UsageError

# Bytes, or text such as "500MB" or "2GiB".
Size = int | str

_SIZE = re.compile(r"\s*(?P<number>\d+\.?\d*)\s*(?:(?P<prefix>[kmgt])(?P<binary>i?))?b?\s*")
_POWERS = {None: 0, "k": 1, "m": 2, "g": 3, "t": 4}


def in_bytes(size: Size | None) -> int | None:
    """Return the number of bytes that a size stands for."""
    if size is None:
        return None
    if match := _SIZE.fullmatch(str(size).lower()):
        base = 1024 if match["binary"] else 1000
        count: float = float(match["number"]) * base ** _POWERS[match["prefix"]]
        if count >= 1:
            return int(count)
    raise UsageError(f"{size!r} is not a size such as 500MB or 2GiB")
