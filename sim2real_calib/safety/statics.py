"""What gravity and friction can ask of an arm that is not calibrated yet, and what it can give."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

import mujoco
import numpy as np
from numpy.typing import NDArray

from sim2real_calib.arm.so101 import SO101
from sim2real_calib.arrays import Floats
from sim2real_calib.safety.description import ArmDescription


@dataclass(frozen=True)
class StaticsConfig:
    """Bounds on an uncalibrated arm. Tuned by judgement, unless marked."""

    offset_rad: float = np.radians(15)  # How far a gravity-loaded joint's zero may be off.
    undeclared_kg: float = 0.1  # A camera, say.
    # Physical: these bound the measurements of the STS3215 that docs/safety.md lists.
    stall_nm_per_v: float = 0.44
    weakest_share: float = 0.8  # Of that torque.
    usual_friction_nm: float = 0.15
    most_friction_nm: float = 0.4
    load_friction: float = 1 / 3
    least_explained_nm: float = 0.5  # Tuned on arm_a/touching: 0.6 misses one table strike.
    sinking_rad: float = 0.03  # A relieved joint that sinks this far bears a load,
    carrying_share: float = 0.5  # and lifts it with this share of the overload duty.


STATICS = StaticsConfig()

_LOADED = SO101.gravity_loaded
_GRAVITY_M_S2 = 9.81

OFFSET_CASES_RAD = STATICS.offset_rad * np.array([(0, 0, 0), *itertools.product((-1, 1), repeat=3)])
"""The offsets of lift, elbow and wrist that are allowed for: none, and every extreme."""


class Statics:
    """An arm's static loads. Poses are in the arm's frame, with the joints on their last axis."""

    def __init__(self, arm: ArmDescription) -> None:
        self._servos, self._signs = arm.servos, arm.signs
        self._stall_nm = STATICS.stall_nm_per_v * arm.supply_v
        # The largest error with which a joint can hold a load, and not be let go for overload.
        carrying_duty = STATICS.carrying_share * arm.servos.overload_duty
        self.carrying_error_rad = carrying_duty / arm.servos.duty_per_rad
        moments_kgm, links_m = _planar_links()
        self._links_m = links_m + np.array([0, 0, arm.workspace.tool_length_m])
        self._moments_kgm = moments_kgm + arm.workspace.payload_kg * self._links_m

    def gravity_nm(self, poses_rad: Floats, extra_kg: float = 0.0) -> Floats:
        """Return gravity's pull on each joint, with a first axis for ``OFFSET_CASES_RAD``."""
        offsets_rad = OFFSET_CASES_RAD.reshape(-1, *[1] * (poses_rad.ndim - 1), len(_LOADED))
        # The loaded joints turn in one plane, so their angles add up outwards, and torques inwards.
        pitches_rad = ((poses_rad * self._signs)[..., _LOADED] + offsets_rad).cumsum(axis=-1)
        moments_kgm = self._moments_kgm + extra_kg * self._links_m
        levers_kgm = (moments_kgm * np.exp(-1j * pitches_rad)).real
        torques_nm = np.zeros((len(OFFSET_CASES_RAD), *poses_rad.shape))
        torques_nm[..., _LOADED] = _GRAVITY_M_S2 * levers_kgm[..., ::-1].cumsum(axis=-1)[..., ::-1]
        return torques_nm * self._signs

    def sag_rad(self, poses_rad: Floats) -> Floats:
        """Return how far from its goals the arm hangs, for each of ``OFFSET_CASES_RAD``."""
        return np.asarray(self.gravity_nm(poses_rad) / (self._stall_nm * self._servos.duty_per_rad))

    def lifting_share(self, poses_rad: Floats) -> Floats:
        """Return the share of its overload duty that a weak servo needs to lift the arm here."""
        load_nm = np.abs(self.gravity_nm(poses_rad)).max(axis=0)
        needed_nm = (1 + STATICS.load_friction) * load_nm + STATICS.usual_friction_nm
        most_nm = STATICS.weakest_share * self._stall_nm * self._servos.overload_duty
        return np.asarray(needed_nm / most_nm)

    def explained_duty(self, pose_rad: Floats) -> tuple[Floats, Floats]:
        """Return the least and the most drive that slow, free motion can take in this pose.

        The range is lopsided: little drive is needed to move the way that gravity pulls. It does
        not count on that help, though, which a spring, a cable or a lighter build takes away.
        """
        extras_kg, least_nm = (0, STATICS.undeclared_kg), STATICS.least_explained_nm
        held_nm = -np.concatenate([self.gravity_nm(pose_rad, kg) for kg in extras_kg])
        friction_nm = STATICS.most_friction_nm + STATICS.load_friction * np.abs(held_nm)
        stall_nm = STATICS.weakest_share * self._stall_nm
        return (
            np.minimum((held_nm - friction_nm).min(axis=0), -least_nm) / stall_nm,
            np.maximum((held_nm + friction_nm).max(axis=0), least_nm) / stall_nm,
        )


class Relief:
    """Stops blocked joints from pushing, without dropping what they carry."""

    def __init__(self, statics: Statics) -> None:
        self.joints: set[int] = set()  # Those that have been relieved.
        self._statics = statics
        self._lifted_at_rad: dict[int, tuple[float, float]] = {}  # The position and the goal.

    def relieve(self, joints: Iterable[int], goal_rad: Floats, position_rad: Floats) -> Floats:
        """Return goals that leave these joints only the error which the arm's own weight needs."""
        sag_rad, goal_rad = self._statics.sag_rad(position_rad)[0], goal_rad.copy()
        for index in joints:
            self.joints.add(index)
            if (position_rad[index] - goal_rad[index]) * sag_rad[index] > 0:
                self._lifted_at_rad[index] = position_rad[index], goal_rad[index]
            goal_rad[index] = position_rad[index] - sag_rad[index]
        return goal_rad

    def catch(self, goal_rad: Floats, position_rad: Floats) -> Floats:
        """Return goals that lift again where a relieved joint sinks, since it bore a load."""
        goal_rad, most_rad = goal_rad.copy(), self._statics.carrying_error_rad
        for index, (stood_rad, before_rad) in list(self._lifted_at_rad.items()):
            sunk_rad = (stood_rad - position_rad[index]) * np.sign(before_rad - stood_rad)
            if sunk_rad > STATICS.sinking_rad:
                del self._lifted_at_rad[index]
                error_rad = np.clip(before_rad - position_rad, -most_rad, most_rad)[index]
                goal_rad[index] = position_rad[index] + error_rad
        return goal_rad


@cache
def _planar_links() -> tuple[NDArray[np.complex128], NDArray[np.complex128]]:
    """Return each loaded link's moment of mass and its span, as x + iz in the zero pose.

    A link's moment counts everything beyond it as hanging from its end.
    """
    model = mujoco.MjModel.from_xml_path(str(SO101.mjcf_path))
    data = mujoco.MjData(model)
    mujoco.mj_forward(model, data)
    plane = np.array([1, 0, 1j])
    bodies = model.jnt_bodyid[_LOADED]
    points_m = np.vstack([data.xanchor[_LOADED], data.site(SO101.tool_tip_site).xpos]) @ plane
    beyond_kgm = model.body_subtreemass[bodies] * (data.subtree_com[bodies] @ plane - points_m[:-1])
    return -np.diff(beyond_kgm, append=0), np.diff(points_m)
