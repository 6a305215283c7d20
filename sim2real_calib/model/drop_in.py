"""The drop-in model: the base MJCF, with as much of the servo as plain MuJoCo can express.

MJCF has no acceleration profile. A limit on how fast the torque builds imitates its start, and
quadratic damping its braking, whose lag also grows with the square of the speed.
"""

import math
from collections.abc import Mapping

import mujoco
import numpy as np

from sim2real_calib.arrays import Floats
from sim2real_calib.estimation.parameters import Values
from sim2real_calib.model.base import BaseModel
from sim2real_calib.model.calibration import Calibration
from sim2real_calib.model.priors import MOTOR_LAG_S

# Derived: MuJoCo reaches this share of a rate limit at a step of 4 ms, and more at shorter ones.
# Too much does little harm, while a joint with too little loses fast motion altogether.
_RATE_SHARE = -math.expm1(-0.004 / MOTOR_LAG_S) * MOTOR_LAG_S / 0.004
_SHORTEST_STEP_S = 0.0005  # The model works at timesteps down to this.

# MuJoCo's codes for a motor's input and for the interpolation of its delay.
_POSITION_INPUT = 1
_LINEAR = 1


def build_spec(base: BaseModel, drop_in: Calibration, limits_rad: Floats) -> mujoco.MjSpec:
    """Return the base model with the drop-in's values, and these joint limits in its own frame."""
    spec, values = base.spec.copy(), drop_in.values | {"goal_bias": drop_in.goal_bias_rad}
    _add_payload(spec, base, values.pop("payload").item())
    for index, (joint, actuator) in enumerate(zip(spec.joints, spec.actuators, strict=True)):
        own = {key: float(value[index]) for key, value in values.items()}
        joint.damping = own["damping"], own["drag"], 0
        # The real arm has no springs, and no limit on its force but the servo's.
        joint.stiffness, joint.actfrclimited = (0, 0, 0), mujoco.mjtLimited.mjLIMITED_FALSE
        joint.armature, joint.frictionloss = own["armature"], own["friction"]
        # By default MuJoCo's friction creeps. It raises the time constant to two steps itself.
        joint.solimp_friction[:2] = 0.9999
        joint.solref_friction = 2 * _SHORTEST_STEP_S, 1
        _set_motor(actuator, own)
        actuator.inheritrange = 0
    set_limits(spec, base, limits_rad, values)
    for body in spec.joints[0].parent.parent.find_all("body"):
        body.gravcomp = 0
    for key in spec.keys:
        key.act = []
    return spec


def set_limits(spec: mujoco.MjSpec, base: BaseModel, limits_rad: Floats, values: Values) -> None:
    """Limit the joints, and the commands that set their goals, wherever the base model does."""
    for index, (joint, actuator) in enumerate(zip(spec.joints, spec.actuators, strict=True)):
        ends_rad = limits_rad[index]
        if base.model.jnt_limited[index]:
            joint.range = np.degrees(ends_rad) if joint.compiler.degree else ends_rad
        if base.model.actuator_ctrllimited[index]:
            bias_rad, scale = values["goal_bias"][index], values["goal_scale"][index]
            actuator.ctrlrange = (ends_rad - bias_rad) / scale


def _set_motor(actuator: mujoco.MjsActuator, own: Mapping[str, float]) -> None:
    """With a motor constant of 1, amperes are newton metres, and all its damping is back-EMF."""
    scale = own["goal_scale"]  # A gear gives the goal this scale, and the gains make up for it.
    damping, limit_nm = own["motor_damping"] * scale**2, own["torque_limit"] * scale
    actuator.gainprm[:] = actuator.biasprm[:] = actuator.dynprm[:] = 0
    actuator.set_to_dcmotor(
        motorconst=(1, 1),
        resistance=1 / damping,
        saturation=(limit_nm, 0, own["torque_rate"] * scale / _RATE_SHARE),
        inductance=(0, MOTOR_LAG_S),
        # Cogging without poles is a constant torque, which shifts the goal.
        cogging=(own["stiffness"] * own["goal_bias"] * scale, 0, math.pi / 2),
        controller=(own["stiffness"] * scale**2, 0, damping, 0, 0, limit_nm / damping),
        ctrlspec=_POSITION_INPUT,
    )
    actuator.gear[0], actuator.armature, actuator.damping = 1 / scale, 0, (0, 0, 0)
    actuator.delay, actuator.interp = own["delay"], _LINEAR
    actuator.nsample = math.ceil(own["delay"] / _SHORTEST_STEP_S) + 2


def _add_payload(spec: mujoco.MjSpec, base: BaseModel, payload_kg: float) -> None:
    """Merge a point mass at the tool tip into the tool's body. Less than none lightens it."""
    old, body = base.model.body(base.tool_body), spec.joints[base.robot.tool_joint].parent
    frame = np.empty(9)
    mujoco.mju_quat2Mat(frame, old.iquat)
    inertia = frame.reshape(3, 3) * old.inertia @ frame.reshape(3, 3).T
    lever_m, mass_kg = base.tip_in_tool_m - old.ipos, old.mass.item() + payload_kg
    reduced_kg = max(payload_kg, 0) * old.mass.item() / mass_kg
    inertia += reduced_kg * (lever_m @ lever_m * np.eye(3) - np.outer(lever_m, lever_m))
    body.mass, body.ipos = mass_kg, old.ipos + lever_m * payload_kg / mass_kg
    body.explicitinertial, body.inertia, body.iquat = True, (0, 0, 0), (1, 0, 0, 0)
    body.fullinertia = inertia[[0, 1, 2, 0, 0, 1], [0, 1, 2, 1, 2, 2]]
