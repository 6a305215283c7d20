"""The last stop before the wire."""

import numpy as np

from sim2real_calib.arrays import Floats
from sim2real_calib.safety.envelope import Envelope


class Guard:
    """Turns any sequence of targets into goals that keep to the envelope.

    The goal heads for the target as fast as it can while still being able to stop there. Every
    step counts as one period, however late it comes, so a stalled host never causes a leap.
    """

    def __init__(self, envelope: Envelope, start_rad: Floats, period_s: float) -> None:
        self._envelope = envelope
        self._max_step_rad = envelope.max_speed_rad_s * period_s
        self._max_change_rad = envelope.max_acceleration_rad_s2 * period_s**2
        self._step_rad = np.zeros_like(start_rad)
        self.goal_rad = start_rad

    @property
    def still(self) -> bool:
        return bool(np.abs(self._step_rad).max() < 1e-9)

    def advance(self, target_rad: Floats) -> Floats:
        """Return the next goal. A joint whose target is not finite brakes."""
        target_rad = np.where(np.isfinite(target_rad), target_rad, self.goal_rad)
        error_rad = self._envelope.clip(target_rad) - self.goal_rad
        wanted_rad = np.minimum(self._longest_step_rad(np.abs(error_rad)), self._max_step_rad)
        self._step_rad = np.clip(
            np.copysign(wanted_rad, error_rad),
            self._step_rad - self._max_change_rad,
            self._step_rad + self._max_change_rad,
        )
        self.goal_rad = self._envelope.clip(self.goal_rad + self._step_rad)
        return self.goal_rad

    def _longest_step_rad(self, distance_rad: Floats) -> Floats:
        """Return the step which, with ever shorter ones after it, covers just this distance."""
        steps = np.floor((1 + np.sqrt(1 + 8 * distance_rad / self._max_change_rad)) / 2)
        return np.asarray(distance_rad / steps + self._max_change_rad * (steps - 1) / 2)
