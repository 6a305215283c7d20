"""The compiled 1 kHz loop that joins the firmware, the motors and MuJoCo."""

from pathlib import Path

import mujoco
import numpy as np
from llvmlite.binding import load_library_permanently
from numba import njit, types
from numpy.typing import NDArray

from sim2real_calib.arm.virtual.firmware import TORQUE_ENABLE, Memory, control, sense
from sim2real_calib.arm.virtual.mechanics import STEP_S
from sim2real_calib.arrays import Floats
from sim2real_calib.compiling import compiled

type Records = NDArray[np.void]

AMBIENT_C = 28.0
_HEATING_C_W = 8.0
_THERMAL_TIME_S = 300.0

_HISTORY_MS = 256

DRIVE = np.dtype(
    [
        ("sign", np.float64),
        ("ticks_per_rad", np.float64),  # Signed.
        ("ticks_at_zero", np.float64),  # The servo's position at the model's zero.
        ("supply_v", np.float64),
        ("torque_nm_a", np.float64),
        ("resistance_ohm", np.float64),
        ("viscous_nms_rad", np.float64),
        ("friction_nm", np.float64),
        ("load_friction", np.float64),
        ("temperature_c", np.float64),
        ("current_a", np.float64),
        ("delay_ms", np.int64),
        ("goal", np.int64),  # The last one received, in ticks.
        ("goal_history", np.int64, _HISTORY_MS),
    ]
)
"""All that lies between one servo's firmware and the mechanics."""

# Calling MuJoCo's C library by name keeps Python out of the loop, and lets numba cache it.
load_library_permanently(str(next(Path(mujoco.__file__).parent.glob("*mujoco.*"))))
_mj_step = types.ExternalFunction("mj_step", types.void(types.intp, types.intp))


@compiled()
def run(
    start_ms: int,
    end_ms: int,
    memories: Memory,
    states: Records,
    drives: Records,
    model_address: int,
    data_address: int,
    qpos: Floats,
    qvel: Floats,
    applied_nm: Floats,
    frictionloss_nm: Floats,
    gear_load_nm: Floats,
) -> None:
    """Advance the arm. The last five arrays are views into MuJoCo's model and data."""
    count = len(drives)
    _sense_all(memories, states, drives, qpos)
    for now_ms in range(start_ms, end_ms):
        for i in range(count):
            memory, drive, rotor = memories[i], drives[i], count + i
            drive["goal_history"][now_ms % _HISTORY_MS] = drive["goal"]
            goal = drive["goal_history"][(now_ms - drive["delay_ms"]) % _HISTORY_MS]
            duty = control(memory, states[i], goal)
            applied_nm[rotor] = _rotor_torque(drive, duty, memory[TORQUE_ENABLE] == 1, qvel[rotor])
            frictionloss_nm[rotor] = drive["friction_nm"] + drive["load_friction"] * gear_load_nm[i]
        _mj_step(model_address, data_address)  # type: ignore[call-overload]
        _sense_all(memories, states, drives, qpos)


@njit()
def _rotor_torque(drive: np.void, duty: int, powered: bool, speed_rad_s: float) -> float:
    """Drive the motor for one step. With the torque off the bridge is open, so nothing brakes."""
    volts = drive["sign"] * drive["supply_v"] * duty / 1000 - drive["torque_nm_a"] * speed_rad_s
    amps = volts / drive["resistance_ohm"] if powered else 0.0
    steady_c = AMBIENT_C + _HEATING_C_W * amps**2 * drive["resistance_ohm"]
    drive["temperature_c"] += (steady_c - drive["temperature_c"]) * STEP_S / _THERMAL_TIME_S
    drive["current_a"] = amps
    return float(drive["torque_nm_a"] * amps - drive["viscous_nms_rad"] * speed_rad_s)


@njit()
def _sense_all(memories: Memory, states: Records, drives: Records, qpos: Floats) -> None:
    for i in range(len(drives)):
        drive = drives[i]
        ticks = round(drive["ticks_at_zero"] + drive["ticks_per_rad"] * qpos[i])
        sense(
            memories[i],
            states[i],
            ticks,
            drive["current_a"],
            drive["supply_v"],
            drive["temperature_c"],
        )
