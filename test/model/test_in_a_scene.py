"""Both models, used as a training script would use them."""

import mujoco
import numpy as np
import pytest

from sim2real_calib.errors import InputError
from sim2real_calib.model.calibration import Calibration
from sim2real_calib.model.full import Servos
from sim2real_calib.model.replay import replay_mjcf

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
    motion = motion.mapped(calibration.signs, calibration.offsets_rad)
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
