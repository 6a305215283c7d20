"""Finds the roll's end stop by feel, on an arm whose calibration does not say where it is.

Since 0.4.3, LeRobot stores the roll's range as a whole turn, about whichever angle it was homed
at. The real travel is about 337°, so a stop can lie anywhere, even right beside the rest pose.
"""

from sim2real_calib.arm.so101 import ROLL
from sim2real_calib.arm.sts3215 import RAD_PER_TICK
from sim2real_calib.arrays import Floats
from sim2real_calib.safety.description import ArmDescription
from sim2real_calib.safety.statics import Statics

FEELING_RAD_S = 0.3
"""About as fast as the light torque turns the roll."""

_LEAN_SHARE = 0.8  # Of the drive that friction explains, so that leaning raises no stall.
_PATIENCE_S = 0.4  # A free roll has moved on by then, even at the factory's acceleration.
_PROGRESS_RAD = 3 * RAD_PER_TICK
_BACK_OFF_RAD = 0.05


def overtravel_rad(arm: ArmDescription) -> float:
    """Return how far commands at ``FEELING_RAD_S`` must go past a stop for it to be found."""
    return _lead_rad(arm) + _PATIENCE_S * FEELING_RAD_S


def _lead_rad(arm: ArmDescription) -> float:
    """Return the error with which the roll leans on whatever is in its way."""
    loads = Statics(arm)
    _, most_duty = loads.explained_duty(arm.rest_rad)
    return float(_LEAN_SHARE * most_duty[ROLL] / loads.duty_per_rad[ROLL])


class RollStop:
    """Lets the roll into new ground only with a light torque, and keeps it off a stop once met.

    Only one stop is believed, since the other is most of a turn away. A roll that is also held
    back on its other side, or on ground that it has covered, is left to the monitor.
    """

    def __init__(self, arm: ArmDescription, start_rad: Floats) -> None:
        self._lead_rad = _lead_rad(arm)
        self._patience = round(_PATIENCE_S * arm.rate_hz)
        # By side, -1 or 1, how far the roll may go or has been. Angles are multiplied by the side.
        self._limits_rad: dict[int, float] = {}
        self._reached_rad = {
            side: max(side * float(pose_rad[ROLL]) for pose_rad in (arm.rest_rad, start_rad))
            for side in (() if arm.calibration.roll_was_swept else (-1, 1))
        }
        self._leaning_at_rad, self._leaning_cycles = 0.0, 0

    def limit(self, target_rad: Floats, position_rad: Floats) -> Floats:
        """Take this cycle's target and reading, and return the target that the roll may have."""
        wanted_rad = roll_rad = float(target_rad[ROLL])
        at_rad = float(position_rad[ROLL])
        for side, reached_rad in self._reached_rad.items():
            self._reached_rad[side] = reached_rad = max(reached_rad, side * at_rad)
            roll_rad = side * min(side * roll_rad, reached_rad + self._lead_rad)
        if roll_rad == wanted_rad or abs(at_rad - self._leaning_at_rad) > _PROGRESS_RAD:
            self._leaning_at_rad, self._leaning_cycles = at_rad, 0
        else:
            self._leaning_cycles += 1
        if self._leaning_cycles >= self._patience:
            side = 1 if wanted_rad > roll_rad else -1
            self._limits_rad = {side: self._reached_rad[side] - _BACK_OFF_RAD}
            self._reached_rad = {}
        for side, limit_rad in self._limits_rad.items():
            roll_rad = side * min(side * roll_rad, limit_rad)
        limited_rad = target_rad.copy()
        limited_rad[ROLL] = roll_rad
        return limited_rad
