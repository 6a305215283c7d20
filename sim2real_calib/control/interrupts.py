"""Turns the signals that end a process, such as Ctrl+C, into requests that it can act on."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from sim2real_calib.errors import CalibError

_ECHO_S = 0.5
"""One key press can arrive twice: from the terminal, and passed on by a launcher.
Tuned by judgement."""

_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")
"""Windows has no SIGHUP, and only Windows has SIGBREAK, which Ctrl+Break sends."""


@dataclass
class Interrupts:
    """What has been asked of this process.

    Attributes:
        first_s: When it was first asked to end, on the monotonic clock.
        keyed: Whether any request was Ctrl+C.
        insisted: Whether Ctrl+C came after the first request.
    """

    first_s: float | None = None
    keyed: bool = False
    insisted: bool = False

    def __bool__(self) -> bool:
        return self.first_s is not None

    def note(self, number: int, now_s: float) -> None:
        self.keyed |= number == signal.SIGINT
        if self.first_s is None:
            self.first_s = now_s
        elif number == signal.SIGINT and now_s - self.first_s > _ECHO_S:
            self.insisted = True


@contextmanager
def catch_interrupts() -> Iterator[Interrupts]:
    """Only note the signals that end a process, so that no transfer or file is cut in half."""
    interrupts = Interrupts()
    with _handling(lambda number: interrupts.note(number, time.monotonic())):
        yield interrupts


@contextmanager
def abort_on_interrupts() -> Iterator[None]:
    """Before anything moves, end at once with a message, and let files and ports be closed."""

    def abort(_: int) -> None:
        raise CalibError("The run was interrupted. The arm was not moved.")

    with _handling(abort):
        yield


@contextmanager
def _handling(handle: Callable[[int], None]) -> Iterator[None]:
    numbers = [getattr(signal, name) for name in _SIGNALS if hasattr(signal, name)]
    previous = {each: signal.signal(each, lambda number, _: handle(number)) for each in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
