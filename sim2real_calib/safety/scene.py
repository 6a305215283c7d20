"""The package's model with the user's tool, table and keep-in box."""

import mujoco
import numpy as np

from sim2real_calib.arm.so101 import MJCF_PATH, TOOL_TIP_SITE
from sim2real_calib.arrays import Floats
from sim2real_calib.safety.description import ArmDescription
from sim2real_calib.safety.workspace import Workspace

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
