"""Finds the roll's end stop by feel, on an arm whose calibration does not say where it is.

Since 0.4.3, LeRobot stores the roll's range as a whole turn, about whichever angle it was homed
at. The real travel is about 337°, so a stop can lie anywhere, even right beside the rest pose.
"""

import math
from dataclasses import dataclass

from sim2real_calib.arm.so101 import ROLL
from sim2real_calib.arrays import Floats
from sim2real_calib.safety.description import ArmDescription
from sim2real_calib.safety.monitor import FAULT, Stop
from sim2real_calib.safety.statics import Statics


@dataclass(frozen=True)
class RollSearchConfig:
    """How the roll feels for its stop. Tuned by judgement."""

    speed_rad_s: float = 0.3  # About as fast as the light torque turns the roll.
    lean_share: float = 0.8  # Of the drive that friction explains, so that leaning is no stall.
    patience_s: float = 0.4  # A free roll has moved on by then, even at the factory's acceleration.
    back_off_rad: float = 0.05
    most_cut_share: float = 1 / 3  # If a stop takes more of the roll's travel, record again.


ROLL_SEARCH = RollSearchConfig()


def overtravel_rad(arm: ArmDescription) -> float:
    """Return how far commands at the search's speed must go past a stop for it to be found."""
    return _lead_rad(arm) + ROLL_SEARCH.patience_s * ROLL_SEARCH.speed_rad_s


class RollStop:
    """Lets the roll into new ground only with a light torque, and keeps it off a stop once met.

    The two stops are most of a turn apart, so a roll that is held back on both sides has a fault.
    One that is held back on ground that it has covered is left to the fault detector.
    """

    def __init__(self, arm: ArmDescription, start_rad: Floats) -> None:
        self._lead_rad = _lead_rad(arm)
        self._patience_cycles = round(ROLL_SEARCH.patience_s * arm.rate_hz)
        rolls_rad = float(arm.rest_rad[ROLL]), float(start_rad[ROLL])
        if arm.servos.roll_was_swept:
            rolls_rad = -math.inf, math.inf
        self._least_rad, self._most_rad = sorted(rolls_rad)  # The ground that it has covered.
        self._low_rad, self._high_rad = -math.inf, math.inf  # Short of where it was held back.
        self._leaning_at_rad, self._leaning_cycles = 0.0, 0
        self._last_wanted_rad = float(start_rad[ROLL])
        self._wanted_travel_rad = self._cut_travel_rad = 0.0

    @property
    def notes(self) -> list[str]:
        """What the user should know of a stop that was found."""
        limits_rad = [limit for limit in (self._low_rad, self._high_rad) if math.isfinite(limit)]
        if len(limits_rad) != 1:
            return []
        cut_share = self._cut_travel_rad / self._wanted_travel_rad
        note = (
            f"wrist_roll met its stop or a snag, and went no further than "
            f"{math.degrees(limits_rad[0]):.0f}°, which cut {cut_share:.0%} of its motion."
        )
        if cut_share > ROLL_SEARCH.most_cut_share:
            note += " Turn it towards the middle of its travel, and record again."
        return [note]

    @property
    def fault(self) -> Stop | None:
        """The reason to end the run, once the roll has been held back on both sides."""
        if math.isinf(self._high_rad - self._low_rad):
            return None
        cause = (
            "wrist_roll stalled on both sides, under the light torque with which it feels for its "
            "stop. Look for a tight cable, an obstacle or a stiff joint."
        )
        has_turned = self._low_rad < self._high_rad
        return Stop(cause, park=True) if has_turned else Stop(cause, pushing=(ROLL,))

    def limit(self, target_rad: Floats, position_rad: Floats) -> Floats:
        """Take this cycle's target and reading, and return the target that the roll may have."""
        wanted_rad, at_rad = float(target_rad[ROLL]), float(position_rad[ROLL])
        self._least_rad, self._most_rad = min(self._least_rad, at_rad), max(self._most_rad, at_rad)
        allowed_rad = min(max(wanted_rad, self._low_rad), self._high_rad)
        step_rad, self._last_wanted_rad = abs(wanted_rad - self._last_wanted_rad), wanted_rad
        self._wanted_travel_rad += step_rad
        if allowed_rad != wanted_rad:
            self._cut_travel_rad += step_rad
        light_rad = min(
            max(allowed_rad, self._least_rad - self._lead_rad), self._most_rad + self._lead_rad
        )
        if light_rad == allowed_rad or abs(at_rad - self._leaning_at_rad) > FAULT.still_rad:
            self._leaning_at_rad, self._leaning_cycles = at_rad, 0
        else:
            self._leaning_cycles += 1
        if self._leaning_cycles >= self._patience_cycles:
            if allowed_rad > light_rad:
                light_rad = self._high_rad = self._most_rad - ROLL_SEARCH.back_off_rad
            else:
                light_rad = self._low_rad = self._least_rad + ROLL_SEARCH.back_off_rad
        limited_rad = target_rad.copy()
        limited_rad[ROLL] = light_rad
        return limited_rad


def _lead_rad(arm: ArmDescription) -> float:
    """Return the error with which the roll leans on whatever is in its way."""
    _, most_duty = Statics(arm).explained_duty(arm.rest_rad)
    return float(ROLL_SEARCH.lean_share * most_duty[ROLL] / arm.servos.duty_per_rad[ROLL])
