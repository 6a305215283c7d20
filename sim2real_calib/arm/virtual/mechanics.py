"""The virtual arm's MuJoCo model: links, gears, stops and a table.

Each servo's rotor is a flywheel of its own, tied to its link by a tendon whose slack is the
backlash. The first six degrees of freedom are the links, which the encoders see, and the last six
are the rotors, on which the motors and the gearboxes' friction act.
"""

import mujoco
import numpy as np

from sim2real_calib.arm.so101 import JOINTS, MJCF_PATH, TOOL_TIP_SITE
from sim2real_calib.arm.virtual.hidden import HiddenArm, HiddenJoint

STEP_S = 0.001
"""The period of the firmware's loop, and of the physics."""

BEARING_FRICTION_NM = 0.01
"""The part of a joint's dry friction that acts on the link, and so holds it within its play."""

# MuJoCo's default constraints are soft: friction would creep, and gear teeth would sink in.
_HARD_SOLREF = (2 * STEP_S, 1.0)
_HARD_SOLIMP = (0.9999, 0.9999, 0.001, 0.5, 2.0)

_SHAFT_INERTIA_KGM2 = 1e-4
_MIN_BACKLASH_RAD = 1e-6  # MuJoCo refuses an empty range.

# In the rest pose a real forearm lies on the lift servo, where the published shapes overlap.
_REST_OVERLAP_M = 0.005


def build_model(hidden: HiddenArm) -> mujoco.MjModel:
    """Return the model. It has no actuators, and one sensor of the load on each gearbox."""
    spec = mujoco.MjSpec.from_file(str(MJCF_PATH))
    spec.option.timestep = STEP_S
    spec.option.disableflags |= mujoco.mjtDisableBit.mjDSBL_ISLAND
    for actuator in list(spec.actuators):
        spec.delete(actuator)

    for name in JOINTS:
        link = spec.joint(name)
        link.range = np.array(hidden.stops_model_rad(name))
        link.solref_limit, link.solimp_limit = _HARD_SOLREF, _HARD_SOLIMP
        _set_friction(link, BEARING_FRICTION_NM)
        link.armature, link.damping[0] = _SHAFT_INERTIA_KGM2, 0
        _add_gearbox(spec, name, hidden.joints[name])

    lift_servo = spec.geom("shoulder_servo")
    lift_servo.size[2] -= _REST_OVERLAP_M / 2
    lift_servo.pos[2] += _REST_OVERLAP_M / 2
    spec.worldbody.add_geom(
        name="table",
        type=mujoco.mjtGeom.mjGEOM_PLANE,
        size=(1, 1, 1),
        pos=(0, 0, hidden.table_height_m),
    )
    for geom in spec.geoms:
        geom.solref, geom.friction[0] = (5 * STEP_S, 1.0), 0.3  # Printed plastic is hard and slick.

    tip = spec.site(TOOL_TIP_SITE)
    tip.parent.add_body(name="payload", pos=tip.pos).add_geom(
        size=(0.001, 0.001, 0.001), mass=hidden.payload_kg, contype=0, conaffinity=0
    )
    return spec.compile()


def _add_gearbox(spec: mujoco.MjSpec, name: str, joint: HiddenJoint) -> None:
    inertia_kgm2 = joint.armature_kgm2 - _SHAFT_INERTIA_KGM2
    body = spec.worldbody.add_body(mass=1, inertia=[inertia_kgm2] * 3, ipos=(0, 0, 0))
    body.explicitinertial = True
    rotor = body.add_joint(name=f"{name}_rotor")
    _set_friction(rotor, joint.friction_nm - BEARING_FRICTION_NM)

    play_rad = max(joint.backlash_rad, _MIN_BACKLASH_RAD) / 2
    gears = spec.add_tendon(
        name=name, range=(-play_rad, play_rad), solref_limit=_HARD_SOLREF, solimp_limit=_HARD_SOLIMP
    )
    gears.wrap_joint(name, 1)
    gears.wrap_joint(rotor.name, -1)
    spec.add_sensor(
        type=mujoco.mjtSensor.mjSENS_TENDONLIMITFRC,
        objtype=mujoco.mjtObj.mjOBJ_TENDON,
        objname=name,
    )


def _set_friction(joint: mujoco.MjsJoint, friction_nm: float) -> None:
    joint.frictionloss = friction_nm
    joint.solref_friction, joint.solimp_friction = _HARD_SOLREF, _HARD_SOLIMP
