"""Watches a moving arm for reasons to stop.

Durations count bus cycles, not the clock: a host that stalls for a moment gives the arm more time
to catch up, never less.
"""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from sim2real_calib.arm.bus import Feedback
from sim2real_calib.arm.registers import Alarm
from sim2real_calib.arm.so101 import JOINTS, RAD_PER_TICK
from sim2real_calib.arrays import Bools, Floats
from sim2real_calib.safety.description import ArmDescription

# Lift and elbow get more, as gravity and friction hold a 5 V arm some 0.2 rad from its goal.
_TRACKING_RAD = np.array([0.2, 0.3, 0.3, 0.2, 0.2, 0.2])
_LAG_S = 0.5
_DEBOUNCE_S = 0.1
_STILL_RAD = 6 * RAD_PER_TICK
_STALL_SWEEP_RAD = 0.25
_STRAIN_S = 1.0  # The firmware's overload protection lets go of the joint after 2 s.
_JUMP_RAD = math.pi / 2
_MAX_TEMPERATURE_C = 65


@dataclass(frozen=True)
class Stop:
    """A reason to end a run.

    Attributes:
        cause: A sentence for the user.
        park: Whether the arm can still be trusted to fold. Otherwise it holds.
        pushing: The joints that may be pressing on something.
    """

    cause: str
    park: bool = False
    pushing: tuple[int, ...] = ()


def name_alarms(status: int) -> str:
    names = [str(alarm.name).lower() for alarm in Alarm if status & alarm]
    return " and ".join(names) or f"status {status}"


class Monitor:
    """Compares each reading with the goals that were sent before it."""

    def __init__(self, arm: ArmDescription, start_rad: Floats) -> None:
        self._rate_hz = arm.rate_hz
        self._strain_duty = np.array([_strain_duty(arm.registers[joint]) for joint in JOINTS])
        # A gain below LeRobot's needs a larger error for the same torque.
        gains = np.array([arm.registers[joint]["P_Coefficient"] for joint in JOINTS])
        self._softness = (16 / gains.clip(min=8)).clip(min=1)
        lag_cycles = round(_LAG_S * arm.rate_hz)
        self._goals_rad = deque([start_rad] * lag_cycles, maxlen=lag_cycles)
        self._last_rad = self._still_at_rad = start_rad
        self._still_cycles = np.zeros(len(JOINTS))
        self._swept_low_rad = self._swept_high_rad = start_rad
        self._cycles = dict.fromkeys(("tracking", "strain", "alarm", "heat"), self._still_cycles)

    def check(self, goal_rad: Floats, position_rad: Floats, feedback: Feedback) -> Stop | None:
        """Take the latest goal and reading, and return the gravest reason to stop, if any."""
        self._goals_rad.append(goal_rad)
        stops = [
            *self._jumps(position_rad),
            *self._blockages(position_rad, feedback),
            *self._ailments(feedback),
        ]
        return stops[0] if stops else None

    def _jumps(self, position_rad: Floats) -> Iterator[Stop]:
        jumps_rad, self._last_rad = np.abs(position_rad - self._last_rad), position_rad
        for index in np.flatnonzero(jumps_rad > _JUMP_RAD):
            yield Stop(
                f"{JOINTS[index]}'s encoder jumped by {math.degrees(jumps_rad[index]):.0f}°. "
                "Its seam may lie inside the joint's travel: run lerobot-calibrate."
            )

    def _blockages(self, position_rad: Floats, feedback: Feedback) -> Iterator[Stop]:
        # Lag explains any position among the recent goals.
        goals_rad = np.array(self._goals_rad)
        error_rad = np.abs(position_rad - np.clip(position_rad, goals_rad.min(0), goals_rad.max(0)))
        astray = self._lasts("tracking", error_rad > _TRACKING_RAD * self._softness, _DEBOUNCE_S)
        ignored_rad = self._ignored_sweep_rad(position_rad)
        straining = (np.abs(feedback.load) > self._strain_duty) & (self._still_cycles > 0)
        strained = self._lasts("strain", straining, _STRAIN_S)
        deaf = ignored_rad > _STALL_SWEEP_RAD * self._softness
        blocked = np.flatnonzero(astray | strained | deaf)
        for index in blocked:
            if astray[index]:
                what = f"has a tracking error of {math.degrees(error_rad[index]):.0f}°"
            elif strained[index]:
                what = f"stalled at {abs(feedback.load[index]):.0%} of full drive"
            else:
                what = f"stalled while its goal moved by {math.degrees(ignored_rad[index]):.0f}°"
            yield Stop(
                f"{JOINTS[index]} {what}. Look for an obstacle, a tight cable or too much load.",
                pushing=tuple(blocked.tolist()),
            )

    def _ignored_sweep_rad(self, position_rad: Floats) -> Floats:
        """Return the span of the goals that each joint had time to answer, and did not."""
        moved = np.abs(position_rad - self._still_at_rad) > _STILL_RAD
        self._still_at_rad = np.where(moved, position_rad, self._still_at_rad)
        self._still_cycles = np.where(moved, 0, self._still_cycles + 1)
        age = len(self._goals_rad) // 2
        goal_rad, waited = self._goals_rad[-1 - age], self._still_cycles > age
        self._swept_low_rad = np.where(waited, np.minimum(self._swept_low_rad, goal_rad), goal_rad)
        self._swept_high_rad = np.where(
            waited, np.maximum(self._swept_high_rad, goal_rad), goal_rad
        )
        return self._swept_high_rad - self._swept_low_rad

    def _ailments(self, feedback: Feedback) -> Iterator[Stop]:
        for index in np.flatnonzero(self._lasts("alarm", feedback.status != 0, 2 * _DEBOUNCE_S)):
            status = int(feedback.status[index])
            pushing = (int(index),) if status & (Alarm.OVERLOAD | Alarm.CURRENT) else ()
            yield Stop(f"{JOINTS[index]} reports an alarm: {name_alarms(status)}.", pushing=pushing)
        hot = feedback.temperature_c >= _MAX_TEMPERATURE_C
        for index in np.flatnonzero(self._lasts("heat", hot, 2 * _DEBOUNCE_S)):
            yield Stop(
                f"{JOINTS[index]} is hot: its temperature is {feedback.temperature_c[index]} °C.",
                park=True,
            )

    def _lasts(self, name: str, condition: Bools, duration_s: float) -> Bools:
        self._cycles[name] = np.where(condition, self._cycles[name] + 1, 0)
        return self._cycles[name] >= duration_s * self._rate_hz


def _strain_duty(registers: Mapping[str, int]) -> float:
    """Return a duty a little below that at which this servo gives up or can give no more."""
    return 0.95 * min(registers["Overload_Torque"] / 100, registers["Torque_Limit"] / 1000)
