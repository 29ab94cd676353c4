"""A progress bar, on a terminal's stderr."""

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import click

from ckptfmt._cli.tables import BYTE_UNITS, abbreviated
from ckptfmt._model.report import Progress

# Work that ends sooner shows no bar.
_QUIET_SECONDS = 0.3
_ERASE_LAST_LINE = "\x1b[F\x1b[K"


@contextmanager
def progress_bar(label: str) -> Iterator[Progress | None]:
    """Yield a function that is told the bytes done and their total, or None without a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    started = time.monotonic()
    bar: Any = None

    def update(done: int, total: int) -> None:
        nonlocal bar
        if time.monotonic() - started <= _QUIET_SECONDS or total <= 0:
            return
        if bar is None:
            stack.callback(click.echo, _ERASE_LAST_LINE, nl=False, err=True)
            bar = click.progressbar(
                length=total, label=label, item_show_func=_amount, width=0, file=sys.stderr
            )
            stack.enter_context(bar)
        bar.length = total
        bar.update(done - bar.pos, (done, total))

    with ExitStack() as stack:
        yield update


def _amount(counts: tuple[int, int] | None) -> str | None:
    if counts is None:
        return None
    return " of ".join(abbreviated(count, BYTE_UNITS) for count in counts)
