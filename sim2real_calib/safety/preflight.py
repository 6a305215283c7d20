"""The checks of the servos and the calibration file, before anything is written to the arm."""

import hashlib
import json
import math
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from sim2real_calib.arm.bus import LEROBOT_ACCELERATION, Feedback
from sim2real_calib.arm.lerobot_calibration import RECALIBRATE, ArmCalibration, JointCalibration
from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arm.sts3215 import RAD_PER_TICK, RAM_ADDRESSES, REGISTERS, TICKS_PER_TURN, Alarm
from sim2real_calib.arrays import Floats
from sim2real_calib.errors import CalibError
from sim2real_calib.files import replacing
from sim2real_calib.safety.description import ArmDescription
from sim2real_calib.safety.monitor import SLOWEST_RAD_S, name_alarms

# Names the settings with which a servo would not follow a plan, or has raised an alarm.
#
# Once the arm moves, such a servo looks like one that has met an obstacle.

_SLOWEST_TICKS_S = math.ceil(SLOWEST_RAD_S / RAD_PER_TICK)
_SPEED_LIMIT_UNIT_TICKS_S = 50
_ZERO_SPEED_IS_FULL_BIT = 0x08

_LEAST = {
    "P_Coefficient": ("gain", 4),
    "Max_Torque_Limit": ("torque limit", 200),
    "Torque_Limit": ("torque limit", 200),
    "Overload_Torque": ("overload threshold", 20),
    "Maximum_Velocity_Limit": (
        "top speed",
        math.ceil(_SLOWEST_TICKS_S / _SPEED_LIMIT_UNIT_TICKS_S),
    ),
    "Goal_Velocity": ("top speed", _SLOWEST_TICKS_S),
    "Maximum_Acceleration": ("acceleration limit", 10),
    "Max_Temperature_Limit": ("temperature limit", 45),
}
_MOST = {
    "CW_Dead_Zone": ("dead zone", 8),
    "CCW_Dead_Zone": ("dead zone", 8),
    "DTs": ("window for its D term", 60),
}
_SET_BY_LEROBOT = ("P_Coefficient", "Maximum_Acceleration")

_ALARM_LIMITS = {
    Alarm.VOLTAGE: ("Min_Voltage_Limit", "Max_Voltage_Limit"),
    Alarm.HEAT: ("Max_Temperature_Limit",),
    Alarm.CURRENT: ("Protection_Current",),
    Alarm.OVERLOAD: ("Overload_Torque",),
}


def setting_problems(joint: str, registers: Mapping[str, int]) -> Iterator[str]:
    """Yield a sentence, with its cure, for each setting that keeps this servo from following."""
    if mode := registers["Operating_Mode"]:
        yield f"{joint} is in mode {mode}, not position mode. Connecting with LeRobot once sets it."
    if not registers["Response_Status_Level"]:
        yield (
            f"{joint} does not acknowledge writes, which LeRobot needs too: "
            f"{stated(registers, 'Response_Status_Level')}. Set it to 1 with Feetech's software."
        )
    if not (registers["Goal_Velocity"] or registers["Phase"] & _ZERO_SPEED_IS_FULL_BIT):
        yield (
            f"{joint} takes its speed setting of 0 to mean standstill: "
            f"{stated(registers, 'Phase')}. Add 8 to it with Feetech's software."
        )
    for name, (what, least) in _LEAST.items():
        if abs(registers[name]) < least and _applies(name, registers):
            yield (
                f"{joint} has {'an' if what[0] in 'ao' else 'a'} {what} that is too low: "
                f"{stated(registers, name)}, and must be at least {least}. {_cure(name)}"
            )
    for name, (what, most) in _MOST.items():
        if registers[name] > most:
            yield (
                f"{joint} has a {what} that is too wide: {stated(registers, name)}, and must be "
                f"at most {most}. {_cure(name)}"
            )


def explain_alarm(status: int, registers: Mapping[str, int], supply_v: float) -> str:
    """Return the stored limits behind a servo's alarms, and what to do."""
    names = [name for alarm, own in _ALARM_LIMITS.items() if status & alarm for name in own]
    limits = f"{', and '.join(stated(registers, name) for name in names)}. " if names else ""
    if status & Alarm.VOLTAGE:
        return (
            f"{limits}That allows {registers['Min_Voltage_Limit'] / 10:.1f} to "
            f"{registers['Max_Voltage_Limit'] / 10:.1f} V, and the supply is {supply_v:.1f} V. Use "
            "a supply that suits the servo's label. If this one does, correct the limit with "
            "Feetech's software."
        )
    return f"{limits}Let it cool, see that nothing blocks it, and switch the power off and on."


def stated(registers: Mapping[str, int], name: str) -> str:
    """Return a register's name, address and value, as a clause."""
    return f"{name} (register {REGISTERS[name].address}) is {registers[name]}"


def _applies(name: str, registers: Mapping[str, int]) -> bool:
    """Whether a low value of this register limits the servo, and is the cause of that."""
    match name:
        case "Goal_Velocity" | "Maximum_Acceleration":
            return registers[name] != 0  # Zero means no limit.
        case "Overload_Torque":
            return bool(registers["Unloading_Condition"] & Alarm.OVERLOAD)
        case "Max_Torque_Limit":  # It is copied to Torque_Limit at power-up.
            return registers[name] == registers["Torque_Limit"]
        case "Torque_Limit":
            return registers[name] != registers["Max_Torque_Limit"]
    return True


def _cure(name: str) -> str:
    if name in _SET_BY_LEROBOT:
        return "Connecting with LeRobot once sets it."
    if REGISTERS[name].address in RAM_ADDRESSES:
        return "Another program set it: switch the power off and on."
    return "Correct it with Feetech's software, and switch the power off and on."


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


# Keeps each arm's last description on this host, so that ``park`` knows the way back to rest.


def remember(arm: ArmDescription) -> list[str]:
    """Store the description. Return a note for the user if that fails."""
    path = _path(arm.registers)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            json.dump(arm.to_document(), file)
    except OSError as error:
        return [f"`sim2real-calib park` will not know this rest pose: {error}."]
    return []


def recall(registers: Registers) -> ArmDescription:
    """Return the arm with these registers as it was found before its last run."""
    try:
        return ArmDescription.from_document(json.loads(_path(registers).read_bytes()))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise RefusalError(
            "the arm was not moved: this host knows of no run with it, and so not its rest pose. "
            "Use `sim2real-calib release`, and fold it by hand."
        ) from error


def _path(registers: Registers) -> Path:
    # Ports change their names, but no two arms store the same calibration.
    identity = repr([stored_calibration(registers[joint]) for joint in JOINTS])
    state = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser()
    return state / "sim2real_calib" / f"{hashlib.sha256(identity.encode()).hexdigest()[:16]}.json"
