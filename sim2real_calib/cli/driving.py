"""Cycles a bridge in real time, and shows how far it has got."""

import gc
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rich.progress import BarColumn, Progress, TextColumn

from sim2real_calib.control.bridge import Bridge, Clock
from sim2real_calib.excitation.player import Player, cycles

_LINE_EVERY_S = 2.0


def drive(
    bridge: Bridge, player: Player | None, clock: Clock, after_cycle: Callable[[], None]
) -> None:
    """Return when the arm is parked, holding or unmoved. ``after_cycle`` may stop the run."""
    gc.freeze()  # A full collection of everything imported would take several cycles.
    columns = BarColumn(20), TextColumn("{task.description}")
    bar = Progress(*columns, refresh_per_second=4, transient=True)
    total_s = player.remaining_s if player else 0
    task = bar.add_task("", total=total_s or None)
    # Either writes from a thread of its own, so blocked or closed output cannot stall the arm.
    with bar if sys.stdout.isatty() else _printing(lambda: bar.tasks[0].description):
        for phase in cycles(bridge, player, clock, time.sleep):
            after_cycle()
            if player and phase.commanded:
                done_s = total_s - player.remaining_s
                bar.update(task, description=player.progress, completed=done_s)
            elif not phase.final:
                bar.update(task, description=f"{phase.capitalize()}. Ctrl+C holds the arm.")


@contextmanager
def _printing(line: Callable[[], str]) -> Iterator[None]:
    over = threading.Event()

    def keep_printing() -> None:
        with suppress(OSError):
            while not over.wait(_LINE_EVERY_S):
                print(line(), flush=True)

    (printer := threading.Thread(target=keep_printing)).start()
    try:
        yield
    finally:
        over.set()
        printer.join()
