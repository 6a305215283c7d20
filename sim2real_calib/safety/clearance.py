"""Checks poses and paths in MuJoCo for the arm hitting itself, the table or the keep-in box."""

import itertools
import math

import mujoco
import numpy as np

from sim2real_calib.arm.so101 import JOINTS, MJCF_PATH, TOOL_TIP_SITE
from sim2real_calib.arrays import Floats, Ints
from sim2real_calib.safety.description import ArmDescription, Workspace
from sim2real_calib.safety.statics import OFFSETS_RAD, PITCHING, Statics

# The package's model with the user's tool, table and keep-in box.

_TOOL_RADIUS_M = 0.01
_CLOSED_GRIPPER_RAD = -0.175
_INWARDS = np.array([(1, 0, 0), (-1, 0, 0), (0, 1, 0), (0, -1, 0), (0, 0, -1)])


def build_scene(workspace: Workspace, self_margin_m: float, margin_m: float) -> mujoco.MjModel:
    """Return a model that reports contacts within these distances of itself and of the rest.

    Its first geom is the table, and any walls follow.
    """
    spec = mujoco.MjSpec.from_file(str(MJCF_PATH))
    if length_m := workspace.tool_length_m:
        tip = spec.site(TOOL_TIP_SITE)
        tip.parent.add_geom(
            type=mujoco.mjtGeom.mjGEOM_BOX,
            size=[_TOOL_RADIUS_M, _TOOL_RADIUS_M, length_m / 2],
            pos=tip.pos - [0, 0, length_m / 2],
        )
    for geom in spec.geoms:
        geom.margin = self_margin_m / 2  # MuJoCo adds up those of a pair.
    walls = zip(_INWARDS, workspace.keep_in_m, strict=False)
    for normal, distance_m in [(np.array([0, 0, 1]), workspace.table_height_m), *walls]:
        plane = spec.worldbody.add_geom(
            type=mujoco.mjtGeom.mjGEOM_PLANE,
            size=[0, 0, 1],
            pos=np.abs(normal) * distance_m,
            margin=margin_m,
        )
        mujoco.mju_quatZ2Vec(plane.quat, normal.astype(float))
    spec.add_exclude(bodyname1="world", bodyname2="shoulder")  # It only turns in place.
    return spec.compile()


def to_model_rad(arm: ArmDescription, poses_rad: Floats) -> Floats:
    """Return the model's angles, as far as they are known before a calibration."""
    model_rad = poses_rad * arm.signs
    model_rad[..., 0] -= arm.signs[0] * (arm.workspace.pan_zero_rad or 0)
    model_rad[..., -1] += _CLOSED_GRIPPER_RAD + arm.calibration.half_range_rad[-1]
    return model_rad


RESOLUTION_M = 0.02
"""No part of the arm moves further than this between two poses that are checked."""

# To the arm itself, the table and the box. A plan keeps further off, so the guard lets it pass.
GUARD_MARGINS_M = np.array([0.0, 0.01, 0.01])
PLAN_MARGINS_M = np.array([0.003, 0.02, 0.025])

_SLACK_M = 0.004
_FOLDING = slice(1, 3)
_LEVERS_M = np.array([0.45, 0.42, 0.31, 0.17, 0.05, 0.08])
_PAN_DOUBT_RAD = np.radians(30)
_PAN_STOP_RAD = np.radians(123.25)  # The further one from the model's zero.
_ROLLS_RAD = np.array([0, *(3 * np.pi / 4 * np.arange(8))])
"""The roll's zero is arbitrary, so it differs for each of ``OFFSETS_RAD``."""


def _possible_pans(arm: ArmDescription) -> list[tuple[int, float]]:
    """Return signs and zeros. The zero is the middle of a sweep, which may be short on one side."""
    doubt_rad = max(_PAN_DOUBT_RAD, _PAN_STOP_RAD - arm.calibration.half_range_rad[0])
    count = 1 + 2 * math.ceil(doubt_rad / _PAN_DOUBT_RAD)
    return list(itertools.product((1, -1), np.linspace(-doubt_rad, doubt_rad, count).tolist()))


class Clearance:
    """The arm in its workspace. Paths are rows of goals in the arm's frame."""

    def __init__(self, arm: ArmDescription) -> None:
        workspace = arm.workspace
        self._arm = arm
        self._loads = Statics(arm)
        self._model = build_scene(workspace, PLAN_MARGINS_M[0], PLAN_MARGINS_M.max())
        self._data = mujoco.MjData(self._model)
        planes = self._model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE
        self._kinds = np.where(planes, 2, 0)  # Indexes the margins.
        self._kinds[0] = 1
        pan_matters = workspace.keep_in_m and workspace.pan_zero_rad is None
        self._pans = _possible_pans(arm) if pan_matters else [(1, 0.0)]
        self._levers_m = _LEVERS_M + workspace.tool_length_m * (np.arange(len(JOINTS)) < 4)
        if not workspace.keep_in_m:
            self._levers_m[0] = 0.1  # Only the base is then in pan's way.

    def travel_m(self, change_rad: Floats) -> Floats:
        """Return the furthest that a change of pose can take any part towards an obstacle."""
        return np.asarray(np.abs(change_rad) @ self._levers_m)

    def obstacle(self, path_rad: Floats, margins_m: Floats = GUARD_MARGINS_M) -> str | None:
        """Say what the arm could hit on this path, sagging as it will, whatever its offsets."""
        goals_rad = self._evenly(path_rad)
        poses_rad = to_model_rad(self._arm, goals_rad + self._loads.sag_rad(goals_rad))
        poses_rad[..., PITCHING] += OFFSETS_RAD[:, np.newaxis]
        poses_rad[..., JOINTS.index("wrist_roll")] += _ROLLS_RAD[:, np.newaxis]
        for sign, zero_rad in self._pans:
            turned_rad = poses_rad.reshape(-1, len(JOINTS)).copy()
            turned_rad[:, 0] = sign * turned_rad[:, 0] + zero_rad
            if obstacle := self._first_obstacle(turned_rad, margins_m):
                return obstacle
        return None

    def obstacle_from_contact(self, path_rad: Floats) -> str | None:
        """Say what the arm would press into further than it does at the path's start.

        At rest it touches itself, its stops and perhaps the table, so no margin is to be had.
        """
        poses_rad = to_model_rad(self._arm, self._evenly(path_rad))
        # A reading beyond the stop that the joint rests on is an offset, not a deeper fold.
        folded_rad = poses_rad[0, _FOLDING]
        poses_rad[:, _FOLDING] += folded_rad.clip(*self._model.jnt_range[_FOLDING].T) - folded_rad
        poses_rad[:, _FOLDING] = poses_rad[:, _FOLDING].clip(*self._model.jnt_range[_FOLDING].T)
        at_start_m = np.zeros_like(GUARD_MARGINS_M)
        self._collide(poses_rad[0])
        np.minimum.at(at_start_m, self._contact_kinds(), self._data.contact.dist)
        return self._first_obstacle(poses_rad, at_start_m - _SLACK_M)

    def wall(self, path_rad: Floats) -> str | None:
        """Like ``obstacle``, but for the keep-in box alone."""
        return self.obstacle(path_rad, np.array([-np.inf, -np.inf, GUARD_MARGINS_M[2]]))

    def _evenly(self, path_rad: Floats) -> Floats:
        """Return poses at even distances along the path, however fast or slowly it is sampled."""
        if len(path_rad) == 1:
            return path_rad
        along_m = np.concatenate([[0], np.cumsum(self.travel_m(np.diff(path_rad, axis=0)))])
        samples_m = np.linspace(0, along_m[-1], int(along_m[-1] / RESOLUTION_M) + 2)
        return np.column_stack([np.interp(samples_m, along_m, angle) for angle in path_rad.T])

    def _first_obstacle(self, poses_rad: Floats, least_m: Floats) -> str | None:
        for pose_rad in poses_rad:
            if not self._collide(pose_rad):
                continue
            kinds = self._contact_kinds()
            for contact in np.flatnonzero(self._data.contact.dist < least_m[kinds]):
                bodies = self._model.geom_bodyid[self._data.contact.geom[contact]]
                first, second = (self._model.body(body).name for body in bodies)
                what = (f"hit the {first}", "hit the table", "leave the keep-in box")
                return f"the {second} could {what[kinds[contact]]}".replace(
                    "moving_jaw_so101_v1", "jaw"
                )
        return None

    def _collide(self, pose_rad: Floats) -> int:
        self._data.qpos = pose_rad
        mujoco.mj_kinematics(self._model, self._data)
        mujoco.mj_collision(self._model, self._data)
        return int(self._data.ncon)

    def _contact_kinds(self) -> Ints:
        # MuJoCo orders a pair by shape, which puts a plane first.
        return np.asarray(self._kinds[self._data.contact.geom1])
