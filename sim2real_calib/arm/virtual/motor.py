"""The DC motor, and what the hidden values amount to in the units of a MuJoCo model."""

from dataclasses import dataclass

from sim2real_calib.arm.sts3215 import RAD_PER_TICK
from sim2real_calib.arm.virtual.hidden import HiddenArm

# Facts of the servo as LeRobot configures it. Duty is in ‰.
MAX_DUTY = 970  # The H-bridge needs the rest of each period.
D_WINDOW_MS = 20
STARTUP_DUTY = 16
GRIPPER_DUTY_LIMIT = 500


@dataclass(frozen=True)
class Winding:
    """A servo variant, seen from the output shaft. The torque constant is also the back-EMF's."""

    torque_nm_a: float
    resistance_ohm: float
    max_supply_v: float


_WINDING_7V4 = Winding(1.2, 2.6, 8.0)  # Published pendulum fits give 1.18 to 1.21 and 2.5 to 2.7.
_WINDING_12V = Winding(2.2, 5.0, 14.0)  # Gives the 13 to 14 N·m/rad of a real arm's logs.


def winding(hidden: HiddenArm) -> Winding:
    return _WINDING_7V4 if hidden.supply_v <= _WINDING_7V4.max_supply_v else _WINDING_12V


@dataclass(frozen=True)
class JointTruth:
    """One joint's true values in SI units, to set beside those that a fit recovers.

    A plain position actuator has no counterpart for the last four, nor for the acceleration
    profile, so its best fit absorbs them into its delay, damping and friction.
    """

    offset_rad: float  # Model angle = sign × reported angle + offset.
    sign: int
    delay_s: float  # Transport delay alone, without the profile's lag.
    stiffness_nm_rad: float  # The P term.
    damping_nms_rad: float  # Back-EMF plus mechanical damping.
    friction_nm: float  # Dry friction without load.
    armature_kgm2: float  # The inertia of rotor and gears.
    torque_limit_nm: float  # Stall torque at the duty limit.
    backlash_rad: float  # The whole play.
    load_friction: float  # Further dry friction, as a share of the load.
    derivative_nms_rad: float  # The D term, which acts on the rate of the tracking error.
    startup_nm: float  # The constant push that the firmware adds to any error.


def truth(hidden: HiddenArm) -> dict[str, JointTruth]:
    """Return each joint's true values. The payload is ``hidden.payload_kg``."""
    motor, joints = winding(hidden), {}
    for name, joint in hidden.joints.items():
        nm_per_volt = motor.torque_nm_a * joint.strength / motor.resistance_ohm
        nm_per_duty = nm_per_volt * hidden.supply_v / 1000
        joints[name] = JointTruth(
            offset_rad=joint.offset_rad,
            sign=joint.sign,
            delay_s=round(joint.delay_s, 3),
            stiffness_nm_rad=nm_per_duty * hidden.p_gain / 4 / RAD_PER_TICK,
            damping_nms_rad=nm_per_volt * motor.torque_nm_a + joint.viscous_nms_rad,
            friction_nm=joint.friction_nm,
            armature_kgm2=joint.armature_kgm2,
            torque_limit_nm=nm_per_duty * (GRIPPER_DUTY_LIMIT if name == "gripper" else MAX_DUTY),
            backlash_rad=joint.backlash_rad,
            load_friction=joint.load_friction,
            derivative_nms_rad=nm_per_duty * hidden.d_gain / 8 * D_WINDOW_MS / 1000 / RAD_PER_TICK,
            startup_nm=nm_per_duty * STARTUP_DUTY,
        )
    return joints
