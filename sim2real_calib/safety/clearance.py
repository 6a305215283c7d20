"""Checks paths in MuJoCo for the arm hitting itself or the table."""

import itertools

import mujoco
import numpy as np

from sim2real_calib.arm.so101 import JOINTS, MJCF_PATH
from sim2real_calib.arrays import Bools, Floats
from sim2real_calib.safety.description import ArmDescription

OFFSET_MARGIN_RAD = np.radians(15)
"""How far the zeros of lift, elbow and wrist may lie from the model's, not being known yet."""

_MARGINS_M = np.array([0.003, 0.02])  # To the arm itself, and to the table.
_SLACK_M = 0.004
_RESOLUTION_RAD = 0.05
_FOLDING = [JOINTS.index(joint) for joint in ("shoulder_lift", "elbow_flex")]
_GRIPPER = JOINTS.index("gripper")

# Every extreme of those three offsets. The roll's zero is arbitrary, so it differs in each.
_OFFSETS_RAD = np.array(
    [
        [0, *(OFFSET_MARGIN_RAD * np.array(corner)), 3 * turn * np.pi / 4, 0]
        for turn, corner in enumerate(itertools.product((-1, 1), repeat=3))
    ]
)


class Clearance:
    """The package's model on the user's table. Paths are rows of angles in the arm's frame."""

    def __init__(self, arm: ArmDescription) -> None:
        spec = mujoco.MjSpec.from_file(str(MJCF_PATH))
        for geom in spec.geoms:
            geom.margin = _MARGINS_M[0]
        spec.worldbody.add_geom(
            name="table",
            type=mujoco.mjtGeom.mjGEOM_PLANE,
            size=[0, 0, 1],
            pos=[0, 0, arm.table_height_m],
            margin=_MARGINS_M[1],
        )
        spec.add_exclude(bodyname1="world", bodyname2="shoulder")  # It only turns in place.
        self._model = spec.compile()
        self._data = mujoco.MjData(self._model)
        self._table = self._model.geom("table").id
        self._signs = arm.signs
        self._zero_rad = np.zeros(len(JOINTS))
        closed_rad = self._model.jnt_range[_GRIPPER, 0]
        self._zero_rad[_GRIPPER] = closed_rad + arm.calibration.half_range_rad[_GRIPPER]

    def obstacle(self, path_rad: Floats) -> str | None:
        """Say what the arm could hit on this path, whatever its offsets within the margin."""
        poses_rad = self._model_poses(path_rad)
        for offset_rad in (np.zeros(len(JOINTS)), *_OFFSETS_RAD):
            if obstacle := self._first_obstacle(poses_rad + offset_rad, _MARGINS_M):
                return obstacle
        return None

    def obstacle_leaving_rest(self, path_rad: Floats) -> str | None:
        """Say what the arm would press into further than it does at the path's start.

        At rest it touches itself, its stops and perhaps the table, so no margin is to be had.
        """
        poses_rad = self._model_poses(path_rad)
        # A reading beyond the stop that the joint rests on is an offset, not a deeper fold.
        poses_rad[:, _FOLDING] = poses_rad[:, _FOLDING].clip(*self._model.jnt_range[_FOLDING].T)
        at_rest_m = np.zeros_like(_MARGINS_M)
        distances_m, on_table = self._contacts(poses_rad[0])
        np.minimum.at(at_rest_m, on_table.astype(int), distances_m)
        return self._first_obstacle(poses_rad, at_rest_m - _SLACK_M)

    def _model_poses(self, path_rad: Floats) -> Floats:
        """Return poses at even distances along the path, however fast or slowly it is sampled."""
        steps_rad = np.abs(np.diff(path_rad, axis=0)).max(axis=1)
        along_rad = np.concatenate([[0], np.cumsum(steps_rad)])
        samples_rad = np.linspace(0, along_rad[-1], int(along_rad[-1] / _RESOLUTION_RAD) + 2)
        poses_rad = np.column_stack([np.interp(samples_rad, along_rad, a) for a in path_rad.T])
        return np.asarray(poses_rad * self._signs + self._zero_rad)

    def _first_obstacle(self, poses_rad: Floats, least_m: Floats) -> str | None:
        for pose_rad in poses_rad:
            distances_m, on_table = self._contacts(pose_rad)
            for contact in np.flatnonzero(distances_m < least_m[on_table.astype(int)]):
                bodies = self._model.geom_bodyid[self._data.contact.geom[contact]]
                first, second = (self._model.body(body).name for body in bodies)
                return f"the {second} could hit the {'table' if on_table[contact] else first}"
        return None

    def _contacts(self, pose_rad: Floats) -> tuple[Floats, Bools]:
        """Return the distance of each near contact, and whether it is with the table."""
        self._data.qpos[:] = pose_rad
        mujoco.mj_kinematics(self._model, self._data)
        mujoco.mj_collision(self._model, self._data)
        contact = self._data.contact
        # MuJoCo orders a pair by shape, which puts a plane first.
        return contact.dist, contact.geom1 == self._table
