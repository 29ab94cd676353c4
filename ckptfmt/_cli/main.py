"""The process that runs a command."""

import gc
import os
import signal
import sys
from contextlib import suppress
from typing import Any, NoReturn


def main(**arguments: Any) -> None:
    """Run the command line, and exit. The arguments are those of click's `main`."""
    try:
        import ckptfmt._storage  # noqa: F401
    except ImportError as error:  # It refuses a system that is not supported.
        sys.exit(f"error: {error}")
    # Unwinding, unlike dying, removes a half-written output.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    # Importing numpy would start a spinning thread for each core, and we multiply no matrices.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    _replace_closed_streams()
    # Modules live until the exit, so searching them for garbage is time lost, now or then.
    gc.disable()
    from ckptfmt._cli.commands import cli

    gc.freeze()
    gc.enable()
    try:
        cli(**arguments)
    except OSError as error:
        # The commands report what goes wrong with any file, so this is about their own output.
        _exit_without_output(error)


def _replace_closed_streams() -> None:
    """Have a closed stdout fail as a full one does, and drop what goes to a closed stderr."""
    if sys.stdout is None:
        sys.stdout = os.fdopen(os.open(os.devnull, os.O_RDONLY), "w")
    if sys.stderr is None:
        sys.stderr = os.fdopen(os.open(os.devnull, os.O_WRONLY), "w")


def _exit_without_output(error: OSError) -> NoReturn:
    from ckptfmt._cli import terminal

    with suppress(OSError):
        terminal.tell("error", [f"cannot write the output: {error.strerror or error}"])
    # Python would try again to write what is left in the buffers, and complain.
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(1)
