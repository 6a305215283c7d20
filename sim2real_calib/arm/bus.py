"""The six servos as one bus, in encoder ticks."""

import os
import re
import struct
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, Self

import numpy as np

from sim2real_calib.arm.driver import DriverError
from sim2real_calib.arm.so101 import JOINTS, SERVO_IDS
from sim2real_calib.arm.sts3215 import FEEDBACK, MEMORY_SIZE, SETTINGS
from sim2real_calib.arrays import Floats, Ints
from sim2real_calib.errors import CalibError, InputError

FEEDBACK_ADDRESS = 56
FEEDBACK_SIZE = 15

_MODEL_NUMBER = 777
_RETRIES = 2  # Tuned by judgement.
_QUIET_S = 0.05  # Derived: LeRobot's timeout.
_CORRUPT = re.compile("checksum|parsing|incorrect id|length", re.IGNORECASE)

_BLOCK = struct.Struct("<3H2BxB5x")  # Position, speed, load; voltage, temperature; status.


class BusError(DriverError):
    """A transfer on the serial bus failed."""

    @classmethod
    def from_silence(cls, action: str, joints: Sequence[str]) -> Self:
        if len(joints) == len(JOINTS):
            cause = "no servo answers. Check the arm's power supply and its USB cable."
        else:
            cause = f"no answer from {', '.join(joints)}. Check the cable to {joints[0]}."
        return cls(f"{action} failed: {cause}", joints)


@dataclass(frozen=True)
class Feedback:
    """One reading of every servo, in the order of ``JOINTS``.

    Attributes:
        position_ticks: The encoder, less the homing offset.
        speed_ticks_s: The firmware's own estimate, in steps of 50.
        load: PWM duty from -1 to 1. Unlike the register, it is positive towards higher ticks.
        voltage_v: The supply. Single readings can be far off.
        temperature_c: Whole degrees.
        status: Bits of ``sts3215.Alarm``.
    """

    position_ticks: Ints
    speed_ticks_s: Ints
    load: Floats
    voltage_v: Floats
    temperature_c: Ints
    status: Ints

    @classmethod
    def decode(cls, blocks: Sequence[bytes]) -> Self:
        """Decode each servo's bytes from ``FEEDBACK_ADDRESS`` on."""
        position, speed, load, voltage, temperature, status = zip(
            *map(_BLOCK.unpack, blocks), strict=True
        )
        return cls(
            position_ticks=_signed("Present_Position", position),
            speed_ticks_s=_signed("Present_Velocity", speed),
            load=_signed("Present_Load", load) / -1000,
            voltage_v=np.array(voltage) / 10,
            temperature_c=np.array(temperature),
            status=np.array(status),
        )


def decode_settings(memories: Sequence[bytes]) -> dict[str, dict[str, int]]:
    """Turn each servo's whole memory into a snapshot, by joint and then by register name."""
    return {
        joint: {name: register.decode(memory) for name, register in SETTINGS.items()}
        for joint, memory in zip(JOINTS, memories, strict=True)
    }


class Bus(Protocol):
    """A serial bus, or its stand-in. Every call may raise ``BusError``; none touches EEPROM."""

    def read_feedback(self) -> Feedback:
        """Read all servos in one transfer, without retrying."""

    def read_registers(self) -> dict[str, dict[str, int]]:
        """Return the raw settings, by joint and then by LeRobot's register name."""

    def write_goals(self, goal_ticks: Ints) -> None:
        """Send six goals, unacknowledged. A servo that receives a goal turns its torque on."""

    def set_torque(self, enabled: bool) -> None:
        """Hold the present pose, or go limp. Every servo is tried even if one is silent."""

    def set_acceleration(self, acceleration: int) -> None:
        """Set the profile's acceleration until power-off, in 100 ticks/s²."""

    def close(self) -> None:
        """Release the port, and leave the torque as it is."""


class LeRobotBus:
    """A ``Bus`` on a serial port, through LeRobot's ``SerialMotorsBus``.

    Opening it only reads. It avoids LeRobot's ``disable_torque``, which unlocks the EEPROM, and
    the default ``disconnect``, which calls that and drops the arm.
    """

    def __init__(self, port: str, check: bool = True) -> None:
        """Open the port. Without ``check``, silent servos are no obstacle."""
        # LeRobot locks the port, but cannot see a program that opened it without a lock.
        if not os.path.realpath(port).startswith("/dev/pts/") and (users := port_users(port)):
            raise InputError(f"the port {port} is in use by {users[0]}. Close that program.")
        try:
            import rustypot
            from lerobot.motors import Motor, MotorNormMode, SerialMotorsBus

            if not hasattr(rustypot.Bus, "sync_read_raw_with_error"):  # LeRobot accepts older ones.
                raise ImportError("rustypot is older than 1.16")
            motors = {
                joint: Motor(servo_id, "sts3215", MotorNormMode.DEGREES)
                for joint, servo_id in zip(JOINTS, SERVO_IDS, strict=True)
            }
            self._motors = SerialMotorsBus(port, motors)
        except ImportError as error:
            raise CalibError(
                f"an arm needs LeRobot 0.7 or later: install sim2real_calib[lerobot] ({error})"
            ) from error
        try:
            # LeRobot's handshake reports ids over many lines; ours names the joints.
            self._motors.connect(handshake=False)
        except ConnectionError as error:
            busy = any(word in str(error.__cause__) for word in ("exclusive lock", "busy"))
            cure = "Another program is using it." if busy else "Try lerobot-find-port."
            raise InputError(f"cannot open the port {port}: {error.__cause__}. {cure}") from error
        try:
            if check:
                self._check_models()
        except BusError:
            self.close()
            raise

    def read_feedback(self) -> Feedback:
        with self._transfer("reading the servos"):
            return Feedback.decode(self._read_blocks(SERVO_IDS, FEEDBACK_ADDRESS, FEEDBACK_SIZE))

    def read_registers(self) -> dict[str, dict[str, int]]:
        for _ in range(_RETRIES):
            with suppress(BusError):
                return self._read_registers_once()
        return self._read_registers_once()

    def write_goals(self, goal_ticks: Ints) -> None:
        goals = dict(zip(JOINTS, goal_ticks.tolist(), strict=True))
        with self._transfer("writing the goals"):
            self._motors.sync_write("Goal_Position", goals, normalize=False)

    def set_torque(self, enabled: bool) -> None:
        self._write_each("Torque_Enable", int(enabled))

    def set_acceleration(self, acceleration: int) -> None:
        self._write_each("Acceleration", acceleration)

    def close(self) -> None:
        self._motors.disconnect(disable_torque=False)

    def _check_models(self) -> None:
        for joint, registers in self.read_registers().items():
            if (model := registers["Model_Number"]) != _MODEL_NUMBER:
                raise BusError(f"{joint} is no STS3215: its model number is {model}")

    def _read_registers_once(self) -> dict[str, dict[str, int]]:
        with self._transfer("reading the registers"):
            # In two halves, to stay far below the size of any firmware's reply buffer.
            half = MEMORY_SIZE // 2
            heads = self._read_blocks(SERVO_IDS, 0, half)
            tails = self._read_blocks(SERVO_IDS, half, MEMORY_SIZE - half)
        return decode_settings([head + tail for head, tail in zip(heads, tails, strict=True)])

    def _read_blocks(self, servo_ids: Sequence[int], address: int, size: int) -> list[bytes]:
        # LeRobot's public calls read one register per transfer, too slow for 200 Hz.
        replies = self._motors._connected_bus.sync_read_raw_with_error(servo_ids, address, size)
        if any(len(block) != size for block, _ in replies):
            raise OSError("a reply has the wrong length")
        return [bytes(block) for block, _ in replies]

    def _probe(self, servo_id: int) -> str | None:
        """Return why a servo cannot be read. LeRobot's ``ping`` panics on a late, longer reply."""
        quiet_s = time.monotonic() + _QUIET_S
        try:
            self._read_blocks([servo_id], FEEDBACK_ADDRESS, 2)
        except (OSError, RuntimeError) as error:
            # Let late replies arrive and be discarded, or each would answer the next request.
            time.sleep(max(0, quiet_s - time.monotonic()))
            return str(error)
        return None

    def _write_each(self, name: str, value: int) -> None:
        silent = []
        for joint in JOINTS:
            try:
                self._motors.write(name, joint, value, num_retry=_RETRIES)
            except ConnectionError:
                silent.append(joint)
        if silent:
            raise BusError.from_silence(f"writing {name}", silent)

    @contextmanager
    def _transfer(self, action: str) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError) as error:
            # One silent servo fails a whole sync read, so ask each in turn.
            servos = zip(JOINTS, SERVO_IDS, strict=True)
            failed = {joint: why for joint, servo_id in servos if (why := self._probe(servo_id))}
            if silent := [joint for joint, why in failed.items() if not _CORRUPT.search(why)]:
                raise BusError.from_silence(action, silent) from error
            what = (
                f"the replies of {', '.join(failed)} are corrupt" if failed else "replies get lost"
            )
            raise BusError(
                f"{action} failed: {what} ({error}). Check the cables.", list(failed)
            ) from error


def port_users(port: str) -> list[str]:
    """Name the processes that have a port open, as far as Linux shows them to this user."""
    device, users = os.path.realpath(port), []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # It has ended, or is another user's.
            if any(os.path.realpath(link) == device for link in (process / "fd").iterdir()):
                name = (process / "comm").read_text(encoding="utf-8", errors="replace").strip()
                users.append(f"{name} (process {process.name})")
    return users


def _signed(name: str, words: Sequence[int]) -> Ints:
    sign = 1 << (FEEDBACK[name].sign_bit or 0)
    return np.array([sign - word if word & sign else word for word in words])
