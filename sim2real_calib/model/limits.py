"""An arm's joint limits, from its LeRobot range, the robot's stops and where it was seen."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sim2real_calib.arm.robot import Robot
from sim2real_calib.arrays import Bools, Floats
from sim2real_calib.logs.recording import Motion
from sim2real_calib.model.base import BaseModel
from sim2real_calib.model.calibration import Calibration


@dataclass(frozen=True)
class LimitConfig:
    """How LeRobot's ranges become joint limits."""

    unswept_half_range_rad: float = np.radians(178)  # Derived: LeRobot then stored the whole turn.
    clearance_rad: float = np.radians(0.5)  # Tuned by judgement: a planner's, from the stops.


LIMITS = LimitConfig()


def joint_limits_rad(
    base: BaseModel, calibration: Calibration, motions: Sequence[Motion], half_ranges_rad: Floats
) -> Floats:
    """Return where this arm's stops most likely are, in the model's frame, for a simulation."""
    robot = base.robot
    reach_rad = _about_zero_rad(robot, half_ranges_rad)
    # Without a swept range these joints' zeros may lie anywhere, so the model's limits say more.
    stock_rad = _reported_rad(base.model.jnt_range, calibration)
    unswept = robot.column("sweep_optional").astype(bool) & ~stops_measured(half_ranges_rad)
    reach_rad[unswept] = stock_rad[unswept].clip(-np.pi, np.pi)
    unknown_jaws = robot.is_gripper & np.isnan(half_ranges_rad)
    reach_rad[unknown_jaws] = stock_rad[unknown_jaws]
    for index, joint in enumerate(robot.joints):
        # Only where LeRobot calibrates a joint is its zero the middle of its travel. The stops of
        # any other joint stay where its description, or else its model, has them.
        swept = joint.sweep_optional or (joint.stops_rad and joint.full_sweep_rad < math.tau)
        if np.isnan(half_ranges_rad[index]) and not swept:
            if joint.stops_rad:
                reach_rad[index] = _reported_rad(_stops_rad(robot), calibration)[index]
            elif base.model.jnt_limited[index]:
                reach_rad[index] = stock_rad[index]
    reach_rad = _spanning(reach_rad, _travel_rad(motions))
    return np.sort(calibration.frames.arm_to_model(reach_rad.T).T)


def safe_limits_rad(
    calibration: Calibration,
    offset_intervals_rad: Floats,
    motions: Sequence[Motion],
    half_ranges_rad: Floats,
) -> Floats:
    """Return reported angles that lie within this arm's stops, for a planner.

    Where LeRobot's sweep gives no stops, a joint may go where it was seen to go, and where the
    makers' stops allow for every offset in its interval.
    """
    robot = calibration.robot
    error_rad = offset_intervals_rad - calibration.offsets_rad[:, None]
    error_rad[robot.is_gripper] = 0  # A gripper must shut, and is made to press on its stop.
    allowed_rad = _stops_rad(robot) - error_rad
    possible = allowed_rad[:, :1] < allowed_rad[:, 1:]
    allowed_rad = _reported_rad(allowed_rad, calibration)

    sweep_rad = _about_zero_rad(robot, half_ranges_rad) + LIMITS.clearance_rad * np.array([1, -1])
    allowed_rad = allowed_rad.clip(sweep_rad[:, :1], sweep_rad[:, 1:])
    seen_rad = _travel_rad(motions)
    inferred_rad = np.where(possible, _spanning(allowed_rad, seen_rad), seen_rad)
    return np.where(stops_measured(half_ranges_rad)[:, None], sweep_rad, inferred_rad)


def stops_measured(half_ranges_rad: Floats) -> Bools:
    """Return whether each joint's LeRobot range is known, and was swept from stop to stop."""
    return np.asarray(half_ranges_rad < LIMITS.unswept_half_range_rad)


def _stops_rad(robot: Robot) -> Floats:
    return np.array([joint.stops_rad or (-np.pi, np.pi) for joint in robot.joints])


def _about_zero_rad(robot: Robot, half_ranges_rad: Floats) -> Floats:
    """Return the ends of LeRobot's ranges. Unknown ones are as wide as the makers' travel."""
    usual_rad = np.diff(_stops_rad(robot))[:, 0] / 2
    return np.outer(np.where(np.isnan(half_ranges_rad), usual_rad, half_ranges_rad), (-1.0, 1.0))


def _reported_rad(ends_rad: Floats, calibration: Calibration) -> Floats:
    return np.sort(calibration.frames.model_to_arm(ends_rad.T).T)


def _spanning(one_rad: Floats, other_rad: Floats) -> Floats:
    return np.sort(np.hstack([one_rad, other_rad]))[:, [0, -1]]


def _travel_rad(motions: Sequence[Motion]) -> Floats:
    """Return each joint's lowest and highest angle."""
    angles_rad = np.concatenate([motion.readings_at(motion.time_s) for motion in motions])
    return np.column_stack([angles_rad.min(axis=0), angles_rad.max(axis=0)])
