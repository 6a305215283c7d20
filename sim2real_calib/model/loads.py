"""The links' rigid-body dynamics along a measured path, from MuJoCo.

A servo keeps its joint within a few degrees of where the real one went, so inertia and load hardly
depend on the servo's parameters. Computing them once takes MuJoCo out of the search's inner loop.
"""

from dataclasses import dataclass

import mujoco
import numpy as np
from mujoco.batch import Batch

from sim2real_calib.arm.robot import JointFrames
from sim2real_calib.arrays import Floats
from sim2real_calib.model.base import BaseModel

_BLOCK_POSES = 2000  # MuJoCo's arrays take 4 kB for each pose, so long paths are done in blocks.
_NEIGHBOURS = 2  # An acceleration looks this far to either side.


@dataclass(frozen=True)
class Mounting(JointFrames):
    """How the arm differs from the base model: signs, offsets and a mass at the tool tip."""

    payload_kg: float


@dataclass(frozen=True)
class Loads:
    """Arrays in the arm's frame, with a row for each pose.

    Attributes:
        inertia_kgm2: The links' mass matrix, without armature.
        torque_nm: Gravity, centrifugal and Coriolis torque on each joint.
        slopes: How that changes with each joint's offset and, last, with the payload.
    """

    inertia_kgm2: Floats
    torque_nm: Floats
    slopes: Floats


def loads_along(base: BaseModel, mounting: Mounting, path_rad: Floats, period_s: float) -> Loads:
    """Return the loads at evenly timed poses, which are in the arm's frame."""
    blocks = []
    for start in range(0, len(path_rad), _BLOCK_POSES):
        first, end = max(start - _NEIGHBOURS, 0), start + _BLOCK_POSES
        loads = _loads(base, mounting, path_rad[first : end + _NEIGHBOURS], period_s)
        blocks.append([array[start - first : end - first] for array in vars(loads).values()])
    return Loads(*map(np.concatenate, zip(*blocks, strict=True)))


def _loads(base: BaseModel, mounting: Mounting, path_rad: Floats, period_s: float) -> Loads:
    model, signs, payload_kg = base.model, mounting.signs, mounting.payload_kg
    speed_rad_s = signs * _rate(path_rad, period_s)
    batch = Batch(model, len(path_rad), nthread=1)
    batch.qpos, batch.qvel = mounting.arm_to_model(path_rad), speed_rad_s
    fields = ("xaxis", "xanchor", "subtree_com", "xpos", "xmat", "M", "qfrc_bias")
    axes, anchors_m, centres_m, origins_m, frames, packed, bias_nm = map(batch.bind, fields)
    batch.forward(stage=mujoco.mjtStage.mjSTAGE_VEL)

    inertia_kgm2 = np.zeros((len(path_rad), model.nv, model.nv))
    rows = np.repeat(np.arange(model.nv), model.M_rownnz)
    inertia_kgm2[:, rows, model.M_colind] = inertia_kgm2[:, model.M_colind, rows] = packed
    inertia_kgm2 -= np.diag(model.dof_armature)

    # The payload is a point mass, whose effect is linear in its mass.
    tool_frames = frames[:, base.tool_body].reshape(-1, 3, 3)
    tip_m = origins_m[:, base.tool_body] + tool_frames @ base.tip_in_tool_m
    levers_m = (tip_m[:, None] - anchors_m) * base.robot.is_arm[:, None]
    jacobian = np.cross(axes, levers_m)
    tip_inertia = jacobian @ jacobian.transpose(0, 2, 1)
    felt_m_s2 = np.einsum("nj,njx->nx", speed_rad_s, _rate(jacobian, period_s)) - model.opt.gravity
    tip_bias = np.einsum("njx,nx->nj", jacobian, felt_m_s2)
    tip_torque = tip_bias + np.einsum("nij,nj->ni", tip_inertia, _rate(speed_rad_s, period_s))

    # An offset turns the links against gravity: its slope is the potential energy's Hessian.
    bodies = model.jnt_bodyid
    moments = model.body_subtreemass[bodies, None] * (centres_m[:, bodies] - anchors_m)
    swings = np.cross(axes, moments + payload_kg * levers_m)
    tilts = np.cross(axes, model.opt.gravity)
    inner, outer = np.sort(np.indices((model.nv, model.nv)), axis=0)  # Of each pair of joints.
    hessian = (tilts @ swings.transpose(0, 2, 1))[:, inner, outer]

    return Loads(
        inertia_kgm2=(inertia_kgm2 + payload_kg * tip_inertia) * np.outer(signs, signs),
        torque_nm=(bias_nm + payload_kg * tip_bias) * signs,
        slopes=np.dstack([hessian, tip_torque]) * signs[:, None],
    )


def _rate(values: Floats, period_s: float) -> Floats:
    return np.asarray(np.gradient(values, period_s, axis=0))
