"""What is known of an arm apart from its motion, and how fitted offsets are weighed against that.

The servos' settings centre their parameters. LeRobot's calibration and known poses give the zeros.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sim2real_calib.arm.robot import Robot
from sim2real_calib.arm.sts3215 import RAD_PER_TICK
from sim2real_calib.arrays import Floats
from sim2real_calib.errors import InputError
from sim2real_calib.estimation.parameters import Parameter
from sim2real_calib.estimation.posterior import SIGMAS_95, Interval, Posterior
from sim2real_calib.fit.alignment import Alignment
from sim2real_calib.logs.recording import Motion, Recording
from sim2real_calib.logs.screening import (
    frame_registers,
    latest_described,
    other_frames,
    other_ranges,
)
from sim2real_calib.model.base import BaseModel
from sim2real_calib.model.priors import (
    LEROBOT_ACCELERATION_RAD_S2,
    Assumptions,
    assume,
    full_priors,
)

_POWERS_OF_TIME = {
    **dict.fromkeys(("damping", "top_speed", "derivative_time", "derivative_filter"), 1),
    **dict.fromkeys(("armature", "acceleration"), 2),
    "delay": 4,  # It also takes up the unknown time between a frame's reading and its action.
}
"""How strongly an error in the frame rate changes each parameter."""
_TOO_FAST = (
    "Its servos seem to accelerate faster than LeRobot lets them, so the recording may have run "
    "slower than its stamps say, and the model may be too quick. Give the real rate with --fps."
)


@dataclass(frozen=True)
class PriorConfig:
    """How far stamps, LeRobot's zeros and poses are trusted. Tuned by judgement, unless marked."""

    rate_error: float = 0.1  # A data set's stamps only count frames, and its loop may run slower.
    too_fast_ratio: float = 1.4  # That is noted if its acceleration is this many times LeRobot's.
    gripper_zero_rad: float = 0.2  # The standard deviation of a zero that counts from closed.
    past_closed_rad: float = np.radians(5)  # A gripper that reads further has another zero.
    unknown_shortfall_rad: float = 0.35  # What half of a sweep of unknown range may have missed.
    # An interval that reaches further than this, and holds LeRobot's zero, does not replace that.
    determined_rad: float = 0.15
    # Tuned on virtual arms: poses measure the geometry itself while motion trusts the link masses,
    # so for the mean the poses count as this many times more exact.
    pose_weight: float = 2.0


PRIOR = PriorConfig()


@dataclass(frozen=True)
class ArmPrior:
    """What is known of an arm before its motion is fitted."""

    base: BaseModel
    parameters: Mapping[str, Parameter]  # The full model's, with LeRobot's zeros as the medians.
    unseen_reach_rad: Floats  # How far off the offsets may be that gravity does not show.
    alignment: Alignment | None  # What known poses showed.
    assumptions: Assumptions  # The user's own priors, which the parameters include.


def arm_prior(
    base: BaseModel,
    logs: Sequence[Recording],
    motions: Sequence[Motion],
    alignment: Alignment | None,
    assumptions: Assumptions,
) -> ArmPrior:
    """Take the servos' settings from the last of the fitted ``logs`` that has any."""
    robot, described = base.robot, latest_described(logs)
    half_ranges_rad = known_half_ranges_rad(logs)
    priors = full_priors(described.registers, described.supply_v, robot)
    if all(log.nominal_fps for log in logs):
        for name, power in _POWERS_OF_TIME.items():
            tolerance = math.hypot(priors[name].tolerance, PRIOR.rate_error * power)
            priors[name] = replace(priors[name], tolerance=tolerance)
    offsets_rad = conventional_offsets_rad(robot, motions, half_ranges_rad)
    if alignment:
        check_alignment(alignment, logs)
        # Where the logs' gripper counts from closed, it does not share the poses' zero.
        own_zero = robot.is_gripper & (offsets_rad == 0)
        alignment = replace(
            alignment,
            offsets_rad=np.where(own_zero, 0, alignment.offsets_rad),
            sigmas_rad=np.where(own_zero, PRIOR.gripper_zero_rad, alignment.sigmas_rad),
        )
        offsets_rad = alignment.offsets_rad
    priors["offset"] = replace(priors["offset"], median=offsets_rad)
    reach_rad = unseen_reach_rad(robot, half_ranges_rad)
    return ArmPrior(base, assume(priors, assumptions, robot), reach_rad, alignment, assumptions)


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
    missed_rad = np.nan_to_num(missed_rad, nan=PRIOR.unknown_shortfall_rad)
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
    if (index := robot.gripper) is not None and (jaws_rad := robot.joints[index].jaws_rad):
        least_rad = min(motion.readings_at(motion.time_s)[:, index].min() for motion in motions)
        if not np.isnan(half_ranges_rad[index]):
            offsets_rad[index] = jaws_rad[0] + half_ranges_rad[index]
        elif least_rad < jaws_rad[0] - PRIOR.past_closed_rad:
            offsets_rad[index] = sum(jaws_rad) / 2
    return offsets_rad


def with_poses(posterior: Posterior, alignment: Alignment | None) -> Posterior:
    """Add what known poses showed, if any were taken."""
    if not alignment:
        return posterior
    posed_rad, sigmas_rad = alignment.offsets_rad, alignment.sigmas_rad
    mean = posterior.observe("offset", posed_rad, sigmas_rad / PRIOR.pose_weight).mean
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
    narrow = high_rad - low_rad < 2 * PRIOR.determined_rad
    elsewhere = (conventional_rad < low_rad) | (high_rad < conventional_rad)
    known = (narrow | elsewhere) & (~interval.at_prior | (alignment is not None))
    return np.where(known | narrow, fitted_rad, conventional_rad), replace(
        interval, low=low_rad, high=high_rad, identified=known, at_prior=interval.at_prior & ~known
    )


def check_alignment(alignment: Alignment, logs: Sequence[Recording]) -> None:
    """Refuse known poses that were read in another frame than these logs."""
    if not (calibration := alignment.calibration):
        return
    for log in logs:
        half_ranges_rad = dict(zip(log.robot.joint_names, calibration.half_range_rad, strict=True))
        stale = other_ranges(half_ranges_rad, log)
        stale += other_frames(frame_registers(calibration), log.registers)
        if stale:
            raise InputError(
                f"the alignment was taken under another LeRobot calibration of {stale[0]} than "
                f"{log.name}. Run `sim2real-calib align` again."
            )
        if log.zero_at_half_turn:
            raise InputError(
                f"{log.name} is in ticks, so an alignment needs --lerobot-calibration too"
            )


def check_rates(
    recordings: Sequence[Recording], usual_rad_s2: float, others_rad_s2: Mapping[int, float]
) -> list[Recording]:
    """Note the data sets whose servos seem to accelerate faster than LeRobot lets them."""
    most_rad_s2 = PRIOR.too_fast_ratio * LEROBOT_ACCELERATION_RAD_S2
    return [
        replace(recording, notes=(_TOO_FAST, *recording.notes))
        if recording.nominal_fps and others_rad_s2.get(log, usual_rad_s2) > most_rad_s2
        else recording
        for log, recording in enumerate(recordings)
    ]
