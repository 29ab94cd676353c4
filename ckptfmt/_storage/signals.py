"""Stretches of code that no signal handler may interrupt."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

Handler = Callable[[int, FrameType | None], object]

_SIGNALS = tuple(signal.valid_signals())


@contextmanager
def signals_deferred(*, until_second_interrupt: bool = False) -> Iterator[None]:
    """Put off every Python signal handler, Ctrl-C's included, until the block ends.

    Each signal that arrived is then handled once, in order of arrival. Blocks nest. Python runs
    handlers in the main thread only, so in any other this does nothing.

    Args:
        until_second_interrupt: let a second Ctrl-C raise KeyboardInterrupt at once, for a block
            that may be stuck and is safe to abandon.
    """
    if threading.get_ident() != threading.main_thread().ident:
        yield
        return
    # A signal mask won't do: another thread would take the signal, and this one run its handler.
    deferral = _Deferral(until_second_interrupt)
    try:
        deferral.begin()
        yield
    finally:
        deferral.end()


class _Deferral:
    """A stand-in for the process's signal handlers, which notes the signals that arrive."""

    def __init__(self, until_second_interrupt: bool) -> None:
        self._until_second_interrupt = until_second_interrupt
        self._handlers: dict[int, Handler] = {}
        self._arrived: dict[int, FrameType | None] = {}
        self._deferring_process: int | None = os.getpid()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        handler = self._handlers[number]
        if self._deferring_process != os.getpid():
            # The stand-in has outlived its block, as in a process that was forked from it.
            handler(number, frame)
        elif number not in self._arrived:
            self._arrived[number] = frame
        elif self._until_second_interrupt and handler is signal.default_int_handler:
            del self._arrived[number]
            raise KeyboardInterrupt

    def begin(self) -> None:
        """Take the place of every handler that is written in Python."""
        for number in _SIGNALS:
            handler = signal.getsignal(number)
            if callable(handler):
                self._handlers[number] = handler
                signal.signal(number, self)

    def end(self) -> None:
        """Put the handlers back, and run those that are due, even if one of them raises."""
        try:
            for number, handler in self._handlers.items():
                if signal.getsignal(number) is self:
                    signal.signal(number, handler)
        finally:
            self._deferring_process = None
            with ExitStack() as stack:
                for number, frame in reversed(self._arrived.items()):
                    stack.callback(self._handlers[number], number, frame)
