"""The poses of ``align`` in words, and as a page of drawings made from the model's boxes."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import mujoco
import numpy as np

from sim2real_calib.arm.so101 import MJCF_PATH
from sim2real_calib.arrays import Floats
from sim2real_calib.fit.alignment import POSES_RAD
from sim2real_calib.results.report import render

INSTRUCTIONS = (
    "Face the arm straight ahead, with the upper arm vertical and the forearm and gripper level. "
    "Roll the moving jaw to the top, and shut the gripper.",
    "Swing the arm a quarter turn to the left, and then point all of it straight up. "
    "Roll the moving jaw to the front, and open the gripper wide.",
    "Swing the arm to face right, a quarter turn from straight ahead. Lay the upper arm back until "
    "it is level, with the forearm vertical and the gripper level, pointing right. "
    "Roll the moving jaw to the front, and shut the gripper.",
)
"""One for each of ``POSES_RAD``. Left and right are as seen from behind the base."""

# The drawing, in the model's world frame.
_OPEN_RAD = 1.3  # The gripper's angle, where a pose leaves it open.
_JAW_BODY = "moving_jaw_so101_v1"
_JAW_RGB = (0.15, 0.5, 0.95)
_LIGHT = np.array([-0.35, -0.5, 0.8])
_TABLE_M = np.array([[-0.08, -0.12, 0], [0.26, -0.12, 0], [0.26, 0.12, 0], [-0.08, 0.12, 0]])
_HALF_ARROW_M = np.array([[0.11, 0.012, 0], [0.19, 0.012, 0], [0.19, 0.04, 0], [0.245, 0, 0]])
_ARROW_M = np.vstack([_HALF_ARROW_M, _HALF_ARROW_M[::-1] * (1, -1, 1)])
_CENTRE_M = np.array([0.13, 0, 0.24])


class _Face(NamedTuple):
    corners_m: Floats
    normal: Floats
    box_centre_m: Floats
    colour: str


def render_poses() -> str:
    """Return one page that opens offline, with three views of each pose."""
    model = mujoco.MjModel.from_xml_path(str(MJCF_PATH))
    poses = []
    for pose_rad, instruction in zip(POSES_RAD, INSTRUCTIONS, strict=True):
        faces = list(_faces(model, np.nan_to_num(pose_rad, nan=_OPEN_RAD)))
        side = ("From behind", 0, 0) if pose_rad[0] else ("From the right", 90, 0)
        cameras = (("From behind and to the right", 45, 25), side, ("From above", 0, 90))
        poses.append((instruction, [_view(faces, *camera) for camera in cameras]))
    return render("poses.html", {"poses": poses})


def _faces(model: mujoco.MjModel, pose_rad: Floats) -> Iterator[_Face]:
    data = mujoco.MjData(model)
    data.qpos = pose_rad
    mujoco.mj_kinematics(model, data)
    square = np.array([[1, -1, -1], [1, 1, -1], [1, 1, 1], [1, -1, 1]])
    for geom, axis, side in itertools.product(range(model.ngeom), range(3), (-1, 1)):
        rotation, centre_m = data.geom_xmat[geom].reshape(3, 3), data.geom_xpos[geom]
        corners_m = side * np.roll(square, axis, axis=1) * model.geom_size[geom] @ rotation.T
        normal = side * rotation[:, axis]
        is_jaw = model.geom_bodyid[geom] == model.body(_JAW_BODY).id
        rgb = np.multiply(
            _JAW_RGB if is_jaw else model.geom_rgba[geom, :3], 210 + 55 * normal @ _LIGHT
        )
        yield _Face(corners_m + centre_m, normal, centre_m, "#" + bytes(map(int, rgb)).hex())


def _view(
    faces: list[_Face], title: str, azimuth_deg: float, elevation_deg: float
) -> dict[str, object]:
    """Project without perspective, so that what is square looks square. Units are millimetres."""
    azimuth, elevation = math.radians(azimuth_deg), math.radians(elevation_deg)
    right = np.array([math.sin(azimuth), -math.cos(azimuth), 0])
    ahead = math.cos(elevation) * np.cross((0, 0, 1), right) - (0, 0, math.sin(elevation))
    to_page = 1000 * np.array([right, np.cross(ahead, right)]).T

    def points(corners_m: Floats) -> str:
        return " ".join(f"{x:.1f},{y:.1f}" for x, y in (corners_m - _CENTRE_M) @ to_page)

    seen = [face for face in faces if face.normal @ ahead < -1e-3]
    seen.sort(key=lambda face: -face.box_centre_m @ ahead)
    return {
        "title": title,
        "table": points(_TABLE_M),
        "arrow": points(_ARROW_M),
        "faces": [(points(face.corners_m), face.colour) for face in seen],
    }
