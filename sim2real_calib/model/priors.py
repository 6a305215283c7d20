"""The SO-101's parameters, and what is known of them before any fit."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from sim2real_calib.arm.so101 import JOINTS, RAD_PER_TICK
from sim2real_calib.arrays import Floats
from sim2real_calib.model.parameters import Parameter, Values

ACCELERATION_UNIT_RAD_S2 = 100 * RAD_PER_TICK
LEROBOT_ACCELERATION_RAD_S2 = 254 * ACCELERATION_UNIT_RAD_S2
FACTORY_ACCELERATION_RAD_S2 = 50 * ACCELERATION_UNIT_RAD_S2
NO_PROFILE_RAD_S2 = 3000.0
"""So high that the target reaches its top speed within one step."""

MOTOR_LAG_S = 0.01
"""The drop-in's. Any shorter, and its limit on the torque's rate would depend on the timestep."""

_INHERITED = ("offset", "payload", "goal_scale", "goal_bias")
_GRIPPER_DUTY = 0.5
_MAX_DUTY = 0.97
_STALL_NM_V = 0.46
"""Torque constant over resistance. Bench fits give 0.45 to 0.55 for both windings."""

type Registers = Mapping[str, Mapping[str, int]]


def _each(spread: float, gripper: float | None = None) -> list[float]:
    return [spread] * (len(JOINTS) - 1) + [gripper or spread]


_SERVO = (
    Parameter("offset", "rad", 0.0, -4, 4, 0.0, [0, 0.09, 0.09, 0.09, 0, 0]),
    # A log whose joints are read after their row is stamped has a negative delay.
    Parameter("delay", "s", 0.005, -0.006, 0.3, 0.9, _each(0.2)),
    Parameter("stiffness", "N·m/rad", 12, 0, 100, 0.6, _each(0.1)),
    Parameter("damping", "N·m·s/rad", 0.7, 0, 10, 0.4, _each(0.12)),
    Parameter("friction", "N·m", 0.12, 0, 5, 0.6, _each(0.4)),
    Parameter("armature", "kg·m²", 0.024, 0.007, 0.3, 0.5, _each(0.2)),
    # Its ratio to the damping is the free speed, which varies far less than either.
    Parameter("torque_limit", "N·m", [4.3] * 5 + [2.2], 0, 70, 0.2, _each(0.06, 0.3), "damping"),
    Parameter("backlash", "rad", 0.008, 0, 0.1, 0.7, _each(0.5, 1.0)),
    Parameter("goal_scale", "1", 1.0, 0, 2, 0.0, _each(0.15)),
    Parameter("goal_bias", "rad", 0.0, -0.5, 0.5, 0.0, _each(0.15)),
    Parameter("payload", "kg", 0.0, -0.04, 1.0, 0.7),
    Parameter("acceleration", "rad/s²", LEROBOT_ACCELERATION_RAD_S2, 0, 5000, 0.3),
    Parameter("top_speed", "rad/s", 5.2, 0, 100, 0.07),
    Parameter("dead_zone", "rad", RAD_PER_TICK, 0, 0.03, 0.7),
    Parameter("startup", "rad", 4 * RAD_PER_TICK, 0, 0.05, 0.7),
    Parameter("derivative_time", "s", 0.02, 0, 0.1, 0.8),
    Parameter("derivative_filter", "s", 0.01, 0, 0.1, 0.7),
    Parameter("drive_friction", "1", 0.1, 0, 0.8, 1.0),
    Parameter("load_friction", "1", 0.2, 0, 0.9, 1.0),
    Parameter("breakaway", "1", 0.15, 0, 2, 1.0),
    Parameter("breakaway_speed", "rad/s", 0.05, 0, 2, 0.7),
    Parameter("gear_stiffness", "N·m/rad", 140, 10, 220, 1.0),
    Parameter("gear_damping", "N·m·s/rad", 0.05, 0, 0.25, 1.0),
    Parameter("play_damping", "N·m·s/rad", 0.03, 0, 0.15, 1.0),
    Parameter("bearing_friction", "N·m", 0.01, 0, 0.1, 0.8),
)
# Measured on virtual arms, where the truth is known. The rest get a like share of their spread.
_TOLERANCES = {
    "delay": 0.22,
    "stiffness": 0.06,
    "damping": 0.05,
    "friction": 0.2,
    "armature": 0.24,
    "backlash": 0.38,
    "payload": 0.035,
    "acceleration": 0.02,
}
FULL = tuple(
    replace(each, tolerance=_TOLERANCES.get(each.name, 0.3 * np.asarray(each.spread).item()))
    for each in _SERVO
)
"""The full model, for an arm of which nothing else is known. docs/method.md explains each."""


def full_priors(registers: Registers, supply_v: float | None) -> dict[str, Parameter]:
    """Return the full model's parameters, centred on what the servos' settings imply."""
    priors = {parameter.name: parameter for parameter in FULL}
    if not registers or not supply_v:
        return priors
    priors = faithful(priors, rounded=False)

    def column(name: str, least: int = 0) -> Floats:
        return np.array([max(registers[joint][name], least) for joint in JOINTS], dtype=float)

    gain, stall_nm = column("P_Coefficient", 1), _STALL_NM_V * supply_v
    duty_per_rad = gain / 4000 / RAD_PER_TICK
    duty_limit = (column("Torque_Limit", 50) / 1000).clip(max=_MAX_DUTY)
    startup_rad = column("Minimum_Startup_Force", 1) / 1000 / duty_per_rad
    derivative_s = column("D_Coefficient", 1) * column("DTs", 1) / (2000 * gain)
    acceleration = np.median(column("Acceleration")) or np.median(
        column("Maximum_Acceleration") * column("Acceleration_Multiplier")
    )
    for name, median, spread in (
        ("stiffness", stall_nm * duty_per_rad, 0.12),
        ("torque_limit", stall_nm * duty_limit, 0.15),
        ("startup", np.median(startup_rad), 0.5),
        ("derivative_time", np.median(derivative_s), 0.5),
        ("acceleration", acceleration * ACCELERATION_UNIT_RAD_S2 or NO_PROFILE_RAD_S2, 0.1),
    ):
        median = np.minimum(median, 0.9 * priors[name].high)
        priors[name] = replace(priors[name], median=median, spread=spread, follows=None)
    return priors


def faithful(priors: Mapping[str, Parameter], rounded: bool) -> dict[str, Parameter]:
    """Return the priors for logs whose commands are the goals, or those before being ``rounded``.

    LeRobot truncates a command to a tick, about a zero that may lie between two.
    """
    tick = 4 * RAD_PER_TICK  # In the bias's coordinate.
    bias = replace(
        priors["goal_bias"], spread=tick / 2, own_spread=_each(tick / (1.5 if rounded else 10))
    )
    return {**priors, "goal_scale": priors["goal_scale"].fixed(1.0), "goal_bias": bias}


def drop_in_priors(full: Values) -> list[Parameter]:
    """Return the drop-in's parameters, centred on what the full model implies."""
    stiffness, acceleration = full["stiffness"], full["acceleration"]
    limit_nm = full["torque_limit"]
    damping = full["damping"] * (1 + full["load_friction"])
    drag = np.maximum(stiffness / (2 * acceleration), 0.03)
    rate = np.minimum(0.7 * damping * acceleration, 300)
    return [
        *(prior.fixed(full[prior.name]) for prior in FULL if prior.name in _INHERITED),
        Parameter("motor_lag", "s", MOTOR_LAG_S, 0, 1, 0.0, _each(0.0)),
        Parameter("delay", "s", full["delay"] + 0.007, 0, 0.3, 0.8, _each(0.4)),
        Parameter("stiffness", "N·m/rad", stiffness, 0, 150, 0.3, _each(0.15)),
        Parameter("motor_damping", "N·m·s/rad", 0.6 * damping.clip(max=3), 0, 4, 0.6, _each(0.3)),
        Parameter("torque_limit", "N·m", limit_nm, 0, 1.25 * limit_nm.max(), 0.8, _each(0.4)),
        Parameter("torque_rate", "N·m/s", rate, 0, 1000, 0.8, _each(0.3)),
        Parameter("damping", "N·m·s/rad", 0.3 * damping, 0, 10, 0.8, _each(0.4)),
        Parameter("drag", "N·m·s²/rad²", drag, 0, 20, 0.8, _each(0.4)),
        Parameter("friction", "N·m", 1.3 * full["friction"], 0, 7, 0.4, _each(0.6)),
        Parameter("armature", "kg·m²", full["armature"], 0.006, 0.3, 0.5, _each(0.3)),
    ]


def stall_torque_nm(full: Values) -> Floats:
    """Return what each joint can push with through its gears, with LeRobot's gripper cap."""
    limit_nm = full["torque_limit"].copy()
    limit_nm[-1] = min(limit_nm[-1], np.median(limit_nm[:-1]) * _GRIPPER_DUTY / _MAX_DUTY)
    return limit_nm * (1 - full["drive_friction"]) / (1 + full["load_friction"])
