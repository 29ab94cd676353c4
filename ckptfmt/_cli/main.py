"""The process that runs a command."""

import gc
import os
import signal
import sys
from typing import Any


def main(**arguments: Any) -> None:
    # Unwinding, unlike dying, removes a half-written output.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    # Importing numpy would start a spinning thread for each core, and we multiply no matrices.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Modules live until the exit, so searching them for garbage is time lost, now or then.
    gc.disable()
    from ckptfmt._cli.commands import cli

    gc.freeze()
    gc.enable()
    cli(**arguments)
