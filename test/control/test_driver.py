"""Runs through a driver that offers positions alone, as a ROS controller might."""

import numpy as np
import pytest

from scenarios.matrix import HIDDEN
from scenarios.witness import WitnessedArm
from sim2real_calib.arm.driver import Inspection, Reading, ServoProperties
from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arm.virtual.stepped import SteppedBus
from sim2real_calib.control.bridge import Bridge, BridgeSettings
from sim2real_calib.control.run import Phase
from sim2real_calib.excitation.designs import find_design
from sim2real_calib.excitation.plan import fit_plan
from sim2real_calib.excitation.player import Player, cycles
from sim2real_calib.logs.rosbag.topics import NS_PER_S


class PositionDriver:
    """It reads no register, and describes the servos by their nominal values."""

    def __init__(self, arm):
        self.bus, self.frame = SteppedBus(arm), arm.calibration

    def inspect(self, **_):
        servos = ServoProperties(
            half_range_rad=self.frame.half_range_rad,
            roll_was_swept=False,
            duty_per_rad=np.full(6, 2.6),
            overload_duty=np.full(6, 0.8),
            acceleration_rad_s2=np.full(6, 39.0),
            held_goal_rad=np.full(6, np.nan),
            torque_limits=("",) * 6,
            identity="a controller",
            settings={},
        )
        return Inspection(servos, self.read().position_rad, supply_v=9.0)

    def read(self):
        return Reading(self.frame.to_rad(self.bus.read_feedback().position_ticks))

    def write_goals(self, goal_rad):
        self.bus.write_goals(self.frame.to_ticks(goal_rad))
        return goal_rad

    take_hold = write_goals

    def release(self):
        self.bus.set_torque(False)


def begin():
    """Return the arm, the bridge, the player and the cycles of the short plan."""
    driver = PositionDriver(arm := WitnessedArm(HIDDEN))

    def clock():
        return round((1 + driver.bus.now()) * NS_PER_S)

    bridge = Bridge(driver, BridgeSettings(), clock, lambda *_: None)
    player = Player(fit_plan(find_design("short"), bridge.arm), lambda *_: None)
    return arm, bridge, player, cycles(bridge, player, clock, driver.bus.sleep)


def test_a_whole_run_completes():
    arm, bridge, player, phases = begin()
    assert (list(phases)[-1], bridge.run.causes, player.done) == (Phase.PARKED, [], True)
    assert arm.at_rest
    assert not any(arm.powered)
    assert not arm.collisions_s
    assert not arm.left_envelope(bridge.arm)


@pytest.mark.parametrize("servo", [0, 2, 5])
def test_a_blocked_joint_is_stopped_and_no_longer_pushed(servo):
    arm, bridge, player, phases = begin()
    while "repeat" not in player.activity:
        next(phases)
    arm.jam(servo)
    assert list(phases)[-1] is Phase.HOLDING
    assert bridge.run.causes[0].startswith(f"{JOINTS[servo]} has a tracking error")
    least, most = bridge.run.detector.explained_duty[servo]
    assert least < SteppedBus(arm).read_feedback().load[servo] < most
