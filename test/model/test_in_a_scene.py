"""Both models, used as a training script would use them."""

import mujoco
import numpy as np
import pytest

from sim2real_calib.arm.so101 import MJCF_PATH
from sim2real_calib.errors import InputError
from sim2real_calib.model.calibration import Calibration
from sim2real_calib.model.full import Servos
from sim2real_calib.model.replay import replay_mjcf
from sim2real_calib.model.reset import start_at_rest

GRASP_RAD = np.array([0, 0, 0, 1.57, 0, 0.5])


def stepper(kind, model, data, folder, prefix=""):
    if kind == "full":
        return Servos(model, data, Calibration.load(folder), prefix).step
    return lambda: mujoco.mj_step(model, data)


def run(step, data, duration_s):
    end_s = data.time + duration_s
    while data.time < end_s:
        step()


@pytest.mark.parametrize("step_s", [0.001, 0.002, 0.005])
@pytest.mark.parametrize("integrator", ["EULER", "IMPLICITFAST"])
def test_the_drop_in_is_accurate_at_training_timesteps(
    calibrated, virtual_motion, step_s, integrator
):
    model = mujoco.MjModel.from_xml_path(str(calibrated / "so101.xml"))
    model.opt.timestep = step_s
    model.opt.integrator = getattr(mujoco.mjtIntegrator, f"mjINT_{integrator}")
    calibration = Calibration.load(calibrated)
    motion = virtual_motion.between(virtual_motion.time_s[-1] - 10, np.inf)
    motion = motion.mapped(calibration.frames.arm_to_model)
    errors_deg = np.degrees(replay_mjcf(model, motion) - motion.readings)[100:, :5]
    assert np.sqrt(np.mean(errors_deg**2)) < 0.3


@pytest.mark.parametrize("step_s", [0.001, 0.005])
@pytest.mark.parametrize("kind", ["drop_in", "full"])
def test_a_large_step_settles_without_ringing_or_creep(calibrated, kind, step_s):
    model = mujoco.MjModel.from_xml_path(str(calibrated / "so101.xml"))
    model.opt.timestep = step_s
    data = mujoco.MjData(model)
    step = stepper(kind, model, data, calibrated)
    data.ctrl = [1.5, 0.5, -1.2, 1.0, -2.0, 1.2]
    run(step, data, 1.5)
    settled_rad = data.qpos.copy()
    run(step, data, 10)
    assert np.abs(settled_rad - data.ctrl).max() < 0.15
    assert np.degrees(np.abs(data.qpos - settled_rad)).max() < 0.5


@pytest.mark.parametrize("step_s", [0.002, 0.005])
@pytest.mark.parametrize("kind", ["drop_in", "full"])
def test_the_gripper_lifts_a_cube(calibrated, kind, step_s):
    scene = mujoco.MjSpec()
    scene.option.timestep = step_s
    cube = scene.worldbody.add_body(name="cube")
    cube.add_freejoint()
    cube.add_geom(type=mujoco.mjtGeom.mjGEOM_BOX, size=[0.0125] * 3, mass=0.03)
    arm = mujoco.MjSpec.from_file(str(calibrated / "so101.xml"))
    arm.option.timestep = step_s
    scene.attach(arm, prefix="left/", frame=scene.worldbody.add_frame())
    model = scene.compile()
    data = mujoco.MjData(model)
    step = stepper(kind, model, data, calibrated, "left/")
    data.qpos[:3], data.qpos[7:], data.ctrl = (1, 1, 1), GRASP_RAD, GRASP_RAD
    run(step, data, 0.5)

    # The cube is held between the pads, as a table would hold it, until they have closed on it.
    tool = data.body("left/gripper")
    centre_m = tool.xpos + tool.xmat.reshape(3, 3) @ (0.0055, 0, -0.094)
    pose, data.ctrl[5] = np.append(centre_m, tool.xquat), -0.17
    for _ in range(round(0.6 / step_s)):
        data.qpos[:7], data.qvel[:6] = pose, 0
        step()
    for lift_rad in np.linspace(0, -0.6, 50):
        data.ctrl[1] = lift_rad
        run(step, data, 0.02)
    run(step, data, 1.0)

    assert data.body("cube").xpos[2] > centre_m[2] + 0.05
    assert np.linalg.norm(data.body("cube").xpos - data.site("left/gripperframe").xpos) < 0.03


@pytest.mark.parametrize("kind", ["drop_in", "full"])
def test_the_gripper_pushes_about_half_as_hard_as_the_other_joints(calibrated, kind):
    model = mujoco.MjModel.from_xml_path(str(calibrated / "so101.xml"))
    model.jnt_range[4:] = -0.01, 0.01
    data = mujoco.MjData(model)
    step = stepper(kind, model, data, calibrated)
    for goal_rad in np.linspace(0, 1.5, 100):
        data.ctrl[4:] = goal_rad
        run(step, data, 0.02)
    roll_nm, gripper_nm = (data.qfrc_actuator + data.qfrc_applied)[4:]
    assert 0.3 < gripper_nm / roll_nm < 0.6


@pytest.mark.parametrize(("kind", "within_deg"), [("drop_in", 0.01), ("full", 0.5)])
def test_an_arm_with_a_long_delay_starts_at_rest_in_any_pose(calibrated, kind, within_deg):
    arm, scene = mujoco.MjSpec.from_file(str(calibrated / "so101.xml")), mujoco.MjSpec()
    for actuator in arm.actuators:
        actuator.delay, actuator.nsample = 0.08, 60
    scene.worldbody.add_body().add_joint().parent.add_geom(size=[0.01] * 3, pos=[1, 1, 1])
    scene.attach(arm, prefix="left/", frame=scene.worldbody.add_frame())
    model = scene.compile()
    data, pose_rad = mujoco.MjData(model), np.array([1, -0.6, 0.5, 0.8, -1, 1])
    step = stepper(kind, model, data, calibrated, "left/")
    for _ in range(2):
        mujoco.mj_resetData(model, data)
        data.qpos[1:], data.qvel = pose_rad, 1
        start_at_rest(model, data, "left/")
        assert (data.time, data.qvel[0]) == (0, 1)
        for _ in range(200):
            step()
            assert data.qpos[1:] == pytest.approx(pose_rad, abs=np.radians(within_deg))


def test_only_a_calibrated_arm_can_be_put_at_rest():
    model = mujoco.MjModel.from_xml_path(str(MJCF_PATH))
    with pytest.raises(InputError, match="not a calibrated one"):
        start_at_rest(model, mujoco.MjData(model))


def test_the_servos_start_afresh_when_the_simulation_does(calibrated):
    model = mujoco.MjModel.from_xml_path(str(calibrated / "so101.xml"))
    data = mujoco.MjData(model)
    step, ends_rad = stepper("full", model, data, calibrated), []
    for _ in range(2):
        mujoco.mj_resetData(model, data)
        data.ctrl = np.full(6, 0.5)
        run(step, data, 0.15)
        ends_rad.append(data.qpos.copy())
    assert np.array_equal(*ends_rad)
    assert ends_rad[0].min() > 0.05


def test_the_servos_refuse_a_model_that_they_cannot_drive(calibrated):
    model = mujoco.MjModel.from_xml_path(str(calibrated / "so101.xml"))
    with pytest.raises(InputError, match="right/shoulder_pan"):
        stepper("full", model, mujoco.MjData(model), calibrated, "right/")
    model.opt.integrator = mujoco.mjtIntegrator.mjINT_RK4
    with pytest.raises(InputError, match="RK4"):
        stepper("full", model, mujoco.MjData(model), calibrated)
    model.opt.timestep = 0.01
    with pytest.raises(InputError, match="timestep"):
        stepper("full", model, mujoco.MjData(model), calibrated)
