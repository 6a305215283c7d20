"""The last stop before the wire."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from sim2real_calib.arm.lerobot_calibration import ArmCalibration
from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arrays import Floats
from sim2real_calib.logs.rosbag.topics import NS_PER_S, JointSample

# The goals that may ever reach the servos.

STOP_MARGIN_RAD = 0.1
"""Kept from each end of LeRobot's range, where the hard stops and the encoder's seam can lie."""

MAX_JUMP_RAD = 1.0
"""A target further than this from the one before is a mistake, not a step."""


@dataclass(frozen=True)
class Envelope:
    """Limits on the goals, in the arm's frame.

    The acceleration limit lies above the firmware's own 39 rad/s², so that a recorded step shows
    the servo's profile rather than ours.
    """

    low_rad: Floats
    high_rad: Floats
    max_speed_rad_s: float = 4.0
    max_acceleration_rad_s2: float = 60.0

    @classmethod
    def around(cls, calibration: ArmCalibration, *poses_rad: Floats) -> Self:
        """Keep clear of the stops, except as far as the arm leans on them in these poses."""
        reach_rad = calibration.half_range_rad - STOP_MARGIN_RAD
        return cls(
            np.min([-reach_rad, *poses_rad], axis=0), np.max([reach_rad, *poses_rad], axis=0)
        )

    def clip(self, angles_rad: Floats) -> Floats:
        return angles_rad.clip(self.low_rad, self.high_rad)


UNPROVEN_RAD_S = 1.0
"""The top speed of a joint that has not yet been seen to follow its goal."""


class Guard:
    """Turns any sequence of targets into goals that keep to the envelope.

    The goal heads for the target as fast as it can while still being able to stop there. Every
    step counts as one period, however late it comes, so a stalled host never causes a leap.
    """

    def __init__(self, envelope: Envelope, start_rad: Floats, period_s: float) -> None:
        self._envelope = envelope
        self._limits_rad = np.column_stack([envelope.low_rad, envelope.high_rad]).tolist()
        self._period_s = period_s
        self._max_change_rad = envelope.max_acceleration_rad_s2 * period_s**2
        self._before_rad = self.goal_rad = start_rad

    def advance(self, target_rad: Floats, proven: Sequence[bool]) -> Floats:
        """Return the next goal. A joint whose target is not finite brakes."""
        joints = zip(
            self._before_rad.tolist(),
            self.goal_rad.tolist(),
            target_rad.tolist(),
            self._limits_rad,
            proven,
            strict=True,
        )
        self._before_rad, self.goal_rad = self.goal_rad, np.array([self._next(*j) for j in joints])
        return self.goal_rad

    def hold(self, goal_rad: Floats) -> None:
        """Stand at this goal from now on. The firmware's profile does the braking."""
        self._before_rad = self.goal_rad = self._envelope.clip(goal_rad)

    def _next(
        self, before: float, goal: float, target: float, limits: list[float], proven: bool
    ) -> float:
        (low, high), change = limits, self._max_change_rad
        error = _clip(target, low, high) - goal if math.isfinite(target) else 0.0
        # The longest step which, with ever shorter ones after it, covers just this distance.
        steps = (1 + math.sqrt(1 + 8 * abs(error) / change)) // 2
        step = math.copysign(abs(error) / steps + change * (steps - 1) / 2, error)
        longest = self._period_s * (self._envelope.max_speed_rad_s if proven else UNPROVEN_RAD_S)
        step = _clip(_clip(step, -longest, longest), goal - before - change, goal - before + change)
        return _clip(goal + step, low, high)


def _clip(value: float, low: float, high: float) -> float:
    return low if value < low else high if value > high else value


# Commands on their way from a publisher to the guard.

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
