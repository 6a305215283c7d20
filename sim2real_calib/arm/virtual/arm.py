"""The virtual arm as its bus sees it: six memories, and time that passes on request."""

import mujoco
import numpy as np

from sim2real_calib.arm.lerobot_calibration import JointCalibration
from sim2real_calib.arm.so101 import GRIPPER, JOINTS
from sim2real_calib.arm.sts3215 import (
    MEMORY_SIZE,
    RAD_PER_TICK,
    RAM_ADDRESSES,
    REGISTERS,
    TICKS_PER_TURN,
)
from sim2real_calib.arm.virtual import firmware, mechanics, motor
from sim2real_calib.arm.virtual.firmware import ADDRESS
from sim2real_calib.arm.virtual.hidden import HiddenArm
from sim2real_calib.arm.virtual.mechanics import MECHANICS, STEP_S, build_model
from sim2real_calib.arrays import Floats, Ints

_SETTLING_MS = 500
_SET_CENTRE = 128  # Written to Torque_Enable, this homes the servo where it stands.
_JAM_NM = 100.0
_READ_ONLY = range(ADDRESS.Present_Position, RAM_ADDRESSES.stop)
_WRITABLE = frozenset(range(ADDRESS.ID, MEMORY_SIZE)) - set(_READ_ONLY)


class VirtualArm:
    """Six STS3215 servos in an SO-101, which starts limp in its rest pose.

    Servos are numbered from 0 here, in the order of ``JOINTS``.

    Attributes:
        hidden: What kind of arm this is.
        calibration: Its LeRobot calibration, which matches its registers.
        model: The mechanics. With ``data``, it lets a test judge contacts.
        data: Their state.
        drives: Each servo's ``mechanics.DRIVE``. Tests may change the supply or the temperature.
        silent: The servos that neither hear nor answer the bus.
        garbled: How many of the coming sync reads will arrive with a wrong checksum.
        eeprom_writes: How many writes have addressed EEPROM, locked or not.
    """

    def __init__(self, hidden: HiddenArm) -> None:
        self.hidden = hidden
        self.calibration = hidden.calibration()
        self.model = build_model(hidden)
        self.data = mujoco.MjData(self.model)
        self.drives = _drives(hidden)
        self.silent: set[int] = set()
        self.garbled = self.eeprom_writes = 0
        self._eeprom = np.array([_stored(hidden, joint) for joint in self.calibration.joints])
        self._memories = self._eeprom.copy()
        goal = ADDRESS.Goal_Position
        self._goal_registers = self._memories[:, goal : goal + 2].view("<u2")[:, 0]
        self._states = np.zeros(len(JOINTS), firmware.STATE)
        self._physics = (
            self.model._address,
            self.data._address,
            self.data.qpos,
            self.data.qvel,
            self.data.qfrc_applied,
            self.model.dof_frictionloss,
            self.data.sensordata,
        )
        self._now_ms = -_SETTLING_MS
        self.place(hidden.rest_model_rad)
        self.power_cycle()
        self.advance_to(0.0)

    @property
    def time_s(self) -> float:
        return self._now_ms * STEP_S

    @property
    def model_rad(self) -> Floats:
        """The links' true angles, in the model's frame."""
        return np.array(self.data.qpos[: len(JOINTS)])

    def advance_to(self, time_s: float) -> None:
        """Simulate up to the millisecond nearest ``time_s``."""
        end_ms = max(self._now_ms, round(time_s / STEP_S))
        mechanics.run(
            self._now_ms, end_ms, self._memories, self._states, self.drives, *self._physics
        )
        self._now_ms = end_ms

    def place(self, model_rad: Floats) -> None:
        """Put the arm at a standstill in a pose, as a hand would."""
        self.data.qpos, self.data.qvel = np.tile(model_rad, 2), 0
        self._refresh_feedback()
        self._states["speed_position"] = self._states["position"]

    def jam(self, servo: int) -> None:
        """Seize a gearbox for good."""
        self.drives["friction_nm"][servo] = _JAM_NM

    def power_cycle(self) -> None:
        """Restart the servos: the torque goes off, and only what EEPROM stored survives."""
        for servo in range(len(JOINTS)):
            homing = self.get(servo, "Homing_Offset")
            self._memories[servo] = self._eeprom[servo]
            self.drives["ticks_at_zero"][servo] += homing - self.get(servo, "Homing_Offset")
            _store(self._memories[servo], "Torque_Limit", self.get(servo, "Max_Torque_Limit"))
            _store(self._memories[servo], "Lock", 1)
        self._refresh_feedback()
        self.drives["ticks_at_zero"] -= self._states["position"] // TICKS_PER_TURN * TICKS_PER_TURN
        self._states.fill(0)
        for quirk in {*self.hidden.quirks} & {*(firmware.STATE.names or ())}:
            self._states[quirk] = 1
        self.place(self.model_rad)
        if "torque_on_at_power_up" in self.hidden.quirks:
            for servo in range(len(JOINTS)):
                self._hold_here(servo)
            self._memories[:, ADDRESS.Torque_Enable] = 1

    def shift_encoder(self, servo: int, ticks: int) -> None:
        """Slip a magnet on its shaft. The firmware believes the new reading."""
        self.drives["ticks_at_zero"][servo] += ticks

    def take_garbled(self) -> bool:
        """Return whether the sync read that is now being answered gets a wrong checksum."""
        garbled, self.garbled = self.garbled > 0, max(0, self.garbled - 1)
        return garbled

    def receive_goals(self, goal_ticks: Ints) -> None:
        """Hear a sync write of goals. It equals a ``put`` to each servo, but is usually faster."""
        ordinary = not (self.silent or self.eeprom_writes)
        if ordinary and all(
            torque == 1 and joint.range_min <= ticks <= joint.range_max
            for torque, joint, ticks in zip(
                self._memories[:, ADDRESS.Torque_Enable].tolist(),
                self.calibration.joints,
                goal_ticks.tolist(),
                strict=True,
            )
        ):
            self._goal_registers[:] = self.drives["goal"] = goal_ticks
            return
        for servo, ticks in enumerate(goal_ticks.tolist()):
            if servo not in self.silent:
                self.put(servo, "Goal_Position", ticks)

    def get(self, servo: int, name: str) -> int:
        return REGISTERS[name].decode(self._memories[servo].tobytes())

    def put(self, servo: int, name: str, value: int) -> None:
        """Write a register as the bus would."""
        self.write(servo, REGISTERS[name].address, REGISTERS[name].encode(value))

    def read(self, servo: int, address: int, size: int) -> bytes:
        return self._memories[servo, address : address + size].tobytes().ljust(size, b"\0")

    def write(self, servo: int, address: int, payload: bytes) -> None:
        """Store bytes from the bus, and act on them. Read-only addresses ignore theirs."""
        memory, addresses = self._memories[servo], range(address, address + len(payload))
        was_on, homing = memory[ADDRESS.Torque_Enable] == 1, self.get(servo, "Homing_Offset")
        for at, byte in zip(addresses, payload, strict=True):
            if at in _WRITABLE:
                memory[at] = byte
        if not (address in RAM_ADDRESSES and addresses.stop <= RAM_ADDRESSES.stop):
            self._write_eeprom(servo, addresses, homing)
        if memory[ADDRESS.Torque_Enable] == _SET_CENTRE:
            self._set_centre(servo)
        if not was_on:
            self._hold_here(servo)
            if memory[ADDRESS.Torque_Enable] == 1 and "chases_stale_goal" in self.hidden.quirks:
                self._accept_goal(servo)
        if ADDRESS.Acceleration in addresses:
            cap = self.get(servo, "Maximum_Acceleration") or 255
            _store(self._memories[servo], "Acceleration", min(cap, self.get(servo, "Acceleration")))
        if ADDRESS.Goal_Position in addresses:
            self._accept_goal(servo)

    def _hold_here(self, servo: int) -> None:
        self.drives["goal"][servo] = self._states["position"][servo]
        self.drives["goal_history"][servo] = self._states["position"][servo]
        firmware.hold_here(self._states[servo])

    def _accept_goal(self, servo: int) -> None:
        goal = self.get(servo, "Goal_Position")
        low, high = self.get(servo, "Min_Position_Limit"), self.get(servo, "Max_Position_Limit")
        self.drives["goal"][servo] = goal if low == high else max(low, min(high, goal))
        self._memories[servo, ADDRESS.Torque_Enable] = 1

    def _write_eeprom(self, servo: int, addresses: range, old_homing: int) -> None:
        self.eeprom_writes += 1
        if self.get(servo, "Lock") == 0:
            stored = [at for at in addresses if at in _WRITABLE and at not in RAM_ADDRESSES]
            self._eeprom[servo, stored] = self._memories[servo, stored]
        self.drives["ticks_at_zero"][servo] += old_homing - self.get(servo, "Homing_Offset")
        self._refresh_feedback()

    def _set_centre(self, servo: int) -> None:
        half_turn = TICKS_PER_TURN // 2
        raw = self.get(servo, "Present_Position") + self.get(servo, "Homing_Offset")
        _store(self._memories[servo], "Torque_Enable", 0)
        self.put(servo, "Homing_Offset", max(1 - half_turn, raw % TICKS_PER_TURN - half_turn))

    def _refresh_feedback(self) -> None:
        self.advance_to(self.time_s)


def _store(memory: firmware.Memory, name: str, value: int) -> None:
    register = REGISTERS[name]
    memory[register.address : register.address + register.size] = list(register.encode(value))


def _drives(hidden: HiddenArm) -> mechanics.Records:
    drives, winding = np.zeros(len(JOINTS), mechanics.DRIVE), motor.winding(hidden)
    for field in "sign", "viscous_nms_rad", "load_friction":
        drives[field] = hidden.column(field)
    drives["ticks_per_rad"] = drives["sign"] / RAD_PER_TICK
    drives["ticks_at_zero"] = (
        hidden.calibration().zero_ticks - hidden.column("offset_rad") * drives["ticks_per_rad"]
    )
    drives["supply_v"] = hidden.supply_v
    drives["torque_nm_a"] = winding.torque_nm_a
    drives["resistance_ohm"] = winding.resistance_ohm / hidden.column("strength")
    drives["friction_nm"] = hidden.column("friction_nm") - MECHANICS.bearing_friction_nm
    drives["temperature_c"] = mechanics.AMBIENT_C
    drives["delay_ms"] = np.rint(hidden.column("delay_s") / STEP_S)
    return drives


def _stored(hidden: HiddenArm, joint: JointCalibration) -> firmware.Memory:
    """Return the EEPROM of a servo that LeRobot has calibrated and configured."""
    is_gripper = joint.id - 1 == GRIPPER
    values = {
        "Firmware_Major_Version": 3,
        "Firmware_Minor_Version": 9 if "firmware_3_9" in hidden.quirks else 10,
        "Model_Number": 777,
        "ID": joint.id,
        "Response_Status_Level": 1,
        "Min_Position_Limit": joint.range_min,
        "Max_Position_Limit": joint.range_max,
        "Max_Temperature_Limit": 70,
        "Max_Voltage_Limit": round(10 * motor.winding(hidden).max_supply_v),
        "Min_Voltage_Limit": 40,
        "Max_Torque_Limit": motor.GRIPPER_DUTY_LIMIT if is_gripper else 1000,
        "Phase": 12,
        "Unloading_Condition": 44,
        "P_Coefficient": hidden.p_gain,
        "D_Coefficient": hidden.d_gain,
        "Minimum_Startup_Force": motor.STARTUP_DUTY,
        "CW_Dead_Zone": 1,
        "CCW_Dead_Zone": 1,
        "Protection_Current": 250 if is_gripper else 310,
        "Homing_Offset": joint.homing_offset,
        "Protective_Torque": 20,
        "Protection_Time": 200,
        "Overload_Torque": 25 if is_gripper else 80,
        "Over_Current_Protection_Time": 200,
        "DTs": motor.D_WINDOW_MS,
        "Maximum_Velocity_Limit": 68,  # Unpublished; this gives the 5.2 rad/s seen on a bench.
        "Maximum_Acceleration": hidden.acceleration,
        "Acceleration_Multiplier": 1,
    }
    if "other_factory_values" in hidden.quirks:
        values |= {"Max_Voltage_Limit": 140, "DTs": 10, "Maximum_Velocity_Limit": 50}
    memory = np.zeros(MEMORY_SIZE, np.uint8)
    for name, value in values.items():
        _store(memory, name, value)
    return memory
