"""The virtual arm's physics: a MuJoCo model, and the compiled loop that drives it at 1 kHz.

Each servo's rotor is a flywheel of its own, tied to its link by a tendon whose slack is the
backlash. The first six degrees of freedom are the links, which the encoders see, and the last six
are the rotors, on which the motors and the gearboxes' friction act.
"""

from dataclasses import dataclass
from pathlib import Path

import mujoco
import numpy as np
from llvmlite.binding import load_library_permanently
from numba import njit, types
from numpy.typing import NDArray

from sim2real_calib.arm.so101 import JOINTS, SO101
from sim2real_calib.arm.virtual.firmware import ADDRESS, Memory, control, sense
from sim2real_calib.arm.virtual.hidden import HiddenArm, HiddenJoint
from sim2real_calib.arrays import Floats
from sim2real_calib.compiling import compiled

STEP_S = 0.001
"""The period of the firmware's loop, and of the physics."""


@dataclass(frozen=True)
class MechanicsConfig:
    """Tuned by judgement."""

    bearing_friction_nm: float = 0.01  # The part of a joint's dry friction that acts on the link.
    shaft_inertia_kgm2: float = 1e-4
    least_backlash_rad: float = 1e-6  # MuJoCo refuses an empty range.
    rest_overlap_m: float = 0.005  # At rest the forearm lies on the lift servo, and shapes overlap.
    # MuJoCo's default constraints are soft: friction would creep, and gear teeth would sink in.
    solref: tuple[float, ...] = (2 * STEP_S, 1.0)
    solimp: tuple[float, ...] = (0.9999, 0.9999, 0.001, 0.5, 2.0)
    contact_solref: tuple[float, ...] = (5 * STEP_S, 1.0)  # Printed plastic is hard,
    contact_friction: float = 0.3  # and slick.


MECHANICS = MechanicsConfig()

type Records = NDArray[np.void]

# Tuned by judgement, and compiled in.
AMBIENT_C = 28.0
_HEATING_C_W = 8.0
_THERMAL_TIME_S = 300.0
_HISTORY_MS = 256  # Longer than any delay.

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


def build_model(hidden: HiddenArm) -> mujoco.MjModel:
    """Return the model. It has no actuators, and one sensor of the load on each gearbox."""
    spec = mujoco.MjSpec.from_file(str(SO101.mjcf_path))
    spec.option.timestep = STEP_S
    spec.option.disableflags |= mujoco.mjtDisableBit.mjDSBL_ISLAND
    for actuator in list(spec.actuators):
        spec.delete(actuator)

    for name in JOINTS:
        link = spec.joint(name)
        link.range = np.array(hidden.stops_model_rad(name))
        link.solref_limit, link.solimp_limit = MECHANICS.solref, MECHANICS.solimp
        _set_friction(link, MECHANICS.bearing_friction_nm)
        link.armature, link.damping[0] = MECHANICS.shaft_inertia_kgm2, 0
        _add_gearbox(spec, name, hidden.joints[name])

    lift_servo = spec.geom("shoulder_servo")
    lift_servo.size[2] -= MECHANICS.rest_overlap_m / 2
    lift_servo.pos[2] += MECHANICS.rest_overlap_m / 2
    spec.worldbody.add_geom(
        name="table",
        type=mujoco.mjtGeom.mjGEOM_PLANE,
        size=(1, 1, 1),
        pos=(0, 0, hidden.table_height_m),
    )
    for geom in spec.geoms:
        geom.solref, geom.friction[0] = MECHANICS.contact_solref, MECHANICS.contact_friction

    tip = spec.site(SO101.tool_tip_site)
    tip.parent.add_body(name="payload", pos=tip.pos).add_geom(
        size=(0.001, 0.001, 0.001), mass=hidden.payload_kg, contype=0, conaffinity=0
    )
    return spec.compile()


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
            powered = memory[ADDRESS.Torque_Enable] == 1
            applied_nm[rotor] = _rotor_torque(drive, duty, powered, qvel[rotor])
            frictionloss_nm[rotor] = drive["friction_nm"] + drive["load_friction"] * gear_load_nm[i]
        _mj_step(model_address, data_address)  # type: ignore[call-overload]
        _sense_all(memories, states, drives, qpos)


def _add_gearbox(spec: mujoco.MjSpec, name: str, joint: HiddenJoint) -> None:
    inertia_kgm2 = joint.armature_kgm2 - MECHANICS.shaft_inertia_kgm2
    body = spec.worldbody.add_body(mass=1, inertia=[inertia_kgm2] * 3, ipos=(0, 0, 0))
    body.explicitinertial = True
    rotor = body.add_joint(name=f"{name}_rotor")
    _set_friction(rotor, joint.friction_nm - MECHANICS.bearing_friction_nm)

    play_rad = max(joint.backlash_rad, MECHANICS.least_backlash_rad) / 2
    gears = spec.add_tendon(name=name, range=(-play_rad, play_rad))
    gears.solref_limit, gears.solimp_limit = MECHANICS.solref, MECHANICS.solimp
    gears.wrap_joint(name, 1)
    gears.wrap_joint(rotor.name, -1)
    spec.add_sensor(
        type=mujoco.mjtSensor.mjSENS_TENDONLIMITFRC,
        objtype=mujoco.mjtObj.mjOBJ_TENDON,
        objname=name,
    )


def _set_friction(joint: mujoco.MjsJoint, friction_nm: float) -> None:
    joint.frictionloss = friction_nm
    joint.solref_friction, joint.solimp_friction = MECHANICS.solref, MECHANICS.solimp


@njit()
def _rotor_torque(drive: np.void, duty: int, powered: bool, speed_rad_s: float) -> float:
    """Drive the motor for one step. With the torque off the H-bridge is open, so nothing brakes."""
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
        amps, volts, celsius = drive["current_a"], drive["supply_v"], drive["temperature_c"]
        sense(memories[i], states[i], ticks, amps, volts, celsius)
