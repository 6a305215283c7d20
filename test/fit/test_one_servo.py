"""The robot is data: the fit of an arm also fits one servo that swings a weight."""

import re
from dataclasses import replace

import mujoco
import numpy as np
import pytest

from sim2real_calib import FitResult, InputError, Joint, Recording, Robot, fit_servos, read_log
from sim2real_calib.calibrate import check_inputs
from sim2real_calib.logs.recording import Motion, arm_motion
from sim2real_calib.model.base import BaseModel
from sim2real_calib.model.calibration import Calibration
from sim2real_calib.model.joint_map import JointMap
from sim2real_calib.model.limits import joint_limits_rad
from sim2real_calib.model.reset import start_at_rest

PENDULUM = """
<mujoco>
  <worldbody>
    <body>
      <joint name="hinge" axis="0 1 0" damping="0.6" armature="0.028" frictionloss="0.05"/>
      <geom type="capsule" fromto="0 0 0 0 0 -{length_m}" size="0.005" mass="0.05"/>
      <geom pos="0 0 -{length_m}" size="0.02" mass="{mass_kg}"/>
      <site name="weight" pos="0 0 -{length_m}"/>
    </body>
  </worldbody>
  <actuator><position joint="hinge" kp="17.8" forcerange="-3.35 3.35"/></actuator>
</mujoco>
"""


@pytest.fixture(scope="module")
def pendulum(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "pendulum.xml"
    path.write_text(PENDULUM.format(length_m=0.15, mass_kg=1.1682))
    return Robot("Pendulum", (Joint("hinge", gravity_loaded=True),), path, "weight")


@pytest.fixture(scope="module")
def runs(shared):
    return sorted((shared / "recordings/pendulum/fit").glob("*_1168g_150mm_p16.csv"))


@pytest.fixture(scope="module")
def result(pendulum, runs, tmp_path_factory):
    """A fit of all but the last run, of which the first is given as arrays."""
    sent, read = (read_log(runs[0]).channels[f"hinge_{kind}"] for kind in ("cmd", "pos"))
    first = Recording.from_arrays(
        read.time_s, sent.values[:, None], read.values[:, None], robot=pendulum
    )
    return fit_servos([first, *runs[1:-1]], tmp_path_factory.mktemp("out"), robot=pendulum)


def test_a_real_servo_is_fitted_and_its_folder_predicts_another_run(result, runs):
    assert result.scores["fitted"]["hinge_pos"] < result.scores["stock"]["hinge_pos"] / 2
    assert result.manifest.joints["hinge"].sign == 1
    assert result.manifest.logs[0].name == "arrays"

    log = read_log(runs[-1])
    _, columns = FitResult.load(result.folder).predict(log)
    commands_rad, readings_rad = (log.channels[f"hinge_{kind}"].values for kind in ("cmd", "pos"))
    error_rad = np.abs(columns["hinge_pos"] - readings_rad).mean()
    assert error_rad < np.abs(commands_rad - readings_rad).mean() / 5


def test_its_summary_and_report_speak_of_that_robot_alone(result):
    report = (result.folder / "report.html").read_text(encoding="utf-8")
    assert "Pendulum calibration" in report
    assert f"Model:  {result.folder / 'pendulum.xml'}" in result.summary()
    assert result.model_path.exists()
    of_an_so101 = r"(?i)so-?101|lerobot|gripper|five arm|the package.{1,5}s,|`(align|check|record)"
    assert not re.findall(of_an_so101, result.summary() + report)


def test_its_folder_continues_only_with_the_model_that_it_was_made_from(result, pendulum, tmp_path):
    assert check_inputs(tmp_path, prior=result.folder, robot=pendulum).earlier_logs
    with pytest.raises(InputError, match=r"is of the robot Pendulum.* robot="):
        check_inputs(tmp_path, prior=result.folder)
    with pytest.raises(InputError, match="not an SO-101"):
        JointMap.load(result.folder, tmp_path / "follower.json", use_degrees=True)
    with pytest.raises(InputError, match="already calibrated"):
        check_inputs(tmp_path, robot=result.manifest.robot_in(result.folder))
    (longer := tmp_path / "pendulum.xml").write_text(PENDULUM.format(length_m=0.2, mass_kg=1))
    other = Robot("Pendulum", pendulum.joints, longer, "weight")
    with pytest.raises(InputError, match="links differ"):
        check_inputs(tmp_path / "out", prior=result.folder, robot=other)


def test_it_starts_at_rest(result, pendulum):
    model = mujoco.MjModel.from_xml_path(str(result.model_path))
    data = mujoco.MjData(model)
    data.qpos = 0.6
    start_at_rest(model, data, robot=pendulum)
    mujoco.mj_step(model, data, 200)
    assert data.qpos == pytest.approx(0.6, abs=0.005)


def with_attribute(pendulum, attribute, tmp_path):
    text = pendulum.mjcf_path.read_text().replace('name="hinge"', f'name="hinge" {attribute}')
    (path := tmp_path / "changed.xml").write_text(text)
    return path


@pytest.mark.parametrize(
    ("stops_rad", "expected_rad"), [(None, np.radians([-80, 60])), ((-0.5, 2), (-0.5, 2))]
)
def test_it_keeps_its_models_range_unless_stops_are_given(
    pendulum, tmp_path, stops_rad, expected_rad
):
    path = with_attribute(pendulum, 'range="-80 60"', tmp_path)
    robot = Robot("Pendulum", (Joint("hinge", stops_rad=stops_rad),), path, "weight")
    calibration = Calibration(np.ones(1), {"offset": np.array([0.1])}, robot)
    time_s, still_rad = np.arange(3.0), np.zeros((3, 1))
    motions = [Motion(time_s, still_rad, time_s, still_rad)]
    limits_rad = joint_limits_rad(
        BaseModel.load(path, robot), calibration, motions, np.array([np.nan])
    )
    assert limits_rad[0] == pytest.approx(expected_rad)


def test_a_sliding_joint_is_refused(pendulum, tmp_path):
    with pytest.raises(InputError, match="hinge is not a hinge"):
        BaseModel.load(with_attribute(pendulum, 'type="slide"', tmp_path), pendulum)


def test_lists_and_a_string_describe_the_same_robot(pendulum):
    path = pendulum.mjcf_path
    plain = Robot("Rig", [Joint("hinge", stops_rad=[-1, 1])], str(path), "weight", {}, [[0], [1]])
    exact = Robot("Rig", (Joint("hinge", stops_rad=(-1, 1)),), path, "weight", {}, ((0,), (1,)))
    assert {plain} == {exact}


def test_a_joint_with_a_capital_is_found_in_a_table(pendulum, tmp_path):
    rows = [f"{row / 100},0.2,0.1" for row in range(300)]
    (path := tmp_path / "log.csv").write_text("\n".join(["time,Shoulder_cmd,Shoulder_pos", *rows]))
    robot = replace(pendulum, joints=(Joint("Shoulder"),))
    motion = arm_motion(replace(read_log(path), robot=robot))
    assert (motion.commands[0, 0], motion.readings[0, 0]) == (0.2, 0.1)
