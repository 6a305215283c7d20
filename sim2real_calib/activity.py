"""Keeps a command or a node from falling silent while it works."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from threading import Event, Thread


@dataclass(frozen=True)
class ActivityConfig:
    """How often work is named. Tuned by judgement, for a line at least every 2 s."""

    repeat_every_s: float = 1.5
    poll_every_s: float = 0.2


ACTIVITY = ActivityConfig()


class Activity:
    """Repeats what is being done. It has a thread, since much of that work blocks its caller."""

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
        while not self._closed.wait(ACTIVITY.poll_every_s):
            is_due = time.monotonic() - self._said_s >= ACTIVITY.repeat_every_s
            if is_due and (present := self._present):
                text, since_s = present
                self._said_s = time.monotonic()
                taken_s = int(self._said_s - since_s)
                self._say(f"{text} ({taken_s} s)" if taken_s else text)
