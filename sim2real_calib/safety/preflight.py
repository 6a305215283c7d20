"""The checks of the servos and the calibration file, before anything is written to the arm."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from sim2real_calib.arm.bus import LEROBOT_ACCELERATION, Feedback
from sim2real_calib.arm.calibration import RECALIBRATE, ArmCalibration, JointCalibration
from sim2real_calib.arm.so101 import JOINTS, RAD_PER_TICK, TICKS_PER_TURN
from sim2real_calib.arrays import Floats
from sim2real_calib.errors import CalibError
from sim2real_calib.safety.monitor import name_alarms
from sim2real_calib.safety.servo_settings import explain_alarm, setting_problems

type Registers = Mapping[str, Mapping[str, int]]

_SUPPLY_V = (4.5, 13.5)
_MAX_START_TEMPERATURE_C = 55
_SEAM_MARGIN_TICKS = 20
_BEYOND_RANGE_TICKS = 60
_MULTI_TURN_BIT = 0x10
_TRAVEL_DEG = {
    "shoulder_pan": (120, 280),
    "shoulder_lift": (160, 250),
    "elbow_flex": (150, 250),
    "wrist_flex": (150, 250),
    "wrist_roll": (120, 360),
    "gripper": (60, 180),
}
_FOLDED_RAD = {"shoulder_lift": -1.3, "elbow_flex": 1.15, "wrist_flex": 0.2}
"""A folded arm has these joints at least this far from zero, on this side."""
_MOST_WRIST_RAD = math.radians(78)
"""On a folded arm the gripper meets the shoulder at 73°. Stowed up and back, it reaches -103°."""
_FOLD = "Fold the arm into its rest pose, with the gripper pointing forwards and down."
_LEROBOT_TUNING = {
    "P_Coefficient": 16,
    "I_Coefficient": 0,
    "D_Coefficient": 32,
    "Maximum_Acceleration": LEROBOT_ACCELERATION,
}


class RefusalError(CalibError):
    """It would not be safe to move. Nothing has moved."""


def check_arm(
    calibration: ArmCalibration,
    registers: Registers,
    readings: Sequence[Feedback],
    signs: Floats,
    to_park: bool = False,
) -> None:
    """Raise a ``RefusalError`` that lists every problem with its cure.

    It takes several readings because single voltages and alarms are unreliable. An arm that is
    only to be parked may be warm, and in any pose.
    """
    ticks = readings[-1].position_ticks
    max_temperature_c = math.inf if to_park else _MAX_START_TEMPERATURE_C
    problems = list(_health_problems(readings, registers, max_temperature_c))
    if mismatch := calibration_mismatch(calibration, registers):
        problems.append(mismatch)
    else:
        for joint, entry, position in zip(JOINTS, calibration.joints, ticks, strict=True):
            problems += _joint_problems(joint, entry, registers[joint], int(position))
    if not (problems or to_park):
        problems += _pose_problems(calibration.to_rad(ticks), signs)
    if problems:
        raise RefusalError("\n  ".join(["the arm was not moved:", *problems]))


def calibration_mismatch(calibration: ArmCalibration, registers: Registers) -> str | None:
    """Say so if the file is not the one that LeRobot stored in these servos."""
    joints = [
        joint
        for joint, entry in zip(JOINTS, calibration.joints, strict=True)
        if (entry.homing_offset, entry.range_min, entry.range_max)
        != stored_calibration(registers[joint])
    ]
    if not joints:
        return None
    return (
        f"The calibration file disagrees with what is stored in {_listed(joints)}. "
        "Choose this arm's file, or run lerobot-calibrate."
    )


def remarks(registers: Registers) -> tuple[str, ...]:
    """Return what the user should know although the run can go ahead."""
    notes = []
    if untuned := [
        joint for joint in JOINTS if not _LEROBOT_TUNING.items() <= registers[joint].items()
    ]:
        notes.append(
            f"The gains or the acceleration cap of {_listed(untuned)} are not LeRobot's, so the "
            "model will not hold once LeRobot has set them. Connecting with LeRobot once sets them."
        )
    if counting := [joint for joint in JOINTS if registers[joint]["Phase"] & _MULTI_TURN_BIT]:
        notes.append(
            f"{', '.join(counting)} reports whole turns too (Phase bit 4), which can spoil "
            "lerobot-calibrate. Connecting with LeRobot once clears that."
        )
    firmware = {
        joint: "{Firmware_Major_Version}.{Firmware_Minor_Version}".format_map(registers[joint])
        for joint in JOINTS
    }
    if len(set(firmware.values())) > 1:
        versions = ", ".join(f"{joint} {version}" for joint, version in firmware.items())
        notes.append(f"The servos' firmware differs ({versions}), which LeRobot does not accept.")
    return tuple(notes)


def median_supply_v(readings: Sequence[Feedback]) -> float:
    return float(np.median([reading.voltage_v for reading in readings]))


def _listed(joints: Sequence[str]) -> str:
    return "all six servos" if len(joints) == len(JOINTS) else ", ".join(joints)


def _health_problems(
    readings: Sequence[Feedback], registers: Registers, max_temperature_c: float
) -> Iterator[str]:
    supply_v = median_supply_v(readings)
    if not _SUPPLY_V[0] <= supply_v <= _SUPPLY_V[1]:
        yield f"The supply voltage is {supply_v:.1f} V. Connect the arm's own power supply."
    alarms = np.bitwise_and.reduce([reading.status for reading in readings])
    temperatures_c = np.median([reading.temperature_c for reading in readings], axis=0)
    alarmed = defaultdict(list)  # A wrong supply gives all six servos the same to say.
    for joint, alarm in zip(JOINTS, alarms.tolist(), strict=True):
        if alarm:
            why = explain_alarm(alarm, registers[joint], supply_v)
            alarmed[f"{name_alarms(alarm)}. {why}"].append(joint)
    for text, joints in alarmed.items():
        yield f"{_listed(joints)} {'report' if joints[1:] else 'reports'} an alarm: {text}"
    for joint, temperature_c in zip(JOINTS, temperatures_c, strict=True):
        if temperature_c > max_temperature_c:
            yield f"{joint} is hot: its temperature is {temperature_c:.0f} °C. Let it cool."


def stored_calibration(registers: Mapping[str, int]) -> tuple[int, ...]:
    """Return the homing offset and the range that LeRobot stored in a servo."""
    return tuple(
        registers[r] for r in ("Homing_Offset", "Min_Position_Limit", "Max_Position_Limit")
    )


def _joint_problems(
    joint: str, entry: JointCalibration, registers: Mapping[str, int], ticks: int
) -> Iterator[str]:
    yield from setting_problems(joint, registers)
    travel_deg = math.degrees((entry.range_max - entry.range_min) * RAD_PER_TICK)
    least_deg, most_deg = _TRAVEL_DEG[joint]
    if not least_deg <= travel_deg <= most_deg:
        yield (
            f"{joint} has a calibrated range of {travel_deg:.0f}°, where an SO-101 has "
            f"{least_deg}° to {most_deg}°. {RECALIBRATE}"
        )
    if not _SEAM_MARGIN_TICKS <= ticks < TICKS_PER_TURN - _SEAM_MARGIN_TICKS:
        yield (
            f"{joint} reads {ticks} ticks, at or past the encoder's seam. Turn it towards the "
            "middle of its range, then switch the power off and on."
        )
    elif max(entry.range_min - ticks, ticks - entry.range_max) > _BEYOND_RANGE_TICKS:
        yield (
            f"{joint} reads {ticks} ticks, outside its calibrated range "
            f"{entry.range_min}..{entry.range_max}. {RECALIBRATE}"
        )


def _pose_problems(readings_rad: Floats, signs: Floats) -> Iterator[str]:
    """The folded pose is where torque can be released, and it shows these three joints' signs."""
    for joint, folded_rad in _FOLDED_RAD.items():
        index = JOINTS.index(joint)
        reading_rad, declared = readings_rad[index], signs[index] < 0
        at = f"{joint} is at {math.degrees(reading_rad):.0f}°"
        stowed = joint == "wrist_flex" and reading_rad < -_MOST_WRIST_RAD
        if stowed and declared:
            yield (
                f"{at}, which contradicts naming it as reversed: the gripper would be inside the "
                f"shoulder. It is probably stowed up and back. {_FOLD}"
            )
        elif stowed:
            yield f"{at}, so the gripper is stowed up and back. {_FOLD}"
        elif abs(reading_rad) < abs(folded_rad):
            yield (
                f"{at}, but at rest it is beyond {math.degrees(signs[index] * folded_rad):.0f}°. "
                f"{_FOLD} After a stopped run, `sim2real-calib park` does that."
            )
        elif reading_rad / folded_rad > 0 and declared:
            yield (
                f"{at}, as on a folded arm that counts the usual way. That contradicts naming it "
                f"as reversed. {_FOLD} If it is in that pose, do not name this joint."
            )
        elif reading_rad / folded_rad < 0 and not declared:
            yield (
                f"{at}, but at rest it is beyond {math.degrees(folded_rad):.0f}°. {_FOLD} Only if "
                "it reads the same in that pose, this joint counts backwards: name it as reversed."
            )
