"""Watches a moving arm for reasons to stop.

Durations count cycles, not the clock: a host that stalls for a moment gives the arm more time to
catch up, never less.
"""

import math
import statistics
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sim2real_calib.arm.driver import SLOWEST_RAD_S, Health, Reading
from sim2real_calib.arm.lerobot_calibration import RECALIBRATE
from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arrays import Floats
from sim2real_calib.logs.rosbag.topics import NS_PER_S
from sim2real_calib.safety.description import ArmDescription
from sim2real_calib.safety.guard import GUARD
from sim2real_calib.safety.statics import Statics


@dataclass(frozen=True)
class FaultConfig:
    """What counts as a fault. Tuned by judgement, unless marked."""

    debounce_s: float = 0.1  # Derived: over half a swing of the arm's ringing, at about 6 Hz.
    delay_s: float = 0.15  # Tuned on the real logs: the lag besides that of the servo's profile,
    dead_zone_rad: float = 4 * math.tau / 4096  # and the error that takes no torque.
    still_rad: float = 3 * math.tau / 4096  # A joint that moves less stands still,
    following_rad: float = 0.05  # and one that moves this far towards its goal follows it.
    new_pose_rad: float = 0.08  # Gravity is worked out again after this much motion.
    overload_share: float = 0.95  # Stop before the servo's own protection lets go of the joint.
    jump_rad: float = 0.3  # An encoder has jumped if it moved this much further
    fastest_rad_s: float = 10.0  # than this speed explains. Derived: twice the servo's top speed.
    max_temperature_c: float = 65
    supply_shares: tuple[float, float] = (0.8, 1.2)  # Of the voltage that the plan was checked for.


FAULT = FaultConfig()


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


class FaultDetector:
    """Compares each reading with the goals that were sent before it.

    Attributes:
        joints: Each joint's tracker.
        explained_duty: For each joint, the least and the most drive that gravity and friction
            explain at present.
    """

    def __init__(self, arm: ArmDescription, start_rad: Floats) -> None:
        self._arm = arm
        self._statics = Statics(arm)
        self.joints = [JointTracker(arm, i, angle) for i, angle in enumerate(start_rad.tolist())]
        self._last: tuple[int, Floats] | None = None
        self._jumped: set[int] = set()
        self._unhealthy_cycles: dict[tuple[str, int], int] = {}
        self._explain_duty(start_rad)

    def check(self, goal_rad: Floats, stamp_ns: int, reading: Reading) -> list[Stop]:
        """Take the latest goal and reading, and return the reasons to stop, likeliest first."""
        return [
            *self._jumps(stamp_ns, reading.position_rad),
            *(self._health_faults(reading.health) if reading.health else ()),
            *self.blockages(goal_rad, reading),
        ]

    def blockages(self, goal_rad: Floats, reading: Reading) -> Iterator[Stop]:
        """Yield a stop for each joint that is held back. Without duties, only its lag can tell."""
        if np.abs(reading.position_rad - self._explained_at_rad).max() > FAULT.new_pose_rad:
            self._explain_duty(reading.position_rad)
        goals, positions = goal_rad.tolist(), reading.position_rad.tolist()
        duties = [None] * len(goals) if reading.duty is None else reading.duty.tolist()
        for i, joint in enumerate(self.joints):
            if i in self._jumped:
                continue
            if symptom := joint.check(goals[i], positions[i], duties[i], self.explained_duty[i]):
                cure = "Look for an obstacle, a tight cable or too much load."
                yield Stop(f"{JOINTS[i]} {symptom}. {cure}", pushing=(i,))

    def _explain_duty(self, pose_rad: Floats) -> None:
        self._explained_at_rad = pose_rad
        cap = FAULT.overload_share * self._arm.servos.overload_duty
        least, most = np.clip(self._statics.explained_duty(pose_rad), -cap, cap).tolist()
        self.explained_duty: list[tuple[float, float]] = list(zip(least, most, strict=True))

    def _jumps(self, stamp_ns: int, position_rad: Floats) -> Iterator[Stop]:
        last_ns, last_rad = self._last or (stamp_ns, position_rad)
        self._last = stamp_ns, position_rad
        reach_rad = FAULT.jump_rad + FAULT.fastest_rad_s * (stamp_ns - last_ns) / NS_PER_S
        for index, jump_rad in enumerate((position_rad - last_rad).tolist()):
            if abs(jump_rad) > min(reach_rad, math.pi):
                self._jumped.add(index)  # A goal that followed this reading could be a full turn.
                yield Stop(
                    f"{JOINTS[index]}'s encoder jumped by {abs(math.degrees(jump_rad)):.0f}°. "
                    f"Its seam may lie inside the joint's travel. {RECALIBRATE}"
                )

    def _health_faults(self, health: Health) -> Iterator[Stop]:
        before, self._unhealthy_cycles = self._unhealthy_cycles, {}

        def lasts(name: str, index: int = 0) -> bool:
            self._unhealthy_cycles[name, index] = cycles = before.get((name, index), 0) + 1
            return cycles >= FAULT.debounce_s * self._arm.rate_hz

        supply_v, usual_v = statistics.median(health.voltage_v.tolist()), self._arm.supply_v
        least_share, most_share = FAULT.supply_shares
        if not least_share <= supply_v / usual_v <= most_share and lasts("supply"):
            cause = f"The supply voltage went from {usual_v:.1f} to {supply_v:.1f} V."
            yield Stop(f"{cause} Check the power supply.", park=True)
        for index, alarm in health.alarms.items():
            if lasts("alarm", index):
                pushing = (index,) if alarm.strained and index not in self._jumped else ()
                yield Stop(f"{JOINTS[index]} reports an alarm: {alarm.name}.", pushing=pushing)
        for index, celsius in enumerate(health.temperature_c.tolist()):
            if celsius >= FAULT.max_temperature_c and lasts("heat", index):
                yield Stop(f"{JOINTS[index]} is hot: its temperature is {celsius} °C.", park=True)


class JointTracker:
    """Tells a joint that is held back from one that only lags, sags or sticks.

    It works in plain floats, which for six joints are faster than arrays.

    Attributes:
        follows: Whether the joint has yet been seen to follow its goal.
    """

    def __init__(self, arm: ArmDescription, index: int, start_rad: float) -> None:
        self.follows = False
        self._duty_per_rad = float(arm.servos.duty_per_rad[index])
        self._debounce_cycles = round(FAULT.debounce_s * arm.rate_hz)
        self._slowest_step_rad = SLOWEST_RAD_S / arm.rate_hz
        lag_s = FAULT.delay_s + GUARD.max_speed_rad_s / float(arm.servos.acceleration_rad_s2[index])
        lag_cycles = round(arm.rate_hz * lag_s)
        self._goals_rad = deque([start_rad] * lag_cycles, maxlen=lag_cycles)
        self._start_rad = self._low_rad = self._high_rad = self._still_at_rad = start_rad
        self._astray_cycles = self._stalled_cycles = 0

    @property
    def suspect_cycles(self) -> int:
        """For how long the joint has been beyond a threshold."""
        return max(self._astray_cycles, self._stalled_cycles)

    def check(
        self, goal_rad: float, at_rad: float, duty: float | None, explained: tuple[float, float]
    ) -> str | None:
        """Take the latest goal and reading, and say what has been wrong for long, if anything."""
        if not self.follows and abs(moved_rad := at_rad - self._start_rad) > FAULT.following_rad:
            self.follows = moved_rad * (goal_rad - self._start_rad) > 0
        least, most = explained
        error_rad = self._error_beyond_lag_rad(goal_rad, at_rad)
        dead_duty = self._duty_per_rad * FAULT.dead_zone_rad
        astray = not least - dead_duty <= error_rad * self._duty_per_rad <= most + dead_duty
        self._astray_cycles = self._astray_cycles + 1 if astray else 0

        # The servo's own duty needs no allowance for lag, so this finds a jam in fast motion.
        moved = abs(at_rad - self._still_at_rad) > FAULT.still_rad
        if moved or duty is None or least <= duty <= most:
            self._still_at_rad, self._stalled_cycles = at_rad, 0
        else:
            self._stalled_cycles += 1
            if self._stalled_cycles >= self._debounce_cycles:
                return f"stalled at {abs(duty):.0%} of full drive"
        if self._astray_cycles >= self._debounce_cycles:
            return f"has a tracking error of {abs(math.degrees(error_rad)):.1f}°"
        return None

    def _error_beyond_lag_rad(self, goal_rad: float, at_rad: float) -> float:
        """Return the way to the nearest position that lag explains.

        Those lie among the recent goals, or where the slowest healthy servo could still be on its
        way back from an earlier one.
        """
        oldest_rad = self._goals_rad[0]
        self._goals_rad.append(goal_rad)
        self._low_rad = min(self._low_rad + self._slowest_step_rad, oldest_rad)
        self._high_rad = max(self._high_rad - self._slowest_step_rad, oldest_rad)
        if at_rad > goal_rad and at_rad > self._high_rad:
            return min(max(self._high_rad, max(self._goals_rad)) - at_rad, 0)
        if at_rad < goal_rad and at_rad < self._low_rad:
            return max(min(self._low_rad, min(self._goals_rad)) - at_rad, 0)
        return 0
