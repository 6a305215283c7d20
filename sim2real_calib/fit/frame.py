"""What is known of an arm's zeros and travel without fitting its motion."""

from collections.abc import Sequence

import numpy as np

from sim2real_calib.arm.so101 import JOINTS, RAD_PER_TICK
from sim2real_calib.arrays import Bools, Floats
from sim2real_calib.fit.settings import latest_described
from sim2real_calib.logs.motion import Motion
from sim2real_calib.logs.recording import Recording
from sim2real_calib.model.base import BaseModel
from sim2real_calib.model.calibration import Calibration
from sim2real_calib.model.joint_map import SHUT_GRIPPER_RAD

_STOCK_GRIPPER_RAD = (SHUT_GRIPPER_RAD, 1.7453)
_MARGIN_RAD = np.radians(5)
_FULL_HALF_SWEEPS_RAD = np.radians([240, 207, 194, 203, 360, 128]) / 2
"""From stop to stop, in the widest of real arms' calibration files."""
_UNSEEN_RAD = np.array([0.2, 0, 0, 0, np.pi, 0.1])
_UNKNOWN_SHORTFALL_RAD = 0.35

_STOPS_RAD = np.radians(
    [
        (-115, 123.25),
        (-105.25, 101.75),
        (-101.75, 90.75),
        (-103.25, 101.75),
        (-157, 162.75),
        (-10, 100),
    ]
)
"""In the model's frame: where the makers' meshes touch, and their limits for roll and gripper."""
_UNSWEPT_HALF_RANGE_RAD = np.radians(178)
"""LeRobot stores the whole turn for a roll that it did not sweep, and so hides its stops."""
_CLEARANCE_RAD = np.radians(0.5)
_ROLL = JOINTS.index("wrist_roll")


def known_half_ranges_rad(logs: Sequence[Recording]) -> Floats:
    """Return half of each LeRobot range, from registers or from every log's units, else NaN."""
    if registers := latest_described(logs).registers:
        spans = [
            registers[j]["Max_Position_Limit"] - registers[j]["Min_Position_Limit"] for j in JOINTS
        ]
        return np.multiply(spans, RAD_PER_TICK / 2)
    known_rad = [[log.half_ranges_rad.get(joint, np.nan) for joint in JOINTS] for log in logs]
    return np.asarray(np.mean(known_rad, axis=0))


def unseen_reach_rad(half_ranges_rad: Floats) -> Floats:
    """Return how far from convention the offsets that gravity does not show may be, else zero.

    LeRobot's zero is the middle of a sweep by hand, which is off by at most what the sweep missed.
    """
    missed_rad = (_FULL_HALF_SWEEPS_RAD - half_ranges_rad).clip(min=0)
    missed_rad = np.nan_to_num(missed_rad, nan=_UNKNOWN_SHORTFALL_RAD)
    return np.where(_UNSEEN_RAD > 0, np.minimum(_UNSEEN_RAD + missed_rad, np.pi), 0)


def conventional_offsets_rad(motions: Sequence[Motion], half_ranges_rad: Floats) -> Floats:
    """Return zeros, except for the gripper: the model's zero is near its closed end.

    LeRobot's range gives that end. A log without it is taken to count from mid-range only if the
    gripper goes where the model's cannot.
    """
    closed_rad, open_rad = _STOCK_GRIPPER_RAD
    offsets_rad = np.zeros(len(JOINTS))
    if not np.isnan(half_ranges_rad[-1]):
        offsets_rad[-1] = closed_rad + half_ranges_rad[-1]
    elif _travel_rad(motions)[-1, 0] < closed_rad - _MARGIN_RAD:
        offsets_rad[-1] = (closed_rad + open_rad) / 2
    return offsets_rad


def joint_limits_rad(
    base: BaseModel, calibration: Calibration, motions: Sequence[Motion], half_ranges_rad: Floats
) -> Floats:
    """Return where this arm's stops most likely are, in the model's frame, for a simulation."""
    reach_rad = _about_zero_rad(half_ranges_rad)
    # The zeros of these two may lie anywhere in their travel, so the model's limits say more.
    stock_rad = _reported_rad(base.model.jnt_range, calibration)
    if not stops_measured(half_ranges_rad)[_ROLL]:
        reach_rad[_ROLL] = stock_rad[_ROLL].clip(-np.pi, np.pi)
    if np.isnan(half_ranges_rad[-1]):
        reach_rad[-1] = stock_rad[-1]
    reach_rad = _spanning(reach_rad, _travel_rad(motions))
    return np.sort((calibration.signs * reach_rad.T + calibration.offsets_rad).T)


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
    doubt_rad = offset_intervals_rad - calibration.offsets_rad[:, None]
    doubt_rad[-1] = 0  # A gripper must shut, and is made to press on its stop.
    allowed_rad = _STOPS_RAD - doubt_rad
    possible = allowed_rad[:, :1] < allowed_rad[:, 1:]
    allowed_rad = _reported_rad(allowed_rad, calibration)

    sweep_rad = _about_zero_rad(half_ranges_rad) + np.array([_CLEARANCE_RAD, -_CLEARANCE_RAD])
    allowed_rad = allowed_rad.clip(sweep_rad[:, :1], sweep_rad[:, 1:])
    seen_rad = _travel_rad(motions)
    inferred_rad = np.where(possible, _spanning(allowed_rad, seen_rad), seen_rad)
    return np.where(stops_measured(half_ranges_rad)[:, None], sweep_rad, inferred_rad)


def stops_measured(half_ranges_rad: Floats) -> Bools:
    """Return whether each joint's LeRobot range is known, and was swept from stop to stop."""
    return np.asarray(half_ranges_rad < _UNSWEPT_HALF_RANGE_RAD)


def _about_zero_rad(half_ranges_rad: Floats) -> Floats:
    """Return the ends of LeRobot's ranges. Unknown ones are as wide as the makers' travel."""
    usual_rad = np.diff(_STOPS_RAD)[:, 0] / 2
    return np.outer(np.where(np.isnan(half_ranges_rad), usual_rad, half_ranges_rad), (-1.0, 1.0))


def _reported_rad(ends_rad: Floats, calibration: Calibration) -> Floats:
    return np.sort((calibration.signs * (ends_rad.T - calibration.offsets_rad)).T)


def _spanning(one_rad: Floats, other_rad: Floats) -> Floats:
    return np.sort(np.hstack([one_rad, other_rad]))[:, [0, -1]]


def _travel_rad(motions: Sequence[Motion]) -> Floats:
    """Return each joint's lowest and highest angle."""
    angles_rad = np.concatenate([motion.readings_at(motion.time_s) for motion in motions])
    return np.column_stack([angles_rad.min(axis=0), angles_rad.max(axis=0)])
