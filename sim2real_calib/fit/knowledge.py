"""Gathers what is known of an arm before its motion is fitted."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arrays import Floats
from sim2real_calib.errors import InputError
from sim2real_calib.fit.alignment import Alignment
from sim2real_calib.fit.frame import (
    conventional_offsets_rad,
    known_half_ranges_rad,
    unseen_reach_rad,
)
from sim2real_calib.fit.frame_rate import widen
from sim2real_calib.fit.settings import (
    frame_registers,
    latest_described,
    other_frames,
    other_ranges,
)
from sim2real_calib.logs.motion import Motion
from sim2real_calib.logs.recording import Recording
from sim2real_calib.model.assumptions import Assumptions, assume
from sim2real_calib.model.base import BaseModel
from sim2real_calib.model.parameters import Parameter
from sim2real_calib.model.priors import full_priors

_OWN_ZERO_RAD = 0.2


@dataclass(frozen=True)
class Knowledge:
    """What is known of an arm before its motion is fitted.

    Attributes:
        base: Its rigid-body model.
        priors: The full model's parameters. The offsets' medians are the convention.
        unseen_reach_rad: How far off the offsets may be that gravity does not show.
        alignment: What known poses showed.
        assumptions: The user's own priors, which ``priors`` include.
    """

    base: BaseModel
    priors: Mapping[str, Parameter]
    unseen_reach_rad: Floats
    alignment: Alignment | None
    assumptions: Assumptions


def gather(
    base: BaseModel,
    logs: Sequence[Recording],
    motions: Sequence[Motion],
    alignment: Alignment | None,
    assumptions: Assumptions,
) -> Knowledge:
    """Take the servos' settings from the last of the fitted ``logs`` that has any."""
    described = latest_described(logs)
    half_ranges_rad = known_half_ranges_rad(logs)
    priors = full_priors(described.registers, described.supply_v)
    if all(log.nominal_fps for log in logs):
        priors = widen(priors)
    offsets_rad = conventional_offsets_rad(motions, half_ranges_rad)
    if alignment:
        check_alignment(alignment, logs)
        if offsets_rad[-1] == 0:  # The logs' gripper counts from closed, and the poses' does not.
            alignment = replace(
                alignment,
                offsets_rad=np.append(alignment.offsets_rad[:-1], 0),
                sigmas_rad=np.append(alignment.sigmas_rad[:-1], _OWN_ZERO_RAD),
            )
        offsets_rad = alignment.offsets_rad
    priors["offset"] = replace(priors["offset"], median=offsets_rad)
    reach_rad = unseen_reach_rad(half_ranges_rad)
    return Knowledge(base, assume(priors, assumptions), reach_rad, alignment, assumptions)


def check_alignment(alignment: Alignment, logs: Sequence[Recording]) -> None:
    """Refuse known poses that were read in another frame than these logs."""
    if not (calibration := alignment.calibration):
        return
    for log in logs:
        stale = other_ranges(dict(zip(JOINTS, calibration.half_range_rad, strict=True)), log)
        stale += other_frames(frame_registers(calibration), log.registers)
        if stale:
            raise InputError(
                f"the alignment was taken under another LeRobot calibration of {stale[0]} than "
                f"{log.name}. Run `sim2real-calib align` again."
            )
        if log.units.startswith("encoder ticks") and not log.half_ranges_rad:
            raise InputError(
                f"{log.name} is in ticks, so an alignment needs --lerobot-calibration too"
            )
