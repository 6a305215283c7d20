"""The ``Driver`` for STS3215 servos on a serial bus: their ticks, registers and checks."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sim2real_calib.arm.bus import Bus, BusError, Feedback
from sim2real_calib.arm.driver import (
    SLOWEST_RAD_S,
    Health,
    Inspection,
    Reading,
    ServoAlarm,
    ServoProperties,
)
from sim2real_calib.arm.lerobot_calibration import RECALIBRATE, ArmCalibration, JointCalibration
from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arm.sts3215 import (
    ACCELERATION_UNIT_RAD_S2,
    LEROBOT_ACCELERATION,
    RAD_PER_TICK,
    RAM_ADDRESSES,
    REGISTERS,
    TICKS_PER_TURN,
    Alarm,
    duty_per_rad,
)
from sim2real_calib.arrays import Floats

type Registers = Mapping[str, int]
"""One servo's settings, by LeRobot's names."""

_SLOWEST_TICKS_S = math.ceil(SLOWEST_RAD_S / RAD_PER_TICK)
_ZERO_SPEED_IS_FULL_BIT = 0x08
_MULTI_TURN_BIT = 0x10
_LEROBOT_TUNING = {
    "P_Coefficient": 16,
    "I_Coefficient": 0,
    "D_Coefficient": 32,
    "Maximum_Acceleration": LEROBOT_ACCELERATION,
}
_ALARM_LIMITS = {
    Alarm.VOLTAGE: ("Min_Voltage_Limit", "Max_Voltage_Limit"),
    Alarm.HEAT: ("Max_Temperature_Limit",),
    Alarm.CURRENT: ("Protection_Current",),
    Alarm.OVERLOAD: ("Overload_Torque",),
}


@dataclass(frozen=True)
class InspectionConfig:
    """What an arm must be like before it moves. Tuned by judgement, unless marked."""

    readings: int = 5  # Single voltages and alarms are unreliable.
    max_failed_readings: int = 10
    supply_v: tuple[float, float] = (4.5, 13.5)
    max_temperature_c: float = 55
    seam_margin_ticks: int = 20
    beyond_range_ticks: int = 60
    # The least and the most travel that a calibration may have found, for each joint.
    least_travel_deg: tuple[int, ...] = (120, 160, 150, 150, 120, 60)
    most_travel_deg: tuple[int, ...] = (280, 250, 250, 250, 360, 180)
    # Beyond these values, a moving servo would look like one that has met an obstacle.
    least_settings: tuple[tuple[str, str, int], ...] = (
        ("P_Coefficient", "a gain", 4),
        ("Max_Torque_Limit", "a torque limit", 200),
        ("Torque_Limit", "a torque limit", 200),
        ("Overload_Torque", "an overload threshold", 20),
        ("Maximum_Velocity_Limit", "a top speed", math.ceil(_SLOWEST_TICKS_S / 50)),  # Derived.
        ("Goal_Velocity", "a top speed", _SLOWEST_TICKS_S),  # Derived.
        ("Maximum_Acceleration", "an acceleration limit", 10),
        ("Max_Temperature_Limit", "a temperature limit", 45),
    )
    most_settings: tuple[tuple[str, str, int], ...] = (
        ("CW_Dead_Zone", "a dead zone", 8),
        ("CCW_Dead_Zone", "a dead zone", 8),
        ("DTs", "a window for its D term", 60),
    )


INSPECTION = InspectionConfig()


class SerialDriver:
    """Drives the servos on a bus. It writes only their acceleration, goal and torque, in RAM.

    Without LeRobot's calibration file, it takes the calibration that is stored in the servos.
    """

    def __init__(self, bus: Bus, calibration: ArmCalibration | None = None) -> None:
        self._bus = bus
        self._calibration = calibration or _stored_calibration(bus.read_registers())
        self._powered = False

    def inspect(self, to_park: bool) -> Inspection:
        registers, readings = self._bus.read_registers(), self._read_several()
        self._powered = all(servo["Torque_Enable"] for servo in registers.values())
        position_ticks = readings[-1].position_ticks
        supply_v = float(np.median([reading.voltage_v for reading in readings]))
        problems = list(_health_problems(readings, registers, supply_v, to_park))
        if mismatch := calibration_mismatch(self._calibration, registers):
            problems.append(mismatch)
        else:
            for index, joint in enumerate(JOINTS):
                problems += _setting_problems(joint, registers[joint])
                entry = self._calibration.joints[index]
                problems += _range_problems(index, entry, int(position_ticks[index]))
        settings = {
            "lerobot_calibration": json.loads(self._calibration.to_json()),
            "registers": {joint: _while_driven(registers[joint]) for joint in JOINTS},
        }
        position_rad, notes = self._calibration.to_rad(position_ticks), tuple(_notes(registers))
        return Inspection(describe_servos(settings), position_rad, supply_v, tuple(problems), notes)

    def read(self) -> Reading:
        feedback = self._bus.read_feedback()
        alarms = {i: _alarm(status) for i, status in enumerate(feedback.status.tolist()) if status}
        return Reading(
            self._calibration.to_rad(feedback.position_ticks),
            feedback.speed_ticks_s.astype(float) * RAD_PER_TICK,
            feedback.load,
            Health(feedback.voltage_v, feedback.temperature_c, alarms),
        )

    def take_hold(self, goal_rad: Floats) -> Floats:
        self._bus.set_acceleration(LEROBOT_ACCELERATION)
        sent_rad = self.write_goals(goal_rad)
        if not self._powered:
            # A goal alone may not turn the torque on. It comes first, so no old goal is chased.
            self._bus.set_torque(True)
        return sent_rad

    def write_goals(self, goal_rad: Floats) -> Floats:
        goal_ticks = self._calibration.to_ticks(goal_rad)
        self._bus.write_goals(goal_ticks)
        return self._calibration.to_rad(goal_ticks)

    def release(self) -> None:
        self._bus.set_torque(False)

    def _read_several(self) -> list[Feedback]:
        readings: list[Feedback] = []
        failures = 0
        while len(readings) < INSPECTION.readings:
            try:
                readings.append(self._bus.read_feedback())
            except BusError:
                failures += 1
                if failures == INSPECTION.max_failed_readings:
                    raise
        return readings


def describe_servos(document: Mapping[str, Any]) -> ServoProperties:
    """Put a document's ``lerobot_calibration`` and ``registers`` into physical terms."""
    settings = {key: document[key] for key in ("lerobot_calibration", "registers")}
    text = json.dumps(settings["lerobot_calibration"])
    calibration = ArmCalibration.from_json(text, "the arm's description")
    servos = [settings["registers"][joint] for joint in JOINTS]
    values = {name: np.array([servo[name] for servo in servos]) for name in servos[0]}
    overload_duty = np.where(values["Overload_Torque"], values["Overload_Torque"] / 100, 1)
    # The goal reads 0 until one is written.
    holding = (values["Torque_Enable"] == 1) & (values["Goal_Position"] != 0)
    return ServoProperties(
        half_range_rad=calibration.half_range_rad,
        roll_was_swept=calibration.roll_was_swept,
        duty_per_rad=duty_per_rad(values["P_Coefficient"]),
        overload_duty=np.minimum(overload_duty, values["Torque_Limit"] / 1000),
        acceleration_rad_s2=ACCELERATION_UNIT_RAD_S2 * values["Acceleration"],
        held_goal_rad=np.where(holding, calibration.to_rad(values["Goal_Position"]), np.nan),
        torque_limits=tuple(
            f"Its {_stated(servo, 'Torque_Limit')} and its {_stated(servo, 'Overload_Torque')}, "
            "where a new servo has 1000 and 80."
            for servo in servos
        ),
        identity=repr([_offset_and_range(servo) for servo in servos]),
        settings=settings,
    )


def calibration_mismatch(
    calibration: ArmCalibration, registers: Mapping[str, Registers]
) -> str | None:
    """Say so if the file is not the one that LeRobot stored in these servos."""
    if joints := [
        joint
        for joint, entry in zip(JOINTS, calibration.joints, strict=True)
        if (entry.homing_offset, entry.range_min, entry.range_max)
        != _offset_and_range(registers[joint])
    ]:
        return (
            f"The calibration file disagrees with what is stored in {_listed(joints)}. "
            "Choose this arm's file, or run lerobot-calibrate."
        )
    return None


def _stored_calibration(registers: Mapping[str, Registers]) -> ArmCalibration:
    servos = [registers[joint] for joint in JOINTS]
    return ArmCalibration(
        tuple(JointCalibration(s["ID"], 0, *_offset_and_range(s)) for s in servos)
    )


def _offset_and_range(servo: Registers) -> tuple[int, int, int]:
    return servo["Homing_Offset"], servo["Min_Position_Limit"], servo["Max_Position_Limit"]


def _while_driven(servo: Registers) -> Registers:
    """Return a servo's settings as they are once the driver has set the acceleration."""
    cap = servo["Maximum_Acceleration"] or LEROBOT_ACCELERATION
    return {**servo, "Acceleration": min(cap, LEROBOT_ACCELERATION)}


def _alarm(status: int) -> ServoAlarm:
    name = " and ".join(str(alarm.name).lower() for alarm in Alarm if status & alarm)
    strained = bool(status & (Alarm.OVERLOAD | Alarm.CURRENT))
    return ServoAlarm(status, name or f"status {status}", strained)


def _health_problems(
    readings: Sequence[Feedback], registers: Mapping[str, Registers], supply_v: float, to_park: bool
) -> Iterator[str]:
    if not INSPECTION.supply_v[0] <= supply_v <= INSPECTION.supply_v[1]:
        yield f"The supply voltage is {supply_v:.1f} V. Connect the arm's own power supply."
    lasting = np.bitwise_and.reduce([reading.status for reading in readings])
    joints_by_text = defaultdict(list)  # A wrong supply raises the same alarm in every servo.
    for joint, status in zip(JOINTS, lasting.tolist(), strict=True):
        if status:
            joints_by_text[_explain_alarm(status, registers[joint], supply_v)].append(joint)
    for text, joints in joints_by_text.items():
        yield f"{_listed(joints)} {'report' if len(joints) > 1 else 'reports'} an alarm: {text}"
    temperatures_c = np.median([reading.temperature_c for reading in readings], axis=0)
    for joint, temperature_c in zip(JOINTS, temperatures_c, strict=True):
        if temperature_c > INSPECTION.max_temperature_c and not to_park:
            yield f"{joint} is hot: its temperature is {temperature_c:.0f} °C. Let it cool."


def _explain_alarm(status: int, servo: Registers, supply_v: float) -> str:
    """Return a servo's alarms, the stored limits behind them, and what to do."""
    names = [name for alarm, limits in _ALARM_LIMITS.items() if status & alarm for name in limits]
    limits = f"{', and '.join(_stated(servo, name) for name in names)}. " if names else ""
    cure = "Let it cool, see that nothing blocks it, and switch the power off and on."
    if status & Alarm.VOLTAGE:
        cure = (
            f"That allows {servo['Min_Voltage_Limit'] / 10:.1f} to "
            f"{servo['Max_Voltage_Limit'] / 10:.1f} V, and the supply is {supply_v:.1f} V. Use a "
            "supply that suits the servo's label. If this one does, correct the limit with "
            "Feetech's software."
        )
    return f"{_alarm(status).name}. {limits}{cure}"


def _setting_problems(joint: str, servo: Registers) -> Iterator[str]:
    """Yield a sentence, with its cure, for each setting that keeps this servo from following."""
    if mode := servo["Operating_Mode"]:
        yield f"{joint} is in mode {mode}, not position mode. Connecting with LeRobot once sets it."
    if not servo["Response_Status_Level"]:
        yield (
            f"{joint} does not acknowledge writes, which LeRobot needs too: "
            f"{_stated(servo, 'Response_Status_Level')}. Set it to 1 with Feetech's software."
        )
    if not (servo["Goal_Velocity"] or servo["Phase"] & _ZERO_SPEED_IS_FULL_BIT):
        yield (
            f"{joint} takes its speed setting of 0 to mean standstill: "
            f"{_stated(servo, 'Phase')}. Add 8 to it with Feetech's software."
        )
    for name, what, least in INSPECTION.least_settings:
        if abs(servo[name]) < least and _is_limiting(name, servo):
            yield (
                f"{joint} has {what} that is too low: {_stated(servo, name)}, and must be at "
                f"least {least}. {_cure(name)}"
            )
    for name, what, most in INSPECTION.most_settings:
        if servo[name] > most:
            yield (
                f"{joint} has {what} that is too wide: {_stated(servo, name)}, and must be at "
                f"most {most}. {_cure(name)}"
            )


def _is_limiting(name: str, servo: Registers) -> bool:
    """Whether a low value of this register limits the servo, and is the cause of that."""
    match name:
        case "Goal_Velocity" | "Maximum_Acceleration":
            return servo[name] != 0  # Zero means no limit.
        case "Overload_Torque":
            return bool(servo["Unloading_Condition"] & Alarm.OVERLOAD)
        case "Max_Torque_Limit":  # It is copied to Torque_Limit at power-up.
            return servo[name] == servo["Torque_Limit"]
        case "Torque_Limit":
            return servo[name] != servo["Max_Torque_Limit"]
    return True


def _cure(name: str) -> str:
    if name in _LEROBOT_TUNING:
        return "Connecting with LeRobot once sets it."
    if REGISTERS[name].address in RAM_ADDRESSES:
        return "Another program set it: switch the power off and on."
    return "Correct it with Feetech's software, and switch the power off and on."


def _range_problems(index: int, entry: JointCalibration, ticks: int) -> Iterator[str]:
    joint, margin_ticks = JOINTS[index], INSPECTION.seam_margin_ticks
    travel_deg = math.degrees((entry.range_max - entry.range_min) * RAD_PER_TICK)
    least_deg, most_deg = INSPECTION.least_travel_deg[index], INSPECTION.most_travel_deg[index]
    if not least_deg <= travel_deg <= most_deg:
        yield (
            f"{joint} has a calibrated range of {travel_deg:.0f}°, where an SO-101 has "
            f"{least_deg}° to {most_deg}°. {RECALIBRATE}"
        )
    if not margin_ticks <= ticks < TICKS_PER_TURN - margin_ticks:
        yield (
            f"{joint} reads {ticks} ticks, at or past the encoder's seam. Turn it towards the "
            "middle of its range, then switch the power off and on."
        )
    elif max(entry.range_min - ticks, ticks - entry.range_max) > INSPECTION.beyond_range_ticks:
        yield (
            f"{joint} reads {ticks} ticks, outside its calibrated range "
            f"{entry.range_min}..{entry.range_max}. {RECALIBRATE}"
        )


def _notes(registers: Mapping[str, Registers]) -> Iterator[str]:
    if untuned := [j for j in JOINTS if not _LEROBOT_TUNING.items() <= registers[j].items()]:
        yield (
            f"The gains or the acceleration cap of {_listed(untuned)} are not LeRobot's, so the "
            "model will not hold once LeRobot has set them. Connecting with LeRobot once sets them."
        )
    if counting := [joint for joint in JOINTS if registers[joint]["Phase"] & _MULTI_TURN_BIT]:
        yield (
            f"{', '.join(counting)} reports whole turns too (Phase bit 4), which can spoil "
            "lerobot-calibrate. Connecting with LeRobot once clears that."
        )
    firmware = {
        joint: "{Firmware_Major_Version}.{Firmware_Minor_Version}".format_map(registers[joint])
        for joint in JOINTS
    }
    if len(set(firmware.values())) > 1:
        versions = ", ".join(f"{joint} {version}" for joint, version in firmware.items())
        yield f"The servos' firmware differs ({versions}), which LeRobot does not accept."


def _stated(servo: Registers, name: str) -> str:
    """Return a register's name, address and value, as a clause."""
    return f"{name} (register {REGISTERS[name].address}) is {servo[name]}"


def _listed(joints: Sequence[str]) -> str:
    return "all six servos" if len(joints) == len(JOINTS) else ", ".join(joints)
