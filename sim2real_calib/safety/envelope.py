"""The goals that may ever reach the servos."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from sim2real_calib.arm.calibration import ArmCalibration
from sim2real_calib.arrays import Floats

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
