"""Brings a log's values to radians from the middle of each range, and says what they were."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from sim2real_calib.arm.lerobot_calibration import ArmCalibration, JointCalibration
from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arm.sts3215 import RAD_PER_TICK, TICKS_PER_TURN
from sim2real_calib.arrays import Floats
from sim2real_calib.errors import InputError
from sim2real_calib.logs.names import ARM_JOINTS
from sim2real_calib.logs.options import ReadOptions, Units
from sim2real_calib.logs.recording import MAX_ANGLE_RAD, Channel, Recording

# Finds the encoder's step in readings of any unit.

_LEAST_LEVELS = 12
_OFF_GRID = 0.2


class Step(NamedTuple):
    """What one tick reads as, and the share by which the values' rounding may have changed that."""

    size: float
    doubt: float

    def matches(self, size: float) -> bool:
        return abs(self.size / size - 1) <= self.doubt


def encoder_steps(readings: Mapping[str, Floats]) -> dict[str, Step]:
    """Return the step of each joint that shows one. Smoothed or coarsely rounded values do not."""
    steps = {joint: step for joint, values in readings.items() if (step := _step(values))}
    if any(all(step.matches(10.0**-n) for step in steps.values()) for n in range(1, 8)):
        return {}  # That is the last decimal that was written.
    return steps


@np.errstate(all="ignore")  # Absurd values overflow, and then show no step.
def _step(values: Floats) -> Step | None:
    levels = np.unique(values)
    if len(levels) < _LEAST_LEVELS:
        return None
    rises = np.diff(levels)
    size = rises[rises < 1.5 * np.quantile(rises, 0.05)].mean()
    for most in (3, np.inf):  # Short rises make the size exact enough to count the long ones.
        counts = np.rint(rises / size)
        size = rises[counts <= most].sum() / counts[counts <= most].sum()
    ticks = (levels - levels[0]) / size
    off = np.abs(ticks - np.rint(ticks)).max()
    if not off <= _OFF_GRID or np.sum(counts == 1) < 3:
        return None
    # LeRobot's turn of 4095 ticks must pass for one of 4096.
    return Step(float(size), float(3e-4 + 3 * off / ticks[-1]))


# Recognises logs whose zero is the arm stretched out, and moves it to mid-range.

_BEYOND_RAD = 2.2
"""Neither lift nor elbow gets this far from mid-range, but both do from the old zero."""
_OVERSHOOT_RAD = 0.5


def to_mid_range(recording: Recording, known_old: bool = False) -> Recording:
    """Convert a log in radians, if it is ``known_old`` or goes where only the old zero allows."""
    lift, elbow = (recording.channels[f"{j}_pos"].values for j in ("shoulder_lift", "elbow_flex"))
    # From the old zero, LeRobot counted the lift up as it rose, and the makers' model down.
    direction = 1 if known_old or np.median(lift) > 0 else -1
    raised = direction * lift
    one_sided = min(raised.min(), elbow.min()) > -_OVERSHOOT_RAD
    if not (known_old or (one_sided and max(raised.max(), elbow.max()) > _BEYOND_RAD)):
        return recording
    maps = {"shoulder_lift": (-direction, math.pi / 2), "elbow_flex": (1, -math.pi / 2)}
    channels = dict(recording.channels)
    for name, channel in recording.channels.items():
        if joint_map := maps.get(name.rpartition("_")[0]):
            channels[name] = Channel(channel.time_s, joint_map[0] * channel.values + joint_map[1])
    note = (
        "It uses the old zero, with the arm stretched out. The model does not: its lift is "
        f"90° {'-' if direction > 0 else '+'} the log's, and its elbow the log's - 90°."
    )
    return replace(recording, channels=channels, notes=(*recording.notes, note))


_TICK = {"radians": RAD_PER_TICK, "degrees": 360 / TICKS_PER_TURN, "ticks": 1.0}
_TITLES = {"normalised": "LeRobot's -100..100", "ticks": "encoder ticks"}
_USUAL_SPANS = dict(zip(JOINTS, (2500, 2350, 2200, 2300, 3850, 1470), strict=True))
"""In ticks, as in real arms' calibration files."""
_SPANS = (600, TICKS_PER_TURN)
_GRIPPER_SCALES = (1.0, math.radians(100), math.pi, 100.0)
"""What a fully open gripper reads as, in the drivers that report a share of its range."""
_STILL_SHARE = 0.02
_MID_RANGE_GRIPPER_RAD = -0.26
"""A gripper whose zero is near closed never reads less."""


@dataclass(frozen=True)
class _Map:
    """Angle = (value - zero) × rad_per_unit. ``span`` is in ticks, if zero is its middle."""

    rad_per_unit: float
    zero: float = 0.0
    span: float | None = None
    remark: str = ""
    span_assumed: bool = False


def to_radians(
    recording: Recording, options: ReadOptions, gripper_scale: float | None = None
) -> Recording:
    """Convert a log whose channels have LeRobot's joint names.

    Args:
        recording: In the units in which it was written.
        options: May give those, and the joints' ranges.
        gripper_scale: What a fully open gripper usually reads as in this format.
    """
    channels = recording.channels
    readings = {j: channels[f"{j}_pos"].values for j in JOINTS if f"{j}_pos" in channels}
    steps = encoder_steps(readings)
    if max(_peak(readings[joint]) for joint in ARM_JOINTS) <= 360:  # Whole degrees are not ticks.
        steps = {joint: step for joint, step in steps.items() if not step.matches(1)}
    units = _choose_units(readings, steps, options.units)
    _check_commands(channels, units)
    entries: dict[str, JointCalibration] = {}
    if options.lerobot_calibration:
        arm = ArmCalibration.load(options.lerobot_calibration)
        entries = dict(zip(JOINTS, arm.joints, strict=True))

    maps = {}
    for joint, values in readings.items():
        step, entry = steps.get(joint), entries.get(joint)
        if joint == "gripper" and (scale := _share_scale(values, step, units, gripper_scale)):
            maps[joint] = _ranged(joint, values, step, entry, (0, scale))
        elif units == "normalised":
            maps[joint] = _ranged(joint, values, step, entry, (-100, 100))
        else:
            maps[joint] = _angular(joint, values, None if options.units else step, entry, units)

    converted = dict(channels)
    for name, channel in channels.items():
        if own := maps.get(name.rpartition("_")[0]):
            values = channel.values
            if units == "normalised":  # LeRobot clamps such a command before it sends it.
                values = values.clip(-100, 100)
            converted[name] = Channel(channel.time_s, (values - own.zero) * own.rad_per_unit)
    evidence = "the encoder's step" if steps.keys() - {"gripper"} else "the size of the values"
    stated = f"{_TITLES.get(units, units)}, {'as given' if options.units else f'from {evidence}'}"
    remarks = _remarks(maps)
    plain = units == "radians" and not remarks
    return replace(
        recording,
        channels=converted,
        units=stated,
        half_ranges_rad={j: m.span * RAD_PER_TICK / 2 for j, m in maps.items() if m.span},
        assumed_ranges=tuple(joint for joint, each in maps.items() if each.span_assumed),
        zero_at_half_turn=units == "ticks" and not entries,
        notes=recording.notes + (() if plain else (" ".join([f"Units: {stated}.", *remarks]),)),
    )


def _choose_units(
    readings: Mapping[str, Floats], steps: Mapping[str, Step], given: Units | None
) -> Units:
    peak = max(_peak(readings[joint]) for joint in ARM_JOINTS)
    shown = [steps[joint] for joint in ARM_JOINTS if joint in steps]
    possible = _possible_units(peak, shown)
    found = f"its positions reach {peak:.4g}"
    if shown:
        found += f" in steps of {', '.join(dict.fromkeys(f'{step.size:.3g}' for step in shown))}"
    if not possible:
        raise InputError(f"{found}, which fits no unit of an SO-101. Is it of another robot?")
    if given and given not in possible:
        raise InputError(f"{found}, so they are in {' or '.join(possible)} units, not {given}")
    if not given and len(possible) > 1 and possible[0] != "radians":
        raise InputError(
            f"{found}, which leaves their unit open. Give --units {' or --units '.join(possible)}."
        )
    return given or possible[0]


def _possible_units(peak: float, steps: list[Step]) -> list[Units]:
    in_degrees = all(step.matches(_TICK["degrees"]) for step in steps)
    # Any one joint's range may happen to make its step that of a degree, but not two joints'.
    ranged = all(_SPANS[0] <= 200 / step.size <= _SPANS[1] + 1 for step in steps) and not (
        in_degrees and len(steps) > 1
    )
    fits: dict[Units, bool] = {
        "radians": peak <= MAX_ANGLE_RAD and all(step.size < 5 * RAD_PER_TICK for step in steps),
        "degrees": peak <= 360 and in_degrees,
        "normalised": peak <= 100.01 and ranged,
        "ticks": 360 < peak < 2 * TICKS_PER_TURN and all(step.matches(1) for step in steps),
    }
    return [units for units, possible in fits.items() if possible]


def _check_commands(channels: Mapping[str, Channel], units: Units) -> None:
    sent, read = (
        max(
            (_peak(channels[n].values) for j in ARM_JOINTS if (n := j + end) in channels), default=0
        )
        for end in ("_cmd", "_pos")
    )
    if (units == "radians" and sent > 3 * MAX_ANGLE_RAD) or 0 < 10 * sent < read > MAX_ANGLE_RAD:
        raise InputError(
            f"its commands reach {sent:.4g} and its positions {read:.4g}, so their units differ. "
            "Convert both to radians."
        )


def _share_scale(
    values: Floats, step: Step | None, units: Units, usual: float | None
) -> float | None:
    """Return what the open gripper reads as, or None if it reports an angle."""
    if units == "normalised":
        return 100.0
    if units == "ticks" or (step and step.matches(_TICK[units])):
        return None
    if step:
        scale = min(
            _GRIPPER_SCALES, key=lambda s: abs(math.log(s / step.size / _USUAL_SPANS["gripper"]))
        )
        return scale if values.min() >= -0.1 * scale else None
    alike = usual is not None and (usual > MAX_ANGLE_RAD) == (units == "degrees")
    return (
        usual if usual and alike and -0.1 * usual <= values.min() <= values.max() <= usual else None
    )


def _ranged(
    joint: str,
    values: Floats,
    step: Step | None,
    entry: JointCalibration | None,
    ends: tuple[float, float],
) -> _Map:
    """Map values that run between two ``ends`` over the joint's range."""
    width, direction, remark = ends[1] - ends[0], 1, ""
    if entry:
        span, direction = entry.range_max - entry.range_min, -1 if entry.drive_mode else 1
        if step and not step.matches(width / span):
            raise InputError(
                f"it was not recorded under this LeRobot calibration: its steps give {joint} a "
                f"range of {width / step.size:.0f} ticks, and the file {span}"
            )
    elif step:
        span = round(width / step.size)
    elif np.ptp(values) < _STILL_SHARE * width:
        span, remark = _USUAL_SPANS[joint], "A usual range is assumed for what hardly moves: {}."
    else:
        raise InputError(
            f"{joint} is a share of its range, and shows no encoder step that would give that "
            "range. Give --lerobot-calibration. If the arm was calibrated anew between episodes, "
            "choose those of one calibration with --episodes."
        )
    assumed = not (entry or step)
    if joint == "gripper" and width != 100 and not assumed:
        remark = f"Read as 0..{width:.3g} of the range: {{}}."
    return _Map(direction * span * RAD_PER_TICK / width, sum(ends) / 2, span, remark, assumed)


def _angular(
    joint: str, values: Floats, step: Step | None, entry: JointCalibration | None, units: Units
) -> _Map:
    span = entry.range_max - entry.range_min if entry else None
    if units == "ticks":
        if values.min() < 0 or values.max() >= TICKS_PER_TURN:
            raise InputError(
                f"{joint} reads {values.min():.0f}..{values.max():.0f} ticks, outside "
                f"0..{TICKS_PER_TURN - 1}. Its servo may count turns (Phase bit 4)."
            )
        if entry:
            return _Map(RAD_PER_TICK, (entry.range_min + entry.range_max) / 2, span)
        remark = "Without --lerobot-calibration, zero is taken to be tick 2048."
        return _Map(RAD_PER_TICK, TICKS_PER_TURN / 2, remark=remark)
    scale, remark = RAD_PER_TICK / _TICK[units], ""
    if step and units == "degrees":
        turn = min(TICKS_PER_TURN, TICKS_PER_TURN - 1, key=lambda n: abs(360 / n - step.size))
        scale = turn * RAD_PER_TICK / 360
    elif step and abs(step.size / RAD_PER_TICK - 1) > 0.01 + step.doubt:
        scale = RAD_PER_TICK / step.size
        remark = "Rescaled so that a step is one tick, which --units radians prevents: {}."
    if joint == "gripper" and scale * values.min() > _MID_RANGE_GRIPPER_RAD:
        span = None
    return _Map(scale, 0.0, span, remark)


def _remarks(maps: Mapping[str, _Map]) -> list[str]:
    return [
        remark.format(", ".join(joint for joint, each in maps.items() if each.remark == remark))
        for remark in dict.fromkeys(each.remark for each in maps.values())
        if remark
    ]


def _peak(values: Floats) -> float:
    return float(np.abs(values).max())
