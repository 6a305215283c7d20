"""Turns the commands of any publisher into goals that keep to safe angles and speeds."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arrays import Floats
from sim2real_calib.logs.rosbag.topics import NS_PER_S, JointSample


@dataclass(frozen=True)
class GuardConfig:
    """The limits on commands and goals. Tuned by judgement, unless marked."""

    stop_margin_rad: float = 0.1  # From each end of the range, where stops and the seam can lie.
    max_speed_rad_s: float = 4.0
    slow_speed_rad_s: float = 1.0  # For a joint that is catching up, or not yet seen to follow.
    # Derived: above the firmware's own 39, so that a recorded step shows the servo's profile.
    max_acceleration_rad_s2: float = 60.0
    max_jump_rad: float = 1.0  # A command further from the one before is a mistake, not a step.
    stale_s: float = 0.5  # An older command is dropped,
    max_lead_s: float = 1.0  # and one that is stamped further ahead is refused.
    stall_ns: int = 100_000_000  # A longer gap between two readings is a stall.
    longest_period_ns: int = 20_000_000  # Derived from the lowest rate, 50 Hz.


GUARD = GuardConfig()


@dataclass(frozen=True)
class Envelope:
    """The angles between which goals must stay, in the arm's frame."""

    low_rad: Floats
    high_rad: Floats

    @classmethod
    def around(cls, half_range_rad: Floats, *poses_rad: Floats) -> Self:
        """Keep clear of the stops, except as far as the arm leans on them in these poses."""
        reach_rad = half_range_rad - GUARD.stop_margin_rad
        return cls(
            np.min([-reach_rad, *poses_rad], axis=0), np.max([reach_rad, *poses_rad], axis=0)
        )

    def clip(self, angles_rad: Floats) -> Floats:
        return angles_rad.clip(self.low_rad, self.high_rad)


class Guard:
    """Turns any sequence of targets into goals that keep to the envelope.

    The goal heads for the target as fast as it can while still being able to stop there. Every
    step counts as one period, however late it comes, so a stalled host never causes a leap.
    """

    def __init__(self, envelope: Envelope, start_rad: Floats, period_s: float) -> None:
        self._envelope = envelope
        self._limits_rad = np.column_stack([envelope.low_rad, envelope.high_rad]).tolist()
        self._period_s = period_s
        self._max_change_rad = GUARD.max_acceleration_rad_s2 * period_s**2
        self._before_rad = self.goal_rad = start_rad

    def advance(self, target_rad: Floats, full_speed: Sequence[bool]) -> Floats:
        """Return the next goal. A joint whose target is not finite brakes."""
        joints = zip(
            self._before_rad.tolist(),
            self.goal_rad.tolist(),
            target_rad.tolist(),
            self._limits_rad,
            full_speed,
            strict=True,
        )
        self._before_rad, self.goal_rad = self.goal_rad, np.array([self._next(*j) for j in joints])
        return self.goal_rad

    def hold(self, goal_rad: Floats) -> None:
        """Stand at this goal from now on. The firmware's profile does the braking."""
        self._before_rad = self.goal_rad = self._envelope.clip(goal_rad)

    def _next(
        self, before: float, goal: float, target: float, limits: list[float], full_speed: bool
    ) -> float:
        (low, high), change = limits, self._max_change_rad
        error = _clip(target, low, high) - goal if math.isfinite(target) else 0.0
        # The longest step which, with ever shorter ones after it, covers just this distance.
        steps = (1 + math.sqrt(1 + 8 * abs(error) / change)) // 2
        step = math.copysign(abs(error) / steps + change * (steps - 1) / 2, error)
        longest = self._period_s * (GUARD.max_speed_rad_s if full_speed else GUARD.slow_speed_rad_s)
        step = _clip(_clip(step, -longest, longest), goal - before - change, goal - before + change)
        return _clip(goal + step, low, high)


def stalled_ns(elapsed_ns: int) -> int:
    """Return how much of the time between two readings is a stall, in which motion waits.

    The bridge and the player both postpone their commands by this, so they stay in step.
    """
    return elapsed_ns - GUARD.longest_period_ns if elapsed_ns > GUARD.stall_ns else 0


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
        self._gap_arrived_ns = 0  # When the latest command came whose stamp followed a gap.
        self._last_rad: list[float] = start_rad.tolist()
        self._reach_rad: list[float] = (half_range_rad + GUARD.stop_margin_rad).tolist()

    def __bool__(self) -> bool:
        return bool(self._queue)

    def push(self, command: JointSample, now_ns: int) -> None:
        """Queue a command. A late or overtaken one is dropped, as a busy host causes those."""
        target_rad = _in_order(command)
        stamp_ns = command.stamp_ns or now_ns
        if (lead_s := (stamp_ns - now_ns) / NS_PER_S) > GUARD.max_lead_s:
            raise BadCommandError(f"its stamp is {lead_s:.1f} s ahead of the bridge's clock")
        if lead_s < -GUARD.stale_s:
            self.dropped = f"stale by {-lead_s:.1f} s"
        elif stamp_ns <= self._last_ns:
            self.dropped = "stamped out of order"
        else:
            self._accept(target_rad.tolist())
            self._queue.append((stamp_ns, target_rad))
            if stamp_ns - self._last_ns > GUARD.stall_ns:
                self._gap_arrived_ns = now_ns
            self._last_ns, self.dropped = stamp_ns, None

    def postpone(self, delay_ns: int, stall_began_ns: int) -> int:
        """Make the commands that waited through a stall fall due later. Return the last stamp.

        If one has come since whose stamp already allows for the stall, nothing is postponed.
        """
        if self._gap_arrived_ns - stall_began_ns <= GUARD.stall_ns:
            self._queue = deque((stamp_ns + delay_ns, target) for stamp_ns, target in self._queue)
            self._last_ns += delay_ns
        return self._last_ns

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
            if abs(angle - last) > GUARD.max_jump_rad:
                raise BadCommandError(f"{joint} would jump by {abs(angle - last):.1f} rad")
        self._last_rad = target_rad


def _in_order(command: JointSample) -> Floats:
    if sorted(command.joints) != sorted(JOINTS) or len(command.position_rad) != len(JOINTS):
        raise BadCommandError(f"it must give one position for each of {', '.join(JOINTS)}")
    if command.joints == JOINTS:
        return command.position_rad
    return command.position_rad[[command.joints.index(joint) for joint in JOINTS]]


def _clip(value: float, low: float, high: float) -> float:
    return low if value < low else high if value > high else value
