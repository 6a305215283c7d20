"""Tells a joint that is held back from one that only lags, sags or sticks."""

import math
from collections import deque
from collections.abc import Mapping

from sim2real_calib.arm.so101 import RAD_PER_TICK
from sim2real_calib.safety.envelope import Envelope

DEBOUNCE_S = 0.1
"""Longer than half a swing of the arm's ringing, which is at about 6 Hz."""

SLOWEST_RAD_S = 1.5
"""Half of what a loaded servo reaches on 5 V."""

_DELAY_S = 0.15
_DEAD_ZONE_RAD = 4 * RAD_PER_TICK
_STILL_RAD = 3 * RAD_PER_TICK
_ANSWER_RAD = 0.05


class JointTracker:
    """Follows one joint. It works in plain floats, which for six joints are faster than arrays.

    Attributes:
        explained_duty: The least and the most drive that gravity and friction explain at present.
        answered: Whether it has yet been seen to follow its goal.
    """

    def __init__(
        self, registers: Mapping[str, int], duty_per_rad: float, rate_hz: float, start_rad: float
    ) -> None:
        self.explained_duty = (-1.0, 1.0)
        self.answered = False
        self._duty_per_rad = duty_per_rad
        self._dead_duty = duty_per_rad * _DEAD_ZONE_RAD
        self._patience = round(DEBOUNCE_S * rate_hz)
        self._step_rad = SLOWEST_RAD_S / rate_hz
        acceleration_rad_s2 = 100 * RAD_PER_TICK * registers["Acceleration"]
        lag_cycles = round(rate_hz * (_DELAY_S + Envelope.max_speed_rad_s / acceleration_rad_s2))
        self._goals_rad = deque([start_rad] * lag_cycles, maxlen=lag_cycles)
        self._start_rad = self._low_rad = self._high_rad = self._still_at_rad = start_rad
        self._astray_cycles = self._stalled_cycles = 0

    @property
    def suspect_cycles(self) -> int:
        """For how long the joint has been beyond a threshold."""
        return max(self._astray_cycles, self._stalled_cycles)

    def check(self, goal_rad: float, position_rad: float, duty: float) -> str | None:
        """Take the latest goal and reading, and say what has been wrong for long, if anything."""
        if not self.answered and abs(moved_rad := position_rad - self._start_rad) > _ANSWER_RAD:
            self.answered = moved_rad * (goal_rad - self._start_rad) > 0
        least, most = self.explained_duty
        error_rad = self._error_rad(goal_rad, position_rad)
        asked = error_rad * self._duty_per_rad
        astray = not least - self._dead_duty <= asked <= most + self._dead_duty
        self._astray_cycles = self._astray_cycles + 1 if astray else 0

        # The servo's own duty needs no allowance for lag, so this finds a jam in fast motion.
        if least <= duty <= most or abs(position_rad - self._still_at_rad) > _STILL_RAD:
            self._still_at_rad, self._stalled_cycles = position_rad, 0
        else:
            self._stalled_cycles += 1

        if self._stalled_cycles >= self._patience:
            return f"stalled at {abs(duty):.0%} of full drive"
        if self._astray_cycles >= self._patience:
            return f"has a tracking error of {abs(math.degrees(error_rad)):.1f}°"
        return None

    def _error_rad(self, goal_rad: float, position_rad: float) -> float:
        """Return the way to the nearest position that lag explains.

        Those lie among the recent goals, or where the slowest healthy servo could still be on its
        way back from an earlier one.
        """
        goals_rad = self._goals_rad
        old_rad = goals_rad[0]
        goals_rad.append(goal_rad)
        low_rad, high_rad = self._low_rad + self._step_rad, self._high_rad - self._step_rad
        self._low_rad = low_rad = low_rad if low_rad < old_rad else old_rad
        self._high_rad = high_rad = high_rad if high_rad > old_rad else old_rad
        if goal_rad < position_rad > high_rad:
            return min(max(high_rad, max(goals_rad)) - position_rad, 0)
        if goal_rad > position_rad < low_rad:
            return max(min(low_rad, min(goals_rad)) - position_rad, 0)
        return 0
