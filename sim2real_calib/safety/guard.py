"""The last stop before the wire."""

import math
from collections.abc import Sequence

import numpy as np

from sim2real_calib.arrays import Floats
from sim2real_calib.safety.envelope import Envelope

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
