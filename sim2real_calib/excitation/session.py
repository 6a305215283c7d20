"""Joins a player to a bridge in one loop, where the nodes would use topics."""

from collections.abc import Callable, Iterator

from sim2real_calib.excitation.player import BusyHostError, Player
from sim2real_calib.logs.topics import NS_PER_S
from sim2real_calib.safety.bridge import Bridge, Clock
from sim2real_calib.safety.monitor import Stop
from sim2real_calib.safety.run import Phase


def cycles(
    bridge: Bridge, player: Player | None, clock: Clock, sleep: Callable[[float], None]
) -> Iterator[Phase]:
    """Carry out the plan, and yield after each cycle until the run is over.

    Between cycles the caller may show progress or stop the run, but it must go on iterating.
    A bridge that only parks needs no player.
    """
    period_ns = round(NS_PER_S / bridge.arm.rate_hz)
    due_ns = clock()
    bridge.run.start()
    while not bridge.run.phase.final:
        if (state := bridge.cycle()) and player and bridge.run.phase.commanded:
            try:
                bridge.command(player.command(state.stamp_ns))
            except BusyHostError as error:
                bridge.run.stop(Stop(str(error), park=True))
            if player.done:
                bridge.run.park()
        yield bridge.run.phase
        # Missed cycles are dropped rather than made up in a burst.
        now_ns = clock()
        due_ns += period_ns * max(1, -((due_ns - now_ns) // period_ns))
        sleep((due_ns - now_ns) / NS_PER_S)
    bridge.publish_status()  # The caller may have brought the ending about.
