"""Keeps a node from falling silent while it works."""

import time
from collections.abc import Callable
from threading import Event, Thread

_EVERY_S = 1.5
_TICK_S = 0.2


class Activity:
    """Repeats what a node is doing. It has a thread, since much of that work blocks the node."""

    def __init__(self, say: Callable[[str], object]) -> None:
        self._say = say
        self._said_s = 0.0
        self._present: tuple[str, float] | None = None
        self._closed = Event()
        self._thread = Thread(target=self._repeat)
        self._thread.start()

    def begin(self, text: str) -> None:
        """Say this now, and again for as long as it lasts."""
        self._said_s = time.monotonic()
        self._say(text)
        self.update(text)

    def update(self, text: str) -> None:
        """Say this when a line is next due."""
        self._present = text, time.monotonic()

    def end(self) -> None:
        self._present = None

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _repeat(self) -> None:
        while not self._closed.wait(_TICK_S):
            if (present := self._present) and time.monotonic() - self._said_s >= _EVERY_S:
                text, since_s = present
                self._said_s = time.monotonic()
                taken_s = int(self._said_s - since_s)
                self._say(f"{text} ({taken_s} s)" if taken_s else text)
