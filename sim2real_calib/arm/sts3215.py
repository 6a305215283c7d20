"""The STS3215 servo: its encoder, its drive, and its registers under LeRobot's names."""

import math
from enum import IntFlag
from typing import NamedTuple

from sim2real_calib.arrays import Floats, Ints

TICKS_PER_TURN = 4096
RAD_PER_TICK = math.tau / TICKS_PER_TURN

# Physical, from Feetech's memory table and LeRobot's source.
ACCELERATION_UNIT_RAD_S2 = 100 * RAD_PER_TICK
FACTORY_ACCELERATION = 50
LEROBOT_ACCELERATION = 254  # What it writes to the Acceleration register on connecting.
# Physical, from BAM's bench fits. They give 0.45 to 0.55 N·m/V at stall, for both windings.
MAX_DUTY = 0.97
STALL_NM_V = 0.46


def duty_per_rad(p_coefficient: Floats | Ints) -> Floats:
    """Return the P term's drive. The firmware's duty, in ‰, is P × the error in ticks / 4."""
    return p_coefficient / 4000 / RAD_PER_TICK


class Register(NamedTuple):
    """Where a value lives: little-endian, and as sign and magnitude if it has a sign bit."""

    address: int
    size: int = 1
    sign_bit: int | None = None

    def decode(self, block: bytes, block_address: int = 0) -> int:
        """Return the value from bytes that were read at ``block_address``."""
        start = self.address - block_address
        raw = int.from_bytes(block[start : start + self.size], "little")
        if self.sign_bit is not None and raw >> self.sign_bit & 1:
            return -(raw & ~(1 << self.sign_bit))
        return raw

    def encode(self, value: int) -> bytes:
        if self.sign_bit is not None and value < 0:
            value = -value | 1 << self.sign_bit
        return value.to_bytes(self.size, "little")


SETTINGS = {
    "Firmware_Major_Version": Register(0),
    "Firmware_Minor_Version": Register(1),
    "Model_Number": Register(3, 2),
    "ID": Register(5),
    "Baud_Rate": Register(6),
    "Return_Delay_Time": Register(7),
    "Response_Status_Level": Register(8),
    "Min_Position_Limit": Register(9, 2),
    "Max_Position_Limit": Register(11, 2),
    "Max_Temperature_Limit": Register(13),
    "Max_Voltage_Limit": Register(14),
    "Min_Voltage_Limit": Register(15),
    "Max_Torque_Limit": Register(16, 2),
    "Phase": Register(18),
    "Unloading_Condition": Register(19),
    "P_Coefficient": Register(21),
    "D_Coefficient": Register(22),
    "I_Coefficient": Register(23),
    "Minimum_Startup_Force": Register(24),
    "CW_Dead_Zone": Register(26),
    "CCW_Dead_Zone": Register(27),
    "Protection_Current": Register(28, 2),
    "Homing_Offset": Register(31, 2, 11),
    "Operating_Mode": Register(33),
    "Protective_Torque": Register(34),
    "Protection_Time": Register(35),
    "Overload_Torque": Register(36),
    "Over_Current_Protection_Time": Register(38),
    "Torque_Enable": Register(40),
    "Acceleration": Register(41),
    "Goal_Position": Register(42, 2, 15),
    "Goal_Velocity": Register(46, 2, 15),
    "Torque_Limit": Register(48, 2),
    "Lock": Register(55),
    "DTs": Register(81),
    "Maximum_Velocity_Limit": Register(84),
    "Maximum_Acceleration": Register(85),
    "Acceleration_Multiplier": Register(86),
}
"""What a snapshot holds: everything that shapes how a servo moves."""

FEEDBACK = {
    "Present_Position": Register(56, 2, 15),
    "Present_Velocity": Register(58, 2, 15),
    "Present_Load": Register(60, 2, 10),
    "Present_Voltage": Register(62),
    "Present_Temperature": Register(63),
    "Status": Register(65),
    "Moving": Register(66),
    "Present_Current": Register(69, 2, 15),
}

REGISTERS = SETTINGS | FEEDBACK
MEMORY_SIZE = 87
RAM_ADDRESSES = range(40, 80)
"""The rest is EEPROM."""


class Alarm(IntFlag):
    """The bits of a servo's status."""

    VOLTAGE = 1
    ENCODER = 2
    HEAT = 4
    CURRENT = 8
    OVERLOAD = 32
