"""Replays real arms' logs through the check of the tracking error."""

from pathlib import Path

import numpy as np

from sim2real_calib.arm.driver import Reading
from sim2real_calib.arm.serial_driver import SerialDriver
from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arm.virtual.arm import VirtualArm
from sim2real_calib.arm.virtual.hidden import HiddenArm
from sim2real_calib.arm.virtual.stepped import SteppedBus
from sim2real_calib.safety.description import ArmDescription, Workspace
from sim2real_calib.safety.monitor import FaultDetector

# arm_b's driver turned each logged command into the goal scale × command + bias.
_ARM_B_SCALES = np.array([0.906, 0.993, 1.03, 1.052, 0.64, 1])
_ARM_B_BIASES_RAD = np.array([-0.001, -0.011, -0.007, -0.006, -0.033, 0])


def first_stop(log: Path, supply_v: float = 12.0) -> str | None:
    """Return the first stop, for servos with LeRobot's settings.

    The logs have no duty, so only positions are judged. 12 V gives the tightest thresholds.
    """
    table = np.genfromtxt(log, delimiter=",", names=True)
    names, time_s = table.dtype.names or (), table["time"]
    goals_rad, positions_rad = (
        np.column_stack(
            [table[f"{j}_{kind}"] if f"{j}_{kind}" in names else 0 * time_s for j in JOINTS]
        )
        for kind in ("cmd", "pos")
    )
    if log.parent.name == "arm_b":
        goals_rad = goals_rad * _ARM_B_SCALES + _ARM_B_BIASES_RAD
    virtual = VirtualArm(HiddenArm.from_seed(0).changed(p_gain=16, acceleration=254))
    servos = SerialDriver(SteppedBus(virtual)).inspect(to_park=False).servos
    rate_hz = 1 / float(np.median(np.diff(time_s)))
    rest_rad, signs = np.zeros(len(JOINTS)), np.ones(len(JOINTS))
    arm = ArmDescription(servos, rest_rad, signs, Workspace(), supply_v, rate_hz)
    detector = FaultDetector(arm, positions_rad[0])
    for now_s, goal_rad, position_rad in zip(time_s, goals_rad, positions_rad, strict=True):
        for stop in detector.blockages(goal_rad, Reading(position_rad)):
            return f"at {now_s:.1f} s, {stop.cause.split('. ')[0]}"
    return None
