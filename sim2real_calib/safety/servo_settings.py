"""Names the settings with which a servo would not follow a plan, or has raised an alarm.

Once the arm moves, such a servo looks like one that has met an obstacle.
"""

import math
from collections.abc import Iterator, Mapping

from sim2real_calib.arm.registers import RAM_ADDRESSES, REGISTERS, Alarm
from sim2real_calib.arm.so101 import RAD_PER_TICK
from sim2real_calib.safety.tracking import SLOWEST_RAD_S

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
