"""Brings another program's log of an SO-101 to our joint names, units and zero.

Readings come in steps of one encoder tick, so the size of that step gives their unit.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from sim2real_calib.arm.lerobot_calibration import ArmCalibration, JointCalibration
from sim2real_calib.arm.so101 import JOINTS, SO101
from sim2real_calib.arm.sts3215 import RAD_PER_TICK, TICKS_PER_TURN
from sim2real_calib.arrays import Floats
from sim2real_calib.errors import InputError
from sim2real_calib.logs.options import ReadOptions, Units
from sim2real_calib.logs.recording import LOG_LIMITS, Channel, Recording

ARM_JOINTS = tuple(SO101.names_of(SO101.is_arm))
(GRIPPER,) = SO101.names_of(SO101.is_gripper)

_MODEL_NAMES = ("rotation", "pitch", "elbow", "wrist_pitch", "wrist_roll", "jaw")
_ALIASES = dict(zip((*JOINTS, *_MODEL_NAMES), 2 * JOINTS, strict=True))
_ALIASES |= {"shoulder_rotation": "shoulder_pan", "shoulder_pitch": "shoulder_lift"}
_PREFIX_AND_JOINT = re.compile(rf"(.*?)_?(?<![a-z0-9])({'|'.join(_ALIASES)}|\d{{1,3}})")
_FILLER_WORDS = ("joint", "j", "motor", "servo", "pos")
_TICK = {"radians": RAD_PER_TICK, "degrees": 360 / TICKS_PER_TURN, "ticks": 1.0}
_TITLES = {"normalised": "LeRobot's -100..100", "ticks": "encoder ticks"}
_GRIPPER_SCALES = (1.0, math.radians(100), math.pi, 100.0)
"""What a fully open gripper reads as, in the drivers that report a share of its range."""


@dataclass(frozen=True)
class UnitsConfig:
    """How units and zeros are recognised. Tuned by judgement, unless marked."""

    min_levels: int = 12  # A step shows only among this many different readings,
    min_single_steps: int = 3  # with this many pairs of them one step apart,
    max_off_grid_ticks: float = 0.2  # and none further than this from a whole step.
    step_tolerance: float = 3e-4  # Derived: LeRobot's turn of 4095 ticks must pass for 4096.
    single_quantile: float = 0.05  # A rise between two such readings is one step if it is less
    single_ratio: float = 1.5  # than this many times that quantile of all the rises.
    short_steps: int = 3  # Rises up to this long refine the step before the rest are counted.
    rounding_margin: float = 3.0  # Times the error that the values' rounding can leave in a step.
    max_decimals: int = 7  # A step that is a power of ten down to this is only rounding.
    max_normalised: float = 100.01  # Derived: LeRobot's 100, with room for rounding.
    max_command_turns: float = 3.0  # Commands beyond this are not radians,
    command_ratio: float = 10.0  # and those this much smaller than the positions have other units.
    max_radian_step_ticks: int = 5  # Coarser readings are not radians.
    rescale_share: float = 0.01  # Radians whose step is further from a tick's are rescaled.
    min_span_ticks: int = 600  # No joint has a narrower range.
    # Physical: each joint's range, as in real arms' calibration files.
    usual_spans_ticks: tuple[int, ...] = (2500, 2350, 2200, 2300, 3850, 1470)
    still_share: float = 0.02  # A joint that moves less of its range may get the usual one.
    gripper_undershoot: float = 0.1  # A gripper's share of its range may be this far below 0.
    gripper_floor_rad: float = -0.26  # A gripper whose zero is near closed never reads less.
    old_zero_reach_rad: float = 2.2  # Lift and elbow get this far only from the old zero,
    old_zero_overshoot_rad: float = 0.5  # and no more than this to its other side.


UNITS = UnitsConfig()
_USUAL_SPANS = dict(zip(JOINTS, UNITS.usual_spans_ticks, strict=True))


def split_arms(names: Iterable[str]) -> dict[str, dict[str, str]]:
    """Return each joint's name by the prefix of its arm, leaving out names of anything else."""
    found: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        words = [word for word in _words(name) if word not in _FILLER_WORDS]
        if match := _PREFIX_AND_JOINT.fullmatch("_".join(words)):
            key = _ALIASES.get(match[2], match[2])
            if (other := found[match[1]].setdefault(key, name)) != name:
                raise InputError(f"'{other}' and '{name}' name the same joint")
    for own in found.values():  # Servos' numbers, from 0 or 1, stand for the joints in order.
        first = 0 if "0" in own else 1
        numbered = {int(key) - first: own.pop(key) for key in list(own) if key.isdigit()}
        if all(index < len(JOINTS) for index in numbered):
            own |= {JOINTS[index]: name for index, name in numbered.items()}
    return dict(found)


def whole_arms(names: Iterable[str]) -> dict[str, dict[str, str]]:
    return {arm: own for arm, own in split_arms(names).items() if own.keys() >= set(ARM_JOINTS)}


def choose_arm(names: Iterable[str], arm: str | None) -> dict[str, str]:
    """Return each joint's name, for the only arm or for the one whose prefix has ``arm`` in it."""
    arms = whole_arms(names := list(names))
    if not arms:
        raise InputError(
            f"it is not of an SO-101: its joints are {', '.join(names) or 'unnamed'}, and not "
            f"{', '.join(ARM_JOINTS)}"
        )
    if len(arms) > 1 or (arm and any(arms)):
        chosen = [prefix for prefix in arms if arm and is_of_arm(prefix, arm)]
        if len(chosen) != 1:
            raise InputError(f"choose its arm with --arm {' or --arm '.join(arms)}")
        return arms[chosen[0]]
    return next(iter(arms.values()))


def is_of_arm(name: str, arm: str) -> bool:
    """Tell whether a prefix or a topic's name has the arm's among its words."""
    return f"_{'_'.join(_words(arm))}_" in f"_{'_'.join(_words(name))}_"


def to_radians(
    recording: Recording, options: ReadOptions, gripper_scale: float | None = None
) -> Recording:
    """Convert a log whose channels have LeRobot's joint names, and note what its units were.

    ``gripper_scale`` is what a fully open gripper usually reads as in the log's format.
    """
    channels = recording.channels
    readings = {j: channels[f"{j}_pos"].values for j in JOINTS if f"{j}_pos" in channels}
    peak = _arm_peak(recording, "pos")
    steps = _encoder_steps(readings, peak)
    units = _choose_units(peak, [steps[j] for j in ARM_JOINTS if j in steps], options.units)
    _check_commands(_arm_peak(recording, "cmd"), peak, units)
    entries: dict[str, JointCalibration] = {}
    if options.lerobot_calibration:
        arm = ArmCalibration.load(options.lerobot_calibration)
        entries = dict(zip(JOINTS, arm.joints, strict=True))

    scales = {}
    for joint, values in readings.items():
        step, entry = steps.get(joint), entries.get(joint)
        if joint == GRIPPER and (wide := _open_gripper(values, step, units, gripper_scale)):
            scales[joint] = _share_scale(joint, values, step, entry, (0, wide))
        elif units == "normalised":
            scales[joint] = _share_scale(joint, values, step, entry, (-100, 100))
        else:
            scales[joint] = _angle_scale(
                joint, values, None if options.units else step, entry, units
            )

    evidence = "the encoder's step" if steps.keys() - {GRIPPER} else "the size of the values"
    stated = f"{_TITLES.get(units, units)}, {'as given' if options.units else f'from {evidence}'}"
    if (remarks := _remarks(scales)) or units != "radians":
        recording = recording.with_notes(" ".join([f"Units: {stated}.", *remarks]))
    return replace(
        _convert(recording, {j: partial(each.to_rad, units=units) for j, each in scales.items()}),
        units=stated,
        half_ranges_rad={
            j: s.span_ticks * RAD_PER_TICK / 2 for j, s in scales.items() if s.span_ticks
        },
        assumed_ranges=tuple(joint for joint, scale in scales.items() if scale.span_assumed),
        zero_at_half_turn=units == "ticks" and not entries,
    )


def to_mid_range(recording: Recording, known_old: bool = False) -> Recording:
    """Move the old zero, with the arm stretched out, to mid-range if a log in radians uses it."""
    lift, elbow = (recording.channels[f"{j}_pos"].values for j in ("shoulder_lift", "elbow_flex"))
    # From the old zero, LeRobot counted the lift up as it rose, and the makers' model down.
    direction = 1 if known_old or np.median(lift) > 0 else -1
    raised = direction * lift
    one_sided = min(raised.min(), elbow.min()) > -UNITS.old_zero_overshoot_rad
    if not (known_old or (one_sided and max(raised.max(), elbow.max()) > UNITS.old_zero_reach_rad)):
        return recording
    conversions = {
        "shoulder_lift": lambda old_rad: math.pi / 2 - direction * old_rad,
        "elbow_flex": lambda old_rad: old_rad - math.pi / 2,
    }
    return _convert(recording, conversions).with_notes(
        "It uses the old zero, with the arm stretched out. The model does not: its lift is "
        f"90° {'-' if direction > 0 else '+'} the log's, and its elbow the log's - 90°."
    )


class _Step(NamedTuple):
    """What one tick reads as, and the share by which the values' rounding may have changed that."""

    size: float
    tolerance: float

    def matches(self, size: float) -> bool:
        return abs(self.size / size - 1) <= self.tolerance


class _Scale(NamedTuple):
    """How one joint's values become radians. Its range is given only if zero is its middle."""

    rad_per_unit: float
    zero: float
    span_ticks: int | None
    remark: str = ""  # For the notes, with {} in place of the joints to which it applies.
    span_assumed: bool = False

    def to_rad(self, values: Floats, units: Units) -> Floats:
        if units == "normalised":  # LeRobot clamps such a command before it sends it.
            values = values.clip(-100, 100)
        return (values - self.zero) * self.rad_per_unit


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z]+|\d+", name.lower())


def _convert(recording: Recording, by_joint: Mapping[str, Callable[[Floats], Floats]]) -> Recording:
    channels = dict(recording.channels)
    for joint, convert in by_joint.items():
        for name in channels.keys() & {f"{joint}_cmd", f"{joint}_pos"}:
            channels[name] = Channel(channels[name].time_s, convert(channels[name].values))
    return replace(recording, channels=channels)


def _arm_peak(recording: Recording, kind: str) -> float:
    channels = (recording.channels.get(f"{joint}_{kind}") for joint in ARM_JOINTS)
    return max((float(np.abs(each.values).max()) for each in channels if each), default=0)


def _encoder_steps(readings: Mapping[str, Floats], peak: float) -> dict[str, _Step]:
    """Return the step of each joint that shows one. Smoothed or coarsely rounded values do not."""
    steps = {joint: step for joint, values in readings.items() if (step := _step(values))}
    decimals = range(1, UNITS.max_decimals + 1)
    if any(all(step.matches(10.0**-n) for step in steps.values()) for n in decimals):
        return {}  # That is the last decimal that was written.
    # Whole degrees are not ticks.
    return {joint: step for joint, step in steps.items() if peak > 360 or not step.matches(1)}


@np.errstate(all="ignore")  # Absurd values overflow, and then show no step.
def _step(values: Floats) -> _Step | None:
    levels = np.unique(values)
    if len(levels) < UNITS.min_levels:
        return None
    rises = np.diff(levels)
    size = rises[rises < UNITS.single_ratio * np.quantile(rises, UNITS.single_quantile)].mean()
    for most in (UNITS.short_steps, np.inf):
        counts = np.rint(rises / size)
        size = rises[counts <= most].sum() / counts[counts <= most].sum()
    ticks = (levels - levels[0]) / size
    off = np.abs(ticks - np.rint(ticks)).max()
    if not off <= UNITS.max_off_grid_ticks or np.sum(counts == 1) < UNITS.min_single_steps:
        return None
    return _Step(float(size), float(UNITS.step_tolerance + UNITS.rounding_margin * off / ticks[-1]))


def _choose_units(peak: float, steps: list[_Step], given: Units | None) -> Units:
    possible = _possible_units(peak, steps)
    found = f"its positions reach {peak:.4g}"
    if steps:
        found += f" in steps of {', '.join(dict.fromkeys(f'{step.size:.3g}' for step in steps))}"
    if not possible:
        raise InputError(f"{found}, which fits no unit of an SO-101. Is it of another robot?")
    if given and given not in possible:
        raise InputError(f"{found}, so they are in {' or '.join(possible)} units, not {given}")
    if not given and len(possible) > 1 and possible[0] != "radians":
        raise InputError(
            f"{found}, which leaves their unit open. Give --units {' or --units '.join(possible)}."
        )
    return given or possible[0]


def _possible_units(peak: float, steps: list[_Step]) -> list[Units]:
    fine = all(step.size < UNITS.max_radian_step_ticks * RAD_PER_TICK for step in steps)
    in_degrees = all(step.matches(_TICK["degrees"]) for step in steps)
    ranged = all(UNITS.min_span_ticks <= 200 / step.size <= TICKS_PER_TURN + 1 for step in steps)
    # Any one joint's range may happen to make its step that of a degree, but not two joints'.
    surely_degrees = in_degrees and len(steps) > 1
    fits: dict[Units, bool] = {
        "radians": peak <= LOG_LIMITS.max_angle_rad and fine,
        "degrees": peak <= 360 and in_degrees,
        "normalised": peak <= UNITS.max_normalised and ranged and not surely_degrees,
        "ticks": 360 < peak < 2 * TICKS_PER_TURN and all(step.matches(1) for step in steps),
    }
    return [units for units, possible in fits.items() if possible]


def _check_commands(sent: float, read: float, units: Units) -> None:
    """Refuse commands whose peak is out of all proportion to the positions'."""
    turn_rad = LOG_LIMITS.max_angle_rad
    too_large = units == "radians" and sent > UNITS.max_command_turns * turn_rad
    if too_large or (read > turn_rad and 0 < UNITS.command_ratio * sent < read):
        raise InputError(
            f"its commands reach {sent:.4g} and its positions {read:.4g}, so their units differ. "
            "Convert both to radians."
        )


def _open_gripper(
    values: Floats, step: _Step | None, units: Units, usual: float | None
) -> float | None:
    """Return what the open gripper reads as, or None if it reports an angle."""
    if units == "normalised":
        return 100.0
    if units == "ticks" or (step and step.matches(_TICK[units])):
        return None
    if step:
        expected = step.size * _USUAL_SPANS[GRIPPER]
        wide = min(_GRIPPER_SCALES, key=lambda scale: abs(math.log(scale / expected)))
    elif usual and values.max() <= usual and (usual == 100) == (units == "degrees"):
        wide = usual  # Percent go with degrees, and smaller scales with radians.
    else:
        return None
    return wide if values.min() >= -UNITS.gripper_undershoot * wide else None


def _share_scale(
    joint: str,
    values: Floats,
    step: _Step | None,
    entry: JointCalibration | None,
    ends: tuple[float, float],
) -> _Scale:
    """Scale values that run between two ``ends`` over the joint's range."""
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
    elif np.ptp(values) < UNITS.still_share * width:
        span, remark = _USUAL_SPANS[joint], "A usual range is assumed for what hardly moves: {}."
    else:
        raise InputError(
            f"{joint} is a share of its range, and shows no encoder step that would give that "
            "range. Give --lerobot-calibration. If the arm was calibrated anew between episodes, "
            "choose those of one calibration with --episodes."
        )
    assumed = not (entry or step)
    if joint == GRIPPER and width != 100 and not assumed:
        remark = f"Read as 0..{width:.3g} of the range: {{}}."
    return _Scale(direction * span * RAD_PER_TICK / width, sum(ends) / 2, span, remark, assumed)


def _angle_scale(
    joint: str, values: Floats, step: _Step | None, entry: JointCalibration | None, units: Units
) -> _Scale:
    span = entry.range_max - entry.range_min if entry else None
    if units == "ticks":
        if values.min() < 0 or values.max() >= TICKS_PER_TURN:
            raise InputError(
                f"{joint} reads {values.min():.0f}..{values.max():.0f} ticks, outside "
                f"0..{TICKS_PER_TURN - 1}. Its servo may count turns (Phase bit 4)."
            )
        if entry:
            return _Scale(RAD_PER_TICK, (entry.range_min + entry.range_max) / 2, span)
        remark = "Without --lerobot-calibration, zero is taken to be tick 2048."
        return _Scale(RAD_PER_TICK, TICKS_PER_TURN / 2, None, remark)
    scale, remark = RAD_PER_TICK / _TICK[units], ""
    if step and units == "degrees":  # LeRobot takes a turn for 4095 ticks.
        turn = min(TICKS_PER_TURN, TICKS_PER_TURN - 1, key=lambda n: abs(360 / n - step.size))
        scale = turn * RAD_PER_TICK / 360
    elif step and abs(step.size / RAD_PER_TICK - 1) > UNITS.rescale_share + step.tolerance:
        scale = RAD_PER_TICK / step.size
        remark = "Rescaled so that a step is one tick, which --units radians prevents: {}."
    if joint == GRIPPER and scale * values.min() > UNITS.gripper_floor_rad:
        span = None
    return _Scale(scale, 0.0, span, remark)


def _remarks(scales: Mapping[str, _Scale]) -> list[str]:
    return [
        remark.format(", ".join(joint for joint, each in scales.items() if each.remark == remark))
        for remark in dict.fromkeys(each.remark for each in scales.values())
        if remark
    ]
