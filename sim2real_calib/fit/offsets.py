"""An arm's zeros and limits, from LeRobot's calibration, known poses and the motion."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from sim2real_calib.arm.robot import Robot
from sim2real_calib.arm.sts3215 import RAD_PER_TICK
from sim2real_calib.arrays import Bools, Floats
from sim2real_calib.estimation.posterior import SIGMAS_95, Interval, Posterior
from sim2real_calib.fit.alignment import Alignment
from sim2real_calib.logs.recording import Motion, Recording
from sim2real_calib.logs.screening import latest_described
from sim2real_calib.model.base import BaseModel
from sim2real_calib.model.calibration import Calibration


@dataclass(frozen=True)
class OffsetConfig:
    """How far LeRobot's zeros and ranges are trusted. Tuned by judgement, unless marked."""

    # What half of a sweep may have missed, if its range is unknown.
    unknown_shortfall_rad: float = 0.35
    past_closed_rad: float = np.radians(
        5
    )  # A gripper that reads this far past closed has another zero.
    unswept_half_range_rad: float = np.radians(178)  # Derived: LeRobot then stored the whole turn.
    clearance_rad: float = np.radians(0.5)  # A planner's limits keep this far from the stops.
    # An interval that reaches further than this, and holds LeRobot's zero, does not replace that.
    determined_rad: float = 0.15
    # Tuned on virtual arms: poses measure the geometry itself while motion trusts the link masses,
    # so for the mean the poses count as this many times more exact.
    pose_weight: float = 2.0


OFFSETS = OffsetConfig()


def known_half_ranges_rad(logs: Sequence[Recording]) -> Floats:
    """Return half of each LeRobot range, from registers or from every log's units, else NaN."""
    joints = logs[0].robot.joint_names
    if registers := latest_described(logs).registers:
        spans = [
            registers[j]["Max_Position_Limit"] - registers[j]["Min_Position_Limit"] for j in joints
        ]
        return np.multiply(spans, RAD_PER_TICK / 2)
    known_rad = [[log.half_ranges_rad.get(joint, np.nan) for joint in joints] for log in logs]
    return np.asarray(np.mean(known_rad, axis=0))


def unseen_reach_rad(robot: Robot, half_ranges_rad: Floats) -> Floats:
    """Return how far from convention the offsets that gravity does not show may be, else zero.

    LeRobot's zero is the middle of a sweep by hand, which is off by at most what the sweep missed.
    """
    missed_rad = (robot.column("full_sweep_rad") / 2 - half_ranges_rad).clip(min=0)
    missed_rad = np.nan_to_num(missed_rad, nan=OFFSETS.unknown_shortfall_rad)
    reach_rad = np.minimum(robot.column("zero_error_rad") + missed_rad, np.pi)
    return np.where(robot.column("gravity_loaded"), 0, reach_rad)


def conventional_offsets_rad(
    robot: Robot, motions: Sequence[Motion], half_ranges_rad: Floats
) -> Floats:
    """Return zeros, except for the gripper: the model's zero is near its closed end.

    LeRobot's range gives that end. A log without it is taken to count from mid-range only if the
    gripper goes where the model's cannot.
    """
    offsets_rad = np.zeros(len(robot.joints))
    for index, joint in enumerate(robot.joints):
        if joint.jaws_rad:
            closed_rad, open_rad = joint.jaws_rad
            if not np.isnan(half_ranges_rad[index]):
                offsets_rad[index] = closed_rad + half_ranges_rad[index]
            elif _travel_rad(motions)[index, 0] < closed_rad - OFFSETS.past_closed_rad:
                offsets_rad[index] = (closed_rad + open_rad) / 2
    return offsets_rad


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
    allowed_rad = robot.column("stops_rad") - error_rad
    possible = allowed_rad[:, :1] < allowed_rad[:, 1:]
    allowed_rad = _reported_rad(allowed_rad, calibration)

    sweep_rad = _about_zero_rad(robot, half_ranges_rad) + OFFSETS.clearance_rad * np.array([1, -1])
    allowed_rad = allowed_rad.clip(sweep_rad[:, :1], sweep_rad[:, 1:])
    seen_rad = _travel_rad(motions)
    inferred_rad = np.where(possible, _spanning(allowed_rad, seen_rad), seen_rad)
    return np.where(stops_measured(half_ranges_rad)[:, None], sweep_rad, inferred_rad)


def stops_measured(half_ranges_rad: Floats) -> Bools:
    """Return whether each joint's LeRobot range is known, and was swept from stop to stop."""
    return np.asarray(half_ranges_rad < OFFSETS.unswept_half_range_rad)


def _about_zero_rad(robot: Robot, half_ranges_rad: Floats) -> Floats:
    """Return the ends of LeRobot's ranges. Unknown ones are as wide as the makers' travel."""
    usual_rad = np.diff(robot.column("stops_rad"))[:, 0] / 2
    return np.outer(np.where(np.isnan(half_ranges_rad), usual_rad, half_ranges_rad), (-1.0, 1.0))


def _reported_rad(ends_rad: Floats, calibration: Calibration) -> Floats:
    return np.sort(calibration.frames.model_to_arm(ends_rad.T).T)


def _spanning(one_rad: Floats, other_rad: Floats) -> Floats:
    return np.sort(np.hstack([one_rad, other_rad]))[:, [0, -1]]


def _travel_rad(motions: Sequence[Motion]) -> Floats:
    """Return each joint's lowest and highest angle."""
    angles_rad = np.concatenate([motion.readings_at(motion.time_s) for motion in motions])
    return np.column_stack([angles_rad.min(axis=0), angles_rad.max(axis=0)])


def with_poses(posterior: Posterior, alignment: Alignment | None) -> Posterior:
    """Add what known poses showed, if any were taken."""
    if not alignment:
        return posterior
    posed_rad, sigmas_rad = alignment.offsets_rad, alignment.sigmas_rad
    mean = posterior.observe("offset", posed_rad, sigmas_rad / OFFSETS.pose_weight).mean
    return replace(posterior.observe("offset", posed_rad, sigmas_rad), mean=mean)


def settle_offsets(
    posterior: Posterior, alignment: Alignment | None, unseen_reach_rad: Floats
) -> tuple[Floats, Interval]:
    """Return the offsets to publish, and their interval. Undetermined ones keep the convention."""
    interval = posterior.intervals()["offset"]
    fitted_rad = posterior.space.values(posterior.mean)["offset"]
    conventional_rad = posterior.space.medians["offset"]
    unseen = ~posterior.space.axes["offset"].any(axis=1)
    reach_rad = SIGMAS_95 * alignment.sigmas_rad if alignment else unseen_reach_rad
    low_rad = np.where(unseen, conventional_rad - reach_rad, interval.low)
    high_rad = np.where(unseen, conventional_rad + reach_rad, interval.high)
    narrow = high_rad - low_rad < 2 * OFFSETS.determined_rad
    elsewhere = (conventional_rad < low_rad) | (high_rad < conventional_rad)
    known = (narrow | elsewhere) & (~interval.at_prior | (alignment is not None))
    return np.where(known | narrow, fitted_rad, conventional_rad), replace(
        interval, low=low_rad, high=high_rad, identified=known, at_prior=interval.at_prior & ~known
    )
