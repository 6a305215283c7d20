from dataclasses import replace

import mujoco
import numpy as np
import pytest

from sim2real_calib.model.base import BaseModel, Mounting, loads_along

PERIOD_S = 1e-3
MOUNTING = Mounting(np.array([1, -1, 1, 1, -1, 1.0]), np.array([0.1, -0.2, 0.3, 0.1, 0, 0.5]), 0.08)
POSE_RAD, SPEED_RAD_S = np.random.default_rng(0).uniform(-1, 1, (2, 6))
PATH_RAD = POSE_RAD + np.outer(PERIOD_S * np.arange(-2, 3), SPEED_RAD_S)


def test_loads_are_mujocos_for_an_arm_that_carries_the_payload():
    base = BaseModel.load()
    spec = base.spec.copy()
    spec.body("gripper").add_body(pos=base.tip_in_tool_m).add_geom(size=[1e-4] * 3, mass=0.08)
    model = spec.compile()
    data, signs, inertia = mujoco.MjData(model), MOUNTING.signs, np.empty((6, 6))
    data.qpos, data.qvel = signs * POSE_RAD + MOUNTING.offsets_rad, signs * SPEED_RAD_S
    mujoco.mj_forward(model, data)
    for row, unit in zip(inertia, np.eye(6), strict=True):
        mujoco.mj_mulM(model, data, row, unit)

    loads = loads_along(base, MOUNTING, PATH_RAD, PERIOD_S)
    assert loads.torque_nm[2] == pytest.approx(signs * data.qfrc_bias, abs=1e-6)
    links = (inertia - np.diag(model.dof_armature)) * np.outer(signs, signs)
    assert loads.inertia_kgm2[2] == pytest.approx(links, abs=1e-8)


@pytest.mark.parametrize("column", range(7))
def test_slopes_match_finite_differences(column):
    base, still_rad, change = BaseModel.load(), np.tile(POSE_RAD, (3, 1)), 1e-6 * np.eye(7)[column]
    moved = replace(
        MOUNTING, offsets_rad=MOUNTING.offsets_rad + change[:6], payload_kg=0.08 + change[6]
    )
    before, after = (loads_along(base, each, still_rad, 1.0) for each in (MOUNTING, moved))
    slope = (after.torque_nm - before.torque_nm) / 1e-6
    assert before.slopes[..., column] == pytest.approx(slope, abs=1e-5)


@pytest.mark.parametrize("block_poses", [1, 7, 49])
def test_blocks_leave_no_seam(monkeypatch, block_poses):
    path_rad = np.sin(np.outer(np.arange(50) / 10, np.arange(1, 7)))
    arguments = BaseModel.load(), Mounting(np.ones(6), np.zeros(6), 0.1), path_rad, 0.02
    whole = loads_along(*arguments)
    monkeypatch.setattr("sim2real_calib.model.base._BLOCK_POSES", block_poses)
    np.testing.assert_equal(vars(loads_along(*arguments)), vars(whole))
