"""The page: its data, its script and the chart library, in one file that loads nothing else."""

import base64
import hashlib
import zlib
from collections.abc import Iterator
from importlib import resources
from typing import Any

import msgspec
import numpy as np

from ckptfmt._model.errors import UnsupportedError, printable
from ckptfmt._report.survey import COLUMNS, Measures

# The browser runs only the two scripts that have these digests, and fetches nothing.
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data: blob:; script-src {}"
_MARK = "<!-- {} -->"
# The digits that no one reads would make up most of the page. Counts keep all theirs.
_KEPT_BITS = np.array(
    [2**64 - (1 if name in ("first_bin", "non_finite", "turned") else 2**28) for name in COLUMNS],
    "<u8",
)


def chart_library() -> str:
    """Return the script of plotly.js, from the installed package."""
    try:
        from plotly.offline import get_plotlyjs
    except ImportError:
        raise UnsupportedError("a report needs plotly: pip install 'ckptfmt[report]'") from None
    return str(get_plotlyjs())


def render(facts: dict[str, Any], measures: list[Measures], library: str) -> Iterator[bytes]:
    """Yield the page in pieces.

    All that comes from a checkpoint is in base64, and so can't be taken for markup.
    """
    scripts = [library.replace("\r\n", "\n"), _asset("page.js")]
    digests = (base64.b64encode(hashlib.sha256(text.encode()).digest()) for text in scripts)
    policy = _POLICY.format(" ".join(f"'sha256-{digest.decode()}'" for digest in digests))
    head = (
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        f"<style>{_asset('page.css')}</style>"
    )
    start, end = _asset("page.html").replace(_MARK.format("head"), head).split(_MARK.format("body"))
    yield start.encode()
    yield _block("facts", msgspec.json.encode(_printable(facts)))
    for numbers, histograms, _ in measures:
        yield _block("numbers", (numbers.astype("<f8").view("<u8") & _KEPT_BITS).tobytes())
        yield _block("histograms", histograms.astype("<u2").tobytes())
    for script in scripts:
        yield f"<script>{script}</script>\n".encode()
    yield end.encode()


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")


def _block(kind: str, data: bytes) -> bytes:
    text = base64.b64encode(zlib.compress(data, 1))
    return b'<script type="text/plain" class="%s">%s</script>\n' % (kind.encode(), text)


def _printable(value: Any) -> Any:
    """Spell out what would not show, or would reorder the text around it."""
    if isinstance(value, str):
        return printable(value)
    if isinstance(value, dict):
        return {printable(key): _printable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_printable(item) for item in value]
    return value
