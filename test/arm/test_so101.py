import mujoco
import numpy as np
import pytest

from sim2real_calib.arm.so101 import JOINTS, MJCF_PATH, TOOL_TIP_SITE


@pytest.fixture(scope="module")
def ours():
    return mujoco.MjModel.from_xml_path(str(MJCF_PATH))


@pytest.fixture(scope="module")
def makers(shared):
    return mujoco.MjModel.from_xml_path(str(shared / "models/so101/so101_new_calib.xml"))


def test_names_and_order_are_the_makers(ours, makers):
    assert tuple(ours.joint(i).name for i in range(ours.njnt)) == JOINTS
    assert tuple(ours.actuator(i).name for i in range(ours.nu)) == JOINTS
    assert [ours.body(i).name for i in range(ours.nbody)] == [
        makers.body(i).name for i in range(makers.nbody)
    ]


@pytest.mark.parametrize(
    "field",
    [
        "body_mass",
        "jnt_range",
        "dof_damping",
        "dof_frictionloss",
        "dof_armature",
        "actuator_gainprm",
        "actuator_biasprm",
        "actuator_forcerange",
        "actuator_ctrlrange",
    ],
)
def test_stock_values_are_the_makers(ours, makers, field):
    np.testing.assert_allclose(getattr(ours, field), getattr(makers, field), atol=1e-5)


def test_kinematics_and_dynamics_are_the_makers(ours, makers):
    rng = np.random.default_rng(0)
    for _ in range(20):
        state = rng.uniform(*ours.jnt_range.T), rng.normal(0, 3, 6), rng.normal(0, 30, 6)
        results = []
        for model in ours, makers:
            data, torque_nm = mujoco.MjData(model), np.empty(6)
            data.qpos, data.qvel = state[:2]
            mujoco.mj_forward(model, data)
            data.qacc = state[2]
            mujoco.mj_rne(model, data, 1, torque_nm)
            tip = data.site(TOOL_TIP_SITE)
            results.append(np.r_[data.xpos.flat, data.xmat.flat, tip.xpos, tip.xmat, torque_nm])
        np.testing.assert_allclose(*results, atol=2e-6)


@pytest.mark.parametrize("body", range(1, 8))
def test_boxes_follow_the_meshes(ours, makers, body):
    meshes = []
    for geom in np.flatnonzero(makers.geom_bodyid == body):
        mesh, rotation = makers.mesh(makers.geom_dataid[geom]), np.empty(9)
        mujoco.mju_quat2Mat(rotation, makers.geom_quat[geom])
        vertices = makers.mesh_vert[mesh.vertadr[0] :][: mesh.vertnum[0]]
        meshes.append(vertices @ rotation.reshape(3, 3).T + makers.geom_pos[geom])
    vertices = np.concatenate(meshes)
    centres, halves = (field[ours.geom_bodyid == body] for field in (ours.geom_pos, ours.geom_size))

    outside_m = np.linalg.norm((abs(vertices[:, None] - centres) - halves).clip(0), axis=2).min(1)
    assert outside_m.max() < 0.005
    assert np.all((centres + halves).max(0) < vertices.max(0) + 0.001)
    assert np.all((centres - halves).min(0) > vertices.min(0) - 0.001)


def test_no_single_joint_meets_a_contact_on_its_way_from_zero(ours):
    data = mujoco.MjData(ours)
    for pose in np.concatenate([np.diag(limit) * 0.8 for limit in ours.jnt_range.T]):
        data.qpos = pose
        mujoco.mj_forward(ours, data)
        assert data.ncon == 0, pose


def test_pads_lift_a_25_mm_cube():
    spec = mujoco.MjSpec.from_file(str(MJCF_PATH))
    spec.option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
    cube = spec.worldbody.add_body(name="cube")
    cube.add_freejoint()
    cube.add_geom(type=mujoco.mjtGeom.mjGEOM_BOX, size=[0.0125] * 3, mass=0.02)
    model = spec.compile()
    model.actuator("gripper").forcerange = [-1, 1]
    data = mujoco.MjData(model)
    data.joint("gripper").qpos = 0.2
    mujoco.mj_forward(model, data)
    hand, tip = data.body("gripper"), data.site(TOOL_TIP_SITE)
    data.qpos[6:] = *(tip.xpos + hand.xmat.reshape(3, 3) @ [0.0125, 0, 0.004]), *hand.xquat
    start_height_m = data.qpos[8]

    for lift_rad in np.r_[np.zeros(100), np.linspace(0, -0.5, 500), np.full(400, -0.5)]:
        data.actuator("shoulder_lift").ctrl = lift_rad
        mujoco.mj_step(model, data)

    assert data.body("cube").xpos[2] > start_height_m + 0.1
    assert np.linalg.norm(data.body("cube").xpos - tip.xpos) < 0.02
