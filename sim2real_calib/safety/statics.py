"""Ends a joint's pushing without dropping what it carries."""

import itertools
from collections.abc import Iterable
from functools import cache

import mujoco
import numpy as np
from numpy.typing import NDArray

from sim2real_calib.arm.so101 import JOINTS, MJCF_PATH, TOOL_TIP_SITE
from sim2real_calib.arm.sts3215 import RAD_PER_TICK
from sim2real_calib.arrays import Floats
from sim2real_calib.safety.description import ArmDescription

# What gravity and friction can ask of an arm that is not calibrated yet, and what it can give.
#
# The figures bound published measurements of the STS3215; docs/safety.md gives their origin.

PITCHING = slice(1, 4)
"""Lift, elbow and wrist, which move in one plane and carry the weight."""

OFFSETS_RAD = np.radians(15) * np.array([(0, 0, 0), *itertools.product((-1, 1), repeat=3)])
"""How far their zeros may lie from the model's: not at all, and at every extreme."""

_GRAVITY_M_S2 = 9.81
_NM_PER_VOLT = 0.44
_WEAKEST = 0.8  # Of the usual motor's torque.
_USUAL_FRICTION_NM = 0.15
_MOST_FRICTION_NM = 0.4
_LOAD_FRICTION = 1 / 3
_ALWAYS_EXPLAINED_NM = 0.5  # At 0.6, one of a real arm's table strikes goes unnoticed.
_UNDECLARED_KG = np.array([0, 0.1])  # A camera, say.


class Statics:
    """Statics. Poses are in the arm's frame, with the joints on their last axis.

    Attributes:
        duty_per_rad: The drive with which each servo answers an error.
        overload_duty: The drive at which each servo gives up, or can give no more.
    """

    def __init__(self, arm: ArmDescription) -> None:
        registers = [arm.registers[joint] for joint in JOINTS]
        self.duty_per_rad = np.array([r["P_Coefficient"] for r in registers]) / 4000 / RAD_PER_TICK
        self.overload_duty = np.array(
            [min(r["Overload_Torque"] / 100 or 1, r["Torque_Limit"] / 1000) for r in registers]
        )
        self._signs = arm.signs
        self._stall_nm = _NM_PER_VOLT * arm.supply_v
        moments_kgm, links_m = _planar_links()
        self._links_m = links_m + np.array([0, 0, arm.workspace.tool_length_m])
        self._moments_kgm = moments_kgm + arm.workspace.payload_kg * self._links_m

    def gravity_nm(self, poses_rad: Floats, extra_kg: float = 0.0) -> Floats:
        """Return gravity's pull on each joint, with a new first axis for ``OFFSETS_RAD``."""
        offsets_rad = OFFSETS_RAD.reshape(-1, *[1] * (poses_rad.ndim - 1), 3)
        pitches_rad = ((poses_rad * self._signs)[..., PITCHING] + offsets_rad).cumsum(axis=-1)
        moments_kgm = self._moments_kgm + extra_kg * self._links_m
        levers_kgm = (moments_kgm * np.exp(-1j * pitches_rad)).real
        torques_nm = np.zeros((len(OFFSETS_RAD), *poses_rad.shape))
        torques_nm[..., PITCHING] = _GRAVITY_M_S2 * levers_kgm[..., ::-1].cumsum(axis=-1)[..., ::-1]
        return torques_nm * self._signs

    def sag_rad(self, poses_rad: Floats) -> Floats:
        """Return how far from its goals the arm hangs, for each of ``OFFSETS_RAD``."""
        return np.asarray(self.gravity_nm(poses_rad) / (self._stall_nm * self.duty_per_rad))

    def lifting_share(self, poses_rad: Floats) -> Floats:
        """Return the share of its overload duty that a weak servo needs to lift the arm here."""
        load_nm = np.abs(self.gravity_nm(poses_rad)).max(axis=0)
        needed_nm = (1 + _LOAD_FRICTION) * load_nm + _USUAL_FRICTION_NM
        return np.asarray(needed_nm / (_WEAKEST * self._stall_nm * self.overload_duty))

    def explained_duty(self, pose_rad: Floats) -> tuple[Floats, Floats]:
        """Return the least and the most drive that slow, free motion can take in this pose.

        The range is lopsided: little drive is needed to move the way that gravity pulls. It does
        not count on that help, though, which a spring, a cable or a lighter build takes away.
        """
        held_nm = -np.concatenate([self.gravity_nm(pose_rad, kg) for kg in _UNDECLARED_KG])
        friction_nm = _MOST_FRICTION_NM + _LOAD_FRICTION * np.abs(held_nm)
        stall_nm = _WEAKEST * self._stall_nm
        return (
            np.minimum((held_nm - friction_nm).min(axis=0), -_ALWAYS_EXPLAINED_NM) / stall_nm,
            np.maximum((held_nm + friction_nm).max(axis=0), _ALWAYS_EXPLAINED_NM) / stall_nm,
        )


@cache
def _planar_links() -> tuple[NDArray[np.complex128], NDArray[np.complex128]]:
    """Return each pitching link's moment of mass and its span, as x + iz in the zero pose.

    A link's moment counts everything beyond it as hanging from its end.
    """
    model = mujoco.MjModel.from_xml_path(str(MJCF_PATH))
    data = mujoco.MjData(model)
    mujoco.mj_forward(model, data)
    plane = np.array([1, 0, 1j])
    bodies = model.jnt_bodyid[PITCHING]
    points_m = np.vstack([data.xanchor[PITCHING], data.site(TOOL_TIP_SITE).xpos]) @ plane
    beyond_kgm = model.body_subtreemass[bodies] * (data.subtree_com[bodies] @ plane - points_m[:-1])
    return -np.diff(beyond_kgm, append=0), np.diff(points_m)


_SINKING_RAD = 0.03
_CARRYING_SHARE = 0.5  # Of the overload duty. Nearer to it, the firmware soon lets go of the joint.


class Relief:
    """Moves the goals of blocked joints. The others keep theirs: the error carries their weight.

    Attributes:
        joints: Those that have been relieved.
    """

    def __init__(self, loads: Statics) -> None:
        self.joints: set[int] = set()
        self._loads = loads
        self._lifted_at_rad: dict[int, tuple[float, float]] = {}  # The position and the goal.

    def relieve(self, joints: Iterable[int], goal_rad: Floats, position_rad: Floats) -> Floats:
        """Return goals that leave these joints only the error which the arm's own weight needs."""
        sag_rad, goal_rad = self._loads.sag_rad(position_rad)[0], goal_rad.copy()
        for index in joints:
            self.joints.add(index)
            if (position_rad[index] - goal_rad[index]) * sag_rad[index] > 0:
                self._lifted_at_rad[index] = position_rad[index], goal_rad[index]
            goal_rad[index] = position_rad[index] - sag_rad[index]
        return goal_rad

    def catch(self, goal_rad: Floats, position_rad: Floats) -> Floats:
        """Return goals that lift again where a relieved joint sinks, since it bore a load."""
        goal_rad = goal_rad.copy()
        most_rad = _CARRYING_SHARE * self._loads.overload_duty / self._loads.duty_per_rad
        for index, (stood_rad, before_rad) in list(self._lifted_at_rad.items()):
            if (stood_rad - position_rad[index]) * np.sign(before_rad - stood_rad) > _SINKING_RAD:
                del self._lifted_at_rad[index]
                error_rad = np.clip(before_rad - position_rad, -most_rad, most_rad)[index]
                goal_rad[index] = position_rad[index] + error_rad
        return goal_rad
