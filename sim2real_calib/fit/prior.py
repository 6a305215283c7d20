"""Gathers what is known of an arm before its motion is fitted."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sim2real_calib.arrays import Floats
from sim2real_calib.errors import InputError
from sim2real_calib.estimation.parameters import Parameter
from sim2real_calib.fit.alignment import Alignment
from sim2real_calib.fit.offsets import (
    conventional_offsets_rad,
    known_half_ranges_rad,
    unseen_reach_rad,
)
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
    """What logs leave open. Tuned by judgement."""

    # A data set's stamps only count frames, and its loop may have run slower.
    rate_error: float = 0.1
    # That is noted if its acceleration exceeds LeRobot's by this factor.
    too_fast_ratio: float = 1.4
    # The standard deviation of a gripper's zero that counts from closed.
    gripper_zero_rad: float = 0.2


PRIOR = PriorConfig()


@dataclass(frozen=True)
class ArmPrior:
    """What is known of an arm before its motion is fitted.

    Attributes:
        base: Its rigid-body model.
        parameters: The full model's parameters. The offsets' medians are the convention.
        unseen_reach_rad: How far off the offsets may be that gravity does not show.
        alignment: What known poses showed.
        assumptions: The user's own priors, which ``parameters`` include.
    """

    base: BaseModel
    parameters: Mapping[str, Parameter]
    unseen_reach_rad: Floats
    alignment: Alignment | None
    assumptions: Assumptions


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
        priors = _with_unknown_rate(priors)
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


def check_alignment(alignment: Alignment, logs: Sequence[Recording]) -> None:
    """Refuse known poses that were read in another frame than these logs."""
    if not (calibration := alignment.calibration):
        return
    for log in logs:
        stale = other_ranges(
            dict(zip(log.robot.joint_names, calibration.half_range_rad, strict=True)), log
        )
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


def _with_unknown_rate(priors: Mapping[str, Parameter]) -> dict[str, Parameter]:
    """Widen the tolerance of each parameter that has time in its unit."""
    errors = {name: PRIOR.rate_error * _POWERS_OF_TIME.get(name, 0) for name in priors}
    return {
        name: replace(prior, tolerance=math.hypot(prior.tolerance, errors[name]))
        for name, prior in priors.items()
    }
