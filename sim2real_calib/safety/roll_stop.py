"""Finds the roll's end stop by feel, on an arm whose calibration does not say where it is.

Since 0.4.3, LeRobot stores the roll's range as a whole turn, about whichever angle it was homed
at. The real travel is about 337°, so a stop can lie anywhere, even right beside the rest pose.
"""

from dataclasses import dataclass

from sim2real_calib.arm.so101 import ROLL
from sim2real_calib.arrays import Floats
from sim2real_calib.safety.description import ArmDescription
from sim2real_calib.safety.monitor import FAULT
from sim2real_calib.safety.statics import Statics


@dataclass(frozen=True)
class RollSearchConfig:
    """How the roll feels for its stop. Tuned by judgement."""

    speed_rad_s: float = 0.3  # About as fast as the light torque turns the roll.
    lean_share: float = 0.8  # Of the drive that friction explains, so that leaning is no stall.
    patience_s: float = 0.4  # A free roll has moved on by then, even at the factory's acceleration.
    back_off_rad: float = 0.05


ROLL_SEARCH = RollSearchConfig()
FEELING_RAD_S = ROLL_SEARCH.speed_rad_s  # OLD


def overtravel_rad(arm: ArmDescription) -> float:
    """Return how far commands at the search's speed must go past a stop for it to be found."""
    return _lead_rad(arm) + ROLL_SEARCH.patience_s * ROLL_SEARCH.speed_rad_s


class RollStop:
    """Lets the roll into new ground only with a light torque, and keeps it off a stop once met.

    Only one stop is believed, since the other is most of a turn away. A roll that is also held
    back on its other side, or on ground that it has covered, is left to the fault detector.
    """

    def __init__(self, arm: ArmDescription, start_rad: Floats) -> None:
        self._lead_rad = _lead_rad(arm)
        self._patience = round(ROLL_SEARCH.patience_s * arm.rate_hz)
        # By side, -1 or 1, how far the roll may go or has been. Angles are multiplied by the side.
        self._limits_rad: dict[int, float] = {}
        self._reached_rad = {
            side: max(side * float(pose_rad[ROLL]) for pose_rad in (arm.rest_rad, start_rad))
            for side in (() if arm.servos.roll_was_swept else (-1, 1))
        }
        self._leaning_at_rad, self._leaning_cycles = 0.0, 0

    def limit(self, target_rad: Floats, position_rad: Floats) -> Floats:
        """Take this cycle's target and reading, and return the target that the roll may have."""
        wanted_rad = roll_rad = float(target_rad[ROLL])
        at_rad = float(position_rad[ROLL])
        for side, reached_rad in self._reached_rad.items():
            self._reached_rad[side] = reached_rad = max(reached_rad, side * at_rad)
            roll_rad = side * min(side * roll_rad, reached_rad + self._lead_rad)
        if roll_rad == wanted_rad or abs(at_rad - self._leaning_at_rad) > FAULT.still_rad:
            self._leaning_at_rad, self._leaning_cycles = at_rad, 0
        else:
            self._leaning_cycles += 1
        if self._leaning_cycles >= self._patience:
            side = 1 if wanted_rad > roll_rad else -1
            self._limits_rad = {side: self._reached_rad[side] - ROLL_SEARCH.back_off_rad}
            self._reached_rad = {}
        for side, limit_rad in self._limits_rad.items():
            roll_rad = side * min(side * roll_rad, limit_rad)
        limited_rad = target_rad.copy()
        limited_rad[ROLL] = roll_rad
        return limited_rad


def _lead_rad(arm: ArmDescription) -> float:
    """Return the error with which the roll leans on whatever is in its way."""
    _, most_duty = Statics(arm).explained_duty(arm.rest_rad)
    return float(ROLL_SEARCH.lean_share * most_duty[ROLL] / arm.servos.duty_per_rad[ROLL])
