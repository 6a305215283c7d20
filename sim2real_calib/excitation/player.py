"""Streams a plan as stamped commands."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from sim2real_calib.control.bridge import Bridge, Clock, Publish
from sim2real_calib.control.run import Phase
from sim2real_calib.errors import CalibError
from sim2real_calib.excitation.plan import STEP_S, Plan
from sim2real_calib.logs.rosbag import topics
from sim2real_calib.logs.rosbag.topics import NS_PER_S, JointSample
from sim2real_calib.logs.windows import WINDOWS
from sim2real_calib.safety.guard import stalled_ns
from sim2real_calib.safety.monitor import Stop


@dataclass(frozen=True)
class PlayerConfig:
    """Tuned by judgement."""

    lead_ns: int = 150_000_000  # A command is due this long after the reading that it answers.
    # The host is too busy beyond this many pauses, or once they have spoilt this share of the
    # motion so far and also this many seconds, or half of a short plan.
    most_pauses: int = 200
    most_spoilt_share: float = 2 / 3
    most_spoilt_s: float = 10.0


PLAYER = PlayerConfig()

_STEP_NS = round(STEP_S * NS_PER_S)


class BusyHostError(CalibError):
    """The plan pauses so often that it would crawl, or leave too little unbroken motion to fit."""


class Player:
    """Answers each reading of the bridge with a command that is due a little later.

    It needs no clock of its own. After a gap in the readings it goes on where it was, so that the
    arm never cuts a corner of the checked path, and publishes the segments' new times.
    """

    def __init__(self, plan: Plan, publish: Publish) -> None:
        self._pieces = plan.pieces
        self._publish = publish
        self._angles_rad = np.concatenate([piece.angles_rad for piece in plan.pieces])
        rows = np.cumsum([0, *(len(piece.angles_rad) for piece in plan.pieces)])
        self._bounds_ns = rows * _STEP_NS
        self._delays_ns: Counter[int] = Counter()  # By the time in the plan from which they apply.
        self._to_fit = np.repeat([piece.role != "transit" for piece in plan.pieces], np.diff(rows))
        self._spoilt = np.zeros_like(self._to_fit)  # By row: what pauses have cost the fit.
        self._played_ns = 0
        self._read_ns: int | None = None

    @property
    def done(self) -> bool:
        """Whether the plan's last command has fallen due."""
        return self._played_ns >= len(self._angles_rad) * _STEP_NS + PLAYER.lead_ns

    @property
    def remaining_s(self) -> float:
        return max(int(self._bounds_ns[-1]) - self._played_ns, 0) / NS_PER_S

    @property
    def activity(self) -> str:
        """The segment being played, as in ``3/40 steps: shoulder_pan``."""
        number = int(np.searchsorted(self._bounds_ns[:-1], self._played_ns, side="right"))
        return f"{number}/{len(self._pieces)} {self._pieces[number - 1].name}"

    @property
    def progress(self) -> str:
        return f"{self.remaining_s:3.0f} s left  {self.activity}"

    def command(self, read_ns: int) -> JointSample:
        """Return the command that follows the reading with this stamp."""
        if self._read_ns is None:
            self._postpone(read_ns + PLAYER.lead_ns, read_ns)
        else:
            elapsed_ns = max(read_ns - self._read_ns, 0)
            if delay_ns := stalled_ns(elapsed_ns):
                self._count_pause()
                self._postpone(delay_ns, read_ns)
            self._played_ns += elapsed_ns - delay_ns
        self._read_ns = read_ns
        row, share = divmod(self._played_ns / _STEP_NS, 1)
        last = len(self._angles_rad) - 1
        before_rad, after_rad = (self._angles_rad[min(int(row) + i, last)] for i in (0, 1))
        return JointSample(read_ns + PLAYER.lead_ns, before_rad + share * (after_rad - before_rad))

    def _count_pause(self) -> None:
        """Mark the motion that the fit's windows will lose, and give up if that is too much."""
        row, last_row = self._played_ns // _STEP_NS, max(self._delays_ns) // _STEP_NS
        if (row - last_row) * STEP_S < WINDOWS.lead_in_s + WINDOWS.min_length_s:
            self._spoilt[last_row:row] = True
        self._spoilt[row : row + round(WINDOWS.lead_in_s / STEP_S)] = True
        spoilt, pauses = self._spoilt[:row][self._to_fit[:row]], len(self._delays_ns)
        bearable_rows = min(PLAYER.most_spoilt_s / STEP_S, self._to_fit.sum() / 2)
        bearable_rows = max(bearable_rows, PLAYER.most_spoilt_share * len(spoilt))
        if pauses >= PLAYER.most_pauses or spoilt.sum() > bearable_rows:
            raise BusyHostError(
                f"This host is too busy: the plan paused {pauses} times, which leaves too little "
                "unbroken motion to fit. Close other programs."
            )

    def _postpone(self, delay_ns: int, now_ns: int) -> None:
        self._delays_ns[self._played_ns] += delay_ns
        segments = list(self._segments())
        self._publish(topics.PLAN, topics.encode_document({"segments": segments}), now_ns)

    def _segments(self) -> Iterator[dict[str, object]]:
        """Yield the pieces on the bridge's clock, with the pauses cut out of them."""
        pauses_ns = sorted(self._delays_ns)
        for piece, (start_ns, end_ns) in zip(
            self._pieces, pairwise(self._bounds_ns.tolist()), strict=True
        ):
            # A stall of the bridge also holds up the commands that were sent ahead.
            disturbed = any(start_ns < at_ns < end_ns + PLAYER.lead_ns for at_ns in pauses_ns)
            # A repeat that paused cannot be compared with the others, but it can be fitted.
            role = "fit" if piece.role == "repeat" and disturbed else piece.role
            cuts_ns = [at_ns for at_ns in pauses_ns if start_ns < at_ns < end_ns]
            for first_ns, last_ns in pairwise([start_ns, *cuts_ns, end_ns]):
                delay_ns = sum(self._delays_ns[at_ns] for at_ns in pauses_ns if at_ns <= first_ns)
                times_ns = {"start_ns": first_ns + delay_ns, "end_ns": last_ns + delay_ns}
                yield {"name": piece.name, "role": role, **times_ns}


class Freshness:
    """Tells a new reading from one that waited while its receiver stalled.

    The bridge would drop the answers to such a backlog, and so skip that part of the plan. Ages are
    measured against the quickest delivery so far, so the two clocks need not agree.
    """

    def __init__(self) -> None:
        self._least_delay_ns = math.inf

    def is_fresh(self, read_ns: int, received_ns: int) -> bool:
        delay_ns = received_ns - read_ns
        self._least_delay_ns = min(self._least_delay_ns, delay_ns)
        return delay_ns - self._least_delay_ns < PLAYER.lead_ns


def cycles(
    bridge: Bridge, player: Player | None, clock: Clock, sleep: Callable[[float], None]
) -> Iterator[Phase]:
    """Join a player to a bridge without topics, and yield after each cycle until the run is over.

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
