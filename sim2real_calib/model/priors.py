"""The parameters of a robot's servos, and what is known or assumed of them before any fit."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from sim2real_calib.arm import sts3215
from sim2real_calib.arm.robot import Robot
from sim2real_calib.arm.so101 import SO101
from sim2real_calib.arm.sts3215 import ACCELERATION_UNIT_RAD_S2, RAD_PER_TICK
from sim2real_calib.arrays import Floats
from sim2real_calib.errors import InputError
from sim2real_calib.estimation.parameters import Parameter, Values
from sim2real_calib.files import read_entries
from sim2real_calib.logs.recording import Registers

type Assumptions = Mapping[tuple[str, str], tuple[float, float]]
"""A value and its standard deviation, by joint (empty for all of them) and parameter."""

LEROBOT_ACCELERATION_RAD_S2 = sts3215.LEROBOT_ACCELERATION * ACCELERATION_UNIT_RAD_S2
FACTORY_ACCELERATION_RAD_S2 = sts3215.FACTORY_ACCELERATION * ACCELERATION_UNIT_RAD_S2
_GRIPPER_DUTY = 0.5  # Physical: LeRobot's cap.
NO_PROFILE_RAD_S2 = 3000.0  # Derived: the target then reaches its top speed within one step.
MOTOR_LAG_S = 0.01  # Derived: any less, and the drop-in's torque rate would depend on the timestep.

_INHERITED = ("offset", "payload", "goal_scale", "goal_bias")
"""What the drop-in takes from the full model as it is."""

# What an interval allows for the model's simplifications. Like the spreads, these are in the
# search's coordinate, so roughly relative. Tuned on virtual arms, where the truth is known. The
# other parameters get a like share of their spread.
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
_TOLERANCE_SHARE = 0.3


def servo_priors(robot: Robot) -> dict[str, Parameter]:
    """Return the full model's parameters, for a robot of which nothing else is known.

    docs/method.md explains each. The medians are physical, from bench fits and the firmware's
    defaults. The spreads are tuned by judgement, and on arm_b for the top speed and the torque
    limit.
    """
    each = partial(_by_joint, robot)
    # The columns: name, unit, median, low, high, the spread that all joints share, each joint's own
    # spread, and the parameter that this one follows. A spread of 0.1 is about 10%.
    priors = (
        Parameter("offset", "rad", 0.0, -4, 4, 0.0, 0.09 * robot.column("gravity_loaded")),
        # A log whose joints are read after their row is stamped has a negative delay.
        Parameter("delay", "s", 0.005, -0.006, 0.3, 0.9, each(0.2)),
        Parameter("stiffness", "N·m/rad", 12, 0, 100, 0.6, each(0.1)),
        Parameter("damping", "N·m·s/rad", 0.7, 0, 10, 0.4, each(0.12)),
        Parameter("friction", "N·m", 0.12, 0, 5, 0.6, each(0.4)),
        Parameter("armature", "kg·m²", 0.024, 0.007, 0.3, 0.5, each(0.2)),
        # Its ratio to the damping is the free speed, which varies far less than either.
        Parameter("torque_limit", "N·m", each(4.3, 2.2), 0, 70, 0.2, each(0.06, 0.3), "damping"),
        Parameter("backlash", "rad", 0.008, 0, 0.1, 0.7, each(0.5, 1.0)),
        Parameter("goal_scale", "1", 1.0, 0, 2, 0.0, each(0.15)),
        Parameter("goal_bias", "rad", 0.0, -0.5, 0.5, 0.0, each(0.15)),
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
    usual = {prior.name: _TOLERANCE_SHARE * np.asarray(prior.spread).item() for prior in priors}
    return {p.name: replace(p, tolerance=(usual | _TOLERANCES)[p.name]) for p in priors}


def _by_joint(robot: Robot, value: float, gripper: float | None = None) -> Floats:
    return np.where(robot.is_gripper, value if gripper is None else gripper, value)


SERVO_PARAMETERS = tuple(servo_priors(SO101).values())
"""The SO-101's. Every robot has these names, units and bounds."""


def full_priors(
    registers: Registers, supply_v: float | None, robot: Robot = SO101
) -> dict[str, Parameter]:
    """Return the full model's parameters, centred on what the servos' settings imply."""
    priors = servo_priors(robot)
    if not registers or not supply_v:
        return priors
    priors = with_true_commands(priors, rounded=False)

    def column(name: str, least: int = 0) -> Floats:
        return np.array([max(registers[joint][name], least) for joint in robot.joint_names], float)

    gain, stall_nm = column("P_Coefficient", 1), sts3215.STALL_NM_V * supply_v
    duty_per_rad = sts3215.duty_per_rad(gain)
    duty_limit = (column("Torque_Limit", 50) / 1000).clip(max=sts3215.MAX_DUTY)
    startup_rad = column("Minimum_Startup_Force", 1) / 1000 / duty_per_rad
    # The D term, in ‰, is D × the error's change in ticks over DTs ms / 8.
    derivative_s = column("D_Coefficient", 1) * column("DTs", 1) / (2000 * gain)
    acceleration = np.median(column("Acceleration")) or np.median(
        column("Maximum_Acceleration") * column("Acceleration_Multiplier")
    )
    for name, median, spread in (  # The spreads are tuned by judgement.
        ("stiffness", stall_nm * duty_per_rad, 0.12),
        ("torque_limit", stall_nm * duty_limit, 0.15),
        ("startup", np.median(startup_rad), 0.5),
        ("derivative_time", np.median(derivative_s), 0.5),
        ("acceleration", acceleration * ACCELERATION_UNIT_RAD_S2 or NO_PROFILE_RAD_S2, 0.1),
    ):
        median = np.minimum(median, 0.9 * priors[name].high)
        priors[name] = replace(priors[name], median=median, spread=spread, follows=None)
    return priors


def with_true_commands(priors: Mapping[str, Parameter], rounded: bool) -> dict[str, Parameter]:
    """Return the priors for logs whose commands are the goals, or those before being ``rounded``.

    LeRobot truncates a command to a tick, about a zero that may lie between two.
    """
    tick = 4 * RAD_PER_TICK  # A tick in the bias's search coordinate, whose range is 1 rad.
    own = np.full(len(priors["goal_bias"].covariance), tick / (1.5 if rounded else 10))
    bias = replace(priors["goal_bias"], spread=tick / 2, own_spread=own)
    return {**priors, "goal_scale": priors["goal_scale"].fixed(1.0), "goal_bias": bias}


def drop_in_priors(full: Values, robot: Robot = SO101) -> list[Parameter]:
    """Return the drop-in's parameters, centred on what the full model implies.

    The factors and spreads are tuned by judgement.
    """
    each, servo = partial(_by_joint, robot), servo_priors(robot)
    stiffness, acceleration = full["stiffness"], full["acceleration"]
    limit_nm = full["torque_limit"]
    damping = full["damping"] * (1 + full["load_friction"])
    drag = np.maximum(stiffness / (2 * acceleration), 0.03)
    rate = np.minimum(0.7 * damping * acceleration, 300)
    return [
        *(prior.fixed(full[name]) for name, prior in servo.items() if name in _INHERITED),
        Parameter("motor_lag", "s", MOTOR_LAG_S, 0, 1, 0.0, each(0.0)),
        Parameter("delay", "s", full["delay"] + 0.007, 0, 0.3, 0.8, each(0.4)),
        Parameter("stiffness", "N·m/rad", stiffness, 0, 150, 0.3, each(0.15)),
        Parameter("motor_damping", "N·m·s/rad", 0.6 * damping.clip(max=3), 0, 4, 0.6, each(0.3)),
        Parameter("torque_limit", "N·m", limit_nm, 0, 1.25 * limit_nm.max(), 0.8, each(0.4)),
        Parameter("torque_rate", "N·m/s", rate, 0, 1000, 0.8, each(0.3)),
        Parameter("damping", "N·m·s/rad", 0.3 * damping, 0, 10, 0.8, each(0.4)),
        Parameter("drag", "N·m·s²/rad²", drag, 0, 20, 0.8, each(0.4)),
        Parameter("friction", "N·m", 1.3 * full["friction"], 0, 7, 0.4, each(0.6)),
        Parameter("armature", "kg·m²", full["armature"], 0.006, 0.3, 0.5, each(0.3)),
    ]


def stall_torque_nm(full: Values, robot: Robot = SO101) -> Floats:
    """Return what each joint can push with through its gears, with LeRobot's gripper cap."""
    limit_nm = full["torque_limit"]
    cap_nm = np.median(limit_nm[robot.is_arm]) * _GRIPPER_DUTY / sts3215.MAX_DUTY
    limit_nm = np.where(robot.is_gripper, np.minimum(limit_nm, cap_nm), limit_nm)
    return limit_nm * (1 - full["drive_friction"]) / (1 + full["load_friction"])


def read_assumptions(path: Path, robot: Robot = SO101) -> Assumptions:
    """Read lines such as ``payload: {value: 0.05, sigma: 0.002}``, in calibration.json's units."""
    example = "payload: {value: 0.05, sigma: 0.002}"
    return dict(read_entries(path, example, partial(parse_assumption, robot)))


def describe_assumptions(assumptions: Assumptions) -> dict[str, dict[str, float]]:
    """Return the entries as a user would write them, for calibration.json."""
    return {
        ".".join(filter(None, key)): {"value": value, "sigma": sigma}
        for key, (value, sigma) in assumptions.items()
    }


def assume(
    priors: Mapping[str, Parameter], assumptions: Assumptions, robot: Robot = SO101
) -> dict[str, Parameter]:
    """Return the priors with these in place. One joint's entry overrides that for all."""
    priors = dict(priors)
    for (joint, name), (value, sigma) in sorted(assumptions.items()):
        everywhere = np.full(len(priors[name].covariance), True)
        entries = np.array(robot.joint_names) == joint if joint else everywhere
        priors[name] = priors[name].assumed(value, sigma, entries)
    return priors


def parse_assumption(
    robot: Robot, key: str, entry: object
) -> tuple[tuple[str, str], tuple[float, float]]:
    joint, _, name = key.rpartition(".")
    if name not in (priors := servo_priors(robot)):
        raise InputError(f"'{name}' is not one of {', '.join(priors)}")
    parameter = priors[name]
    if joint and (joint not in robot.joint_names or parameter.own_spread is None):
        raise InputError(f"'{joint}' is not a joint with a {name} of its own")
    try:
        if not isinstance(entry, dict) or entry.keys() != {"value", "sigma"}:
            raise ValueError
        value, sigma = float(entry["value"]), float(entry["sigma"])
    except (TypeError, ValueError):
        raise InputError(f"{key} needs two numbers, as in {{value: 0.5, sigma: 0.1}}") from None
    if not (parameter.low < value < parameter.high and 0 <= sigma < parameter.high - parameter.low):
        raise InputError(
            f"{key} must lie between {parameter.low} and {parameter.high} {parameter.unit}, with a "
            "sigma from 0 up to that range's width"
        )
    return (joint, name), (value, sigma)
