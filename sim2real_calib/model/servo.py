"""The full model's servo law: firmware, motor and gearbox. docs/method.md gives its equations.

The fit runs it with a parameter candidate in each lane, and ``Servos`` with a joint in each lane.
"""

from collections.abc import Mapping

import numpy as np
from numba import njit

from sim2real_calib.arrays import Floats, Ints
from sim2real_calib.compiling import compiled
from sim2real_calib.model.lanes import (
    LaneRecord,
    Lanes,
    Table,
    larger,
    record,
    smaller,
    sqrt,
    table_dtype,
)

SHAFT_INERTIA_KGM2 = 0.003
"""The part of the armature that stays on the link. It keeps the gear's spring stable to 5 ms."""

LEAD_STEPS = 1.5

_SETTINGS = (
    *(
        "acceleration",
        "top_speed",
        "goal_scale",
        "goal_bias",
        "dead_zone",
        "stiffness",
        "derivative_time",
    ),
    *("derivative_filter", "startup", "torque_limit", "armature", "damping", "friction"),
    *("drive_friction", "load_friction", "breakaway", "breakaway_speed", "backlash"),
    *("gear_stiffness", "gear_damping", "play_damping", "bearing_friction"),
)
_STATE = ("target", "target_speed", "smooth_error", "drive", "rotor", "rotor_speed", "bearing")
_LINK = ("goal", "angle", "speed", "torque")
SERVO = table_dtype((*_SETTINGS, "filter_gain", "mobility", *_STATE, *_LINK))

# The law's switches are ramps this narrow, so that small changes of a parameter have small effects.
_SWITCH_RAD = 5e-4
_BEARING_NM_RAD = 20.0
_MAX_REST_ERROR_RAD = 0.15


def configure(servos: Table, values: Mapping[str, Floats], step_s: float) -> None:
    """Set the servos' parameters, each of which must broadcast to the table's lanes."""
    for name in _SETTINGS:
        servos[name] = values[name]
    servos["armature"] -= SHAFT_INERTIA_KGM2
    servos["filter_gain"] = 1 / (servos["derivative_filter"] + step_s / 2)
    # Half of the damping acts on the old speed and half on the new, so the step adds no inertia.
    servos["mobility"] = 1 / (servos["armature"] + servos["damping"] * step_s / 2)
    servos["armature"] -= servos["damping"] * step_s / 2


def delay_steps(delay_s: Floats, step_s: float) -> Floats:
    """Return how many steps to hold a command back.

    The law acts on a goal at once, and so leads the real servo by a share of its step. Adding that
    back keeps ``delay`` physical, and the model's lag the same at any timestep.
    """
    return np.maximum(delay_s / step_s + LEAD_STEPS, 0)


@njit(inline="always")
def clip(value: Lanes, limit: Lanes) -> Lanes:
    return larger(smaller(value, limit), -limit)


@njit(inline="always")
def receive(servo: LaneRecord, command_rad: Lanes) -> None:
    """Set the goal that a driver's rounding and unit conversion make of a logged command."""
    servo.goal = servo.goal_scale * command_rad + servo.goal_bias


@njit(inline="always")
def settle(servo: LaneRecord, load_nm: Lanes) -> None:
    """Put the servo at rest at its ``angle``, with its gears carrying the load."""
    # A goal farther away than friction and gravity explain has only just been sent.
    error = servo.goal - servo.angle
    servo.smooth_error = 2 * clip(error, _MAX_REST_ERROR_RAD) - clip(error, 2 * _MAX_REST_ERROR_RAD)
    servo.target = servo.angle + servo.smooth_error
    servo.target_speed = servo.rotor_speed = servo.bearing = 0 * load_nm
    play = servo.backlash * clip(load_nm / servo.bearing_friction, 1) / 2
    servo.rotor = servo.angle + play + load_nm / servo.gear_stiffness


@njit(inline="always")
def step(servo: LaneRecord, step_s: float) -> None:
    """Advance by one step, from ``goal``, ``angle`` and ``speed`` to the ``torque`` on the link."""
    move_target(servo, step_s)
    control(servo, step_s)
    turn_gears(servo, step_s)


@njit(inline="always")
def move_target(servo: LaneRecord, step_s: float) -> None:
    """Follow the firmware's trapezoid, which stops at the goal."""
    distance = servo.goal - servo.target
    kick = servo.acceleration * step_s
    stoppable = sqrt(0.25 * kick * kick + 2 * servo.acceleration * abs(distance)) - 0.5 * kick
    wanted = clip(distance * (1 / step_s), smaller(stoppable, servo.top_speed))
    servo.target_speed += clip(wanted - servo.target_speed, kick)
    servo.target += servo.target_speed * step_s


@njit(inline="always")
def control(servo: LaneRecord, step_s: float) -> None:
    """Run the PD loop, which reads an encoder on the link's side of the gears."""
    error = servo.target - servo.angle
    error -= clip(error, servo.dead_zone)
    error_rate = (error - servo.smooth_error) * servo.filter_gain
    servo.smooth_error += error_rate * step_s
    demand = error + servo.derivative_time * error_rate
    demand += servo.startup * clip(demand * (1 / _SWITCH_RAD), 1)
    servo.drive = clip(servo.stiffness * demand, servo.torque_limit)


@njit(inline="always")
def turn_gears(servo: LaneRecord, step_s: float) -> None:
    """Drive the rotor, whose gears are a spring with play."""
    drive, twist = servo.drive, servo.rotor - servo.angle
    twist -= clip(twist, 0.5 * servo.backlash)
    engaged = smaller(abs(twist) * (1 / _SWITCH_RAD), 1)
    slip = servo.rotor_speed - servo.speed
    gear = servo.gear_stiffness * twist + (servo.play_damping + servo.gear_damping * engaged) * slip

    # Their friction grows with the torque on either side, and can stop the rotor dead.
    friction = servo.friction + servo.drive_friction * abs(drive) + servo.load_friction * abs(gear)
    slow = servo.breakaway_speed * servo.breakaway_speed
    friction *= 1 + servo.breakaway * slow / (slow + servo.rotor_speed * servo.rotor_speed)
    momentum = servo.armature * servo.rotor_speed + (drive - gear) * step_s
    servo.rotor_speed = (momentum - clip(momentum, friction * step_s)) * servo.mobility
    servo.rotor += servo.rotor_speed * step_s

    bearing = servo.bearing + servo.speed * (_BEARING_NM_RAD * step_s)
    servo.bearing = clip(bearing, servo.bearing_friction)
    servo.torque = gear - servo.bearing


@compiled()
def drive_joints(
    count: int,
    servos: Table,
    goals_rad: Floats,
    delays: Floats,
    addresses: Ints,
    step_s: float,
    ctrl: Floats,
    qpos: Floats,
    qvel: Floats,
    qfrc_bias: Floats,
    qfrc_applied: Floats,
) -> None:
    """Run step ``count`` of one arm's servos on MuJoCo's arrays.

    ``goals_rad`` is a ring of past commands, and ``delays`` are in steps. ``addresses`` has each
    joint's place in ``ctrl``, ``qpos`` and ``qvel``.
    """
    lanes, size = servos[0], len(goals_rad)
    for joint, (control, position, dof) in enumerate(addresses):
        if count == 0:
            for row in range(size):
                goals_rad[row, joint] = ctrl[control]
        goals_rad[count % size, joint] = ctrl[control]
        whole = int(delays[joint])
        newer = goals_rad[(count - whole) % size, joint]
        older = goals_rad[(count - whole - 1) % size, joint]
        lanes["goal"][joint] = newer + (delays[joint] - whole) * (older - newer)
        lanes["angle"][joint], lanes["speed"][joint] = qpos[position], qvel[dof]
        lanes["torque"][joint] = qfrc_bias[dof]
    servo = record(servos, 0)
    receive(servo, servo.goal)
    if count == 0:
        settle(servo, servo.torque)
    step(servo, step_s)
    for joint, (_, _, dof) in enumerate(addresses):
        qfrc_applied[dof] = lanes["torque"][joint]
