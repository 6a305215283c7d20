"""Watches a moving arm for reasons to stop.

Durations count bus cycles, not the clock: a host that stalls for a moment gives the arm more time
to catch up, never less.
"""

import math
import statistics
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from sim2real_calib.arm.bus import Feedback
from sim2real_calib.arm.lerobot_calibration import RECALIBRATE
from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arm.sts3215 import RAD_PER_TICK, Alarm
from sim2real_calib.arrays import Floats
from sim2real_calib.logs.rosbag.topics import NS_PER_S, JointSample
from sim2real_calib.safety.description import ArmDescription
from sim2real_calib.safety.guard import Envelope
from sim2real_calib.safety.statics import Statics

# Tells a joint that is held back from one that only lags, sags or sticks.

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


_JUMP_RAD = 0.3
_FASTEST_RAD_S = 10.0  # Twice the servo's own top speed.
_MAX_TEMPERATURE_C = 65
_SUPPLY_SHARES = (0.8, 1.2)  # Of the voltage that the plan was checked for.
_NEW_POSE_RAD = 0.08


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
    """Compares each reading with the goals that were sent before it.

    Attributes:
        joints: Each joint's tracker.
    """

    def __init__(self, arm: ArmDescription, start_rad: Floats) -> None:
        self._arm = arm
        self._loads = Statics(arm)
        self.joints = [
            JointTracker(arm.registers[joint], duty_per_rad, arm.rate_hz, angle_rad)
            for joint, duty_per_rad, angle_rad in zip(
                JOINTS, self._loads.duty_per_rad.tolist(), start_rad.tolist(), strict=True
            )
        ]
        self._last: JointSample | None = None
        self._lost: set[int] = set()
        self._cycles: dict[tuple[str, int], int] = {}
        self._explain(start_rad)

    def check(self, goal_rad: Floats, state: JointSample, feedback: Feedback) -> list[Stop]:
        """Take the latest goal and reading, and return the reasons to stop, likeliest first."""
        return [*self._jumps(state), *self._ailments(feedback), *self.blockages(goal_rad, state)]

    def blockages(self, goal_rad: Floats, state: JointSample) -> Iterator[Stop]:
        if np.abs(state.position_rad - self._explained_at_rad).max() > _NEW_POSE_RAD:
            self._explain(state.position_rad)
        readings = zip(
            goal_rad.tolist(), state.position_rad.tolist(), state.duty.tolist(), strict=True
        )
        for index, reading in enumerate(readings):
            if index not in self._lost and (what := self.joints[index].check(*reading)):
                cure = "Look for an obstacle, a tight cable or too much load."
                yield Stop(f"{JOINTS[index]} {what}. {cure}", pushing=(index,))

    def _explain(self, pose_rad: Floats) -> None:
        self._explained_at_rad = pose_rad
        # Stay below the firmware's overload protection, which would let go of the joint.
        cap = 0.95 * self._loads.overload_duty
        least, most = np.clip(self._loads.explained_duty(pose_rad), -cap, cap).tolist()
        for joint, *explained in zip(self.joints, least, most, strict=True):
            joint.explained_duty = explained[0], explained[1]

    def _jumps(self, state: JointSample) -> Iterator[Stop]:
        last, self._last = self._last or state, state
        reach_rad = _JUMP_RAD + _FASTEST_RAD_S * (state.stamp_ns - last.stamp_ns) / NS_PER_S
        for index, jump_rad in enumerate((state.position_rad - last.position_rad).tolist()):
            if abs(jump_rad) > min(reach_rad, math.pi):
                self._lost.add(index)  # A goal that followed this reading could be a full turn.
                yield Stop(
                    f"{JOINTS[index]}'s encoder jumped by {abs(math.degrees(jump_rad)):.0f}°. "
                    f"Its seam may lie inside the joint's travel. {RECALIBRATE}"
                )

    def _ailments(self, feedback: Feedback) -> Iterator[Stop]:
        before, self._cycles = self._cycles, {}

        def lasts(name: str, index: int = 0) -> bool:
            self._cycles[name, index] = cycles = before.get((name, index), 0) + 1
            return cycles >= DEBOUNCE_S * self._arm.rate_hz

        supply_v, usual_v = statistics.median(feedback.voltage_v.tolist()), self._arm.supply_v
        if not _SUPPLY_SHARES[0] <= supply_v / usual_v <= _SUPPLY_SHARES[1] and lasts("supply"):
            cause = f"The supply voltage went from {usual_v:.1f} to {supply_v:.1f} V."
            yield Stop(f"{cause} Check the power supply.", park=True)
        for index, status in enumerate(feedback.status.tolist()):
            if status and lasts("alarm", index):
                strained = status & (Alarm.OVERLOAD | Alarm.CURRENT) and index not in self._lost
                cause = f"{JOINTS[index]} reports an alarm: {name_alarms(status)}."
                yield Stop(cause, pushing=(index,) if strained else ())
        for index, celsius in enumerate(feedback.temperature_c.tolist()):
            if celsius >= _MAX_TEMPERATURE_C and lasts("heat", index):
                yield Stop(f"{JOINTS[index]} is hot: its temperature is {celsius} °C.", park=True)
