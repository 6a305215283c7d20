"""The virtual arm in this process, on a clock that moves only when told to."""

from dataclasses import dataclass

import numpy as np

from sim2real_calib.arm.bus import (
    FEEDBACK_ADDRESS,
    FEEDBACK_SIZE,
    BusError,
    Feedback,
    decode_settings,
)
from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arm.sts3215 import MEMORY_SIZE
from sim2real_calib.arm.virtual.arm import VirtualArm
from sim2real_calib.arm.virtual.hidden import HiddenArm
from sim2real_calib.arrays import Floats, Ints

_SERVOS = range(len(JOINTS))
_SETTLING_S = 1.0


class SteppedBus:
    """A ``Bus`` whose transfers take no time. ``now`` and ``sleep`` stand in for the clock's."""

    def __init__(self, arm: VirtualArm) -> None:
        self.arm = arm
        self._now_s = arm.time_s

    def now(self) -> float:
        return self._now_s

    def sleep(self, duration_s: float) -> None:
        self._now_s += max(0.0, duration_s)
        self.arm.advance_to(self._now_s)

    def read_feedback(self) -> Feedback:
        self._expect_answers("reading the servos")
        if self.arm.take_garbled():
            raise BusError("reading the servos failed: wrong checksum")
        return Feedback.decode([self.arm.read(i, FEEDBACK_ADDRESS, FEEDBACK_SIZE) for i in _SERVOS])

    def read_registers(self) -> dict[str, dict[str, int]]:
        self._expect_answers("reading the registers")
        return decode_settings([self.arm.read(i, 0, MEMORY_SIZE) for i in _SERVOS])

    def write_goals(self, goal_ticks: Ints) -> None:
        self.arm.receive_goals(goal_ticks)

    def set_torque(self, enabled: bool) -> None:
        self._write("Torque_Enable", int(enabled))

    def set_acceleration(self, acceleration: int) -> None:
        self._write("Acceleration", acceleration)

    def close(self) -> None:
        """There is no port to release."""

    def _write(self, name: str, value: int) -> None:
        for servo in _SERVOS:
            if servo not in self.arm.silent:
                self.arm.put(servo, name, value)
        self._expect_answers(f"writing {name}")

    def _expect_answers(self, action: str) -> None:
        if self.arm.silent:
            raise BusError.from_silence(action, [JOINTS[i] for i in sorted(self.arm.silent)])


@dataclass(frozen=True)
class Playback:
    """A log in the arm's frame. At each stamp the joints were read, and then a command sent."""

    time_s: Floats  # From zero, on the firmware's millisecond grid.
    commands_rad: Floats  # As sent, so rounded to ticks.
    positions_rad: Floats


def play(hidden: HiddenArm, commands_rad: Floats, rate_hz: float) -> Playback:
    """Send one row of commands per cycle, with no guard, and return what a recorder would have.

    The arm first settles under power at the first command. All angles are in the arm's frame.
    """
    arm = VirtualArm(hidden)
    bus, calibration = SteppedBus(arm), arm.calibration
    arm.place(hidden.to_model_rad(commands_rad[0]))
    bus.write_goals(calibration.to_ticks(commands_rad[0]))
    bus.sleep(_SETTLING_S)

    goal_ticks = calibration.to_ticks(commands_rad)
    time_s, position_ticks = np.empty(len(goal_ticks)), np.empty_like(goal_ticks)
    for cycle, goals in enumerate(goal_ticks):
        time_s[cycle] = arm.time_s - _SETTLING_S
        position_ticks[cycle] = bus.read_feedback().position_ticks
        bus.write_goals(goals)
        bus.sleep(1 / rate_hz)
    return Playback(time_s, calibration.to_rad(goal_ticks), calibration.to_rad(position_ticks))
