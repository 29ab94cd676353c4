"""Sizes as people type them."""

import re

from ckptfmt._model.errors import UsageError

# Bytes, or text such as "500MB" or "2GiB".
Size = int | str


def in_bytes(size: Size | None) -> int | None:
    if size is None:
        return None
    found = re.fullmatch(r"\s*(\d+\.?\d*)\s*(?:([kmgt])(i?))?b?\s*", str(size).lower())
    unit = (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " ") if found else 0
    if not found or float(found[1]) * unit < 1:
        raise UsageError(f"{size!r} is not a size such as 500MB or 2GiB")
    return int(float(found[1]) * unit)
