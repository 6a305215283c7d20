"""Commands on their way from a publisher to the guard."""

from collections import deque

import numpy as np

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arrays import Floats
from sim2real_calib.logs.topics import NS_PER_S, JointSample

_MAX_SKEW_S = 5


class BadCommandError(ValueError):
    """A command that no working publisher would send."""


class CommandQueue:
    """Holds commands until their stamps are due, and interpolates between them.

    A publisher that stamps its commands a little ahead is thus followed smoothly, whatever the
    jitter of its own loop. A stamp of zero means now.
    """

    def __init__(self) -> None:
        self._queue: deque[tuple[int, Floats]] = deque()

    def __bool__(self) -> bool:
        return bool(self._queue)

    def push(self, command: JointSample, now_ns: int) -> None:
        """Queue a command, unless a later one overtook it."""
        if sorted(command.joints) != sorted(JOINTS) or len(command.position_rad) != len(JOINTS):
            raise BadCommandError(f"it must give one position for each of {', '.join(JOINTS)}")
        target_rad = command.position_rad[[command.joints.index(joint) for joint in JOINTS]]
        if not np.isfinite(target_rad).all():
            joint = JOINTS[np.argmin(np.isfinite(target_rad))]
            raise BadCommandError(f"the position of {joint} is not finite")
        stamp_ns = command.stamp_ns or now_ns
        if abs(skew_s := (stamp_ns - now_ns) / NS_PER_S) > _MAX_SKEW_S:
            raise BadCommandError(f"its stamp is {skew_s:+.0f} s off the bridge's clock")
        if not self._queue or stamp_ns > self._queue[-1][0]:
            self._queue.append((stamp_ns, target_rad))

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
