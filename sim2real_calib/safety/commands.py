"""Commands on their way from a publisher to the guard."""

import math
from collections import deque

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arrays import Floats
from sim2real_calib.logs.topics import NS_PER_S, JointSample
from sim2real_calib.safety.envelope import MAX_JUMP_RAD, STOP_MARGIN_RAD

_STALE_S = 0.5
_MAX_LEAD_S = 1.0
_STALL_NS = 100_000_000
_LONGEST_PERIOD_NS = 20_000_000


def stalled_ns(elapsed_ns: int) -> int:
    """Return how much of the time between two readings is a stall, in which motion waits.

    The bridge and the player both postpone their commands by this, so they stay in step.
    """
    return elapsed_ns - _LONGEST_PERIOD_NS if elapsed_ns > _STALL_NS else 0


class BadCommandError(ValueError):
    """A command that no working publisher would send."""


class CommandQueue:
    """Holds commands until their stamps are due, and interpolates between them.

    A publisher that stamps its commands a little ahead is thus followed smoothly, whatever the
    jitter of its own loop. A stamp of zero means now.

    Attributes:
        dropped: Why the last command was dropped, if it was.
    """

    def __init__(self, start_rad: Floats, half_range_rad: Floats) -> None:
        self.dropped: str | None = None
        self._queue: deque[tuple[int, Floats]] = deque()
        self._last_ns = 0
        self._last_rad: list[float] = start_rad.tolist()
        self._reach_rad: list[float] = (half_range_rad + STOP_MARGIN_RAD).tolist()

    def __bool__(self) -> bool:
        return bool(self._queue)

    def push(self, command: JointSample, now_ns: int) -> None:
        """Queue a command. A late or overtaken one is dropped, as a busy host causes those."""
        target_rad = _in_order(command)
        stamp_ns = command.stamp_ns or now_ns
        if (lead_s := (stamp_ns - now_ns) / NS_PER_S) > _MAX_LEAD_S:
            raise BadCommandError(f"its stamp is {lead_s:.1f} s ahead of the bridge's clock")
        if lead_s < -_STALE_S:
            self.dropped = f"stale by {-lead_s:.1f} s"
        elif stamp_ns <= self._last_ns:
            self.dropped = "stamped out of order"
        else:
            self._accept(target_rad.tolist())
            self._queue.append((stamp_ns, target_rad))
            self._last_ns, self.dropped = stamp_ns, None

    def postpone(self, delay_ns: int) -> None:
        """Make the waiting commands fall due later."""
        self._queue = deque((stamp_ns + delay_ns, target) for stamp_ns, target in self._queue)
        self._last_ns += delay_ns

    def clear(self) -> None:
        """Forget the waiting commands. The next one must still follow on from the last."""
        self._queue.clear()

    def target_rad(self, now_ns: int) -> Floats | None:
        """Return the target for this moment, or None before the first command is due."""
        while len(self._queue) > 1 and self._queue[1][0] <= now_ns:
            self._queue.popleft()
        before_ns, before_rad = self._queue[0]
        if now_ns < before_ns:
            return None
        if len(self._queue) == 1:
            return before_rad
        after_ns, after_rad = self._queue[1]
        share = (now_ns - before_ns) / (after_ns - before_ns)
        return (1 - share) * before_rad + share * after_rad

    def _accept(self, target_rad: list[float]) -> None:
        for joint, angle, last, reach in zip(
            JOINTS, target_rad, self._last_rad, self._reach_rad, strict=True
        ):
            if not math.isfinite(angle):
                raise BadCommandError(f"the position of {joint} is not finite")
            if abs(angle) > reach:
                raise BadCommandError(f"{angle:.3g} rad is beyond the limits of {joint}")
            if abs(angle - last) > MAX_JUMP_RAD:
                raise BadCommandError(f"{joint} would jump by {abs(angle - last):.1f} rad")
        self._last_rad = target_rad


def _in_order(command: JointSample) -> Floats:
    if sorted(command.joints) != sorted(JOINTS) or len(command.position_rad) != len(JOINTS):
        raise BadCommandError(f"it must give one position for each of {', '.join(JOINTS)}")
    if command.joints == JOINTS:
        return command.position_rad
    return command.position_rad[[command.joints.index(joint) for joint in JOINTS]]
