"""The robot is data: the fit of an arm also fits one servo that swings a weight."""

import json

import numpy as np
import pytest

from sim2real_calib.arm.robot import Joint, Robot
from sim2real_calib.calibrate import calibrate
from sim2real_calib.logs.read import read_log
from sim2real_calib.model.replay import predict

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


@pytest.fixture
def pendulum(tmp_path):
    path = tmp_path / "pendulum.xml"
    path.write_text(PENDULUM.format(length_m=0.15, mass_kg=1.1682))
    return Robot("Pendulum", (Joint("hinge", gravity_loaded=True),), path, "weight")


def test_a_real_servo_is_fitted_and_its_folder_predicts_another_run(pendulum, shared, tmp_path):
    *fitted, other = sorted((shared / "recordings/pendulum/fit").glob("*_1168g_150mm_p16.csv"))
    calibrate(fitted, tmp_path / "out", robot=pendulum)
    manifest = json.loads((tmp_path / "out/calibration.json").read_bytes())
    errors_deg = {model: each["arm"] for model, each in manifest["held_out"]["error_deg"].items()}
    assert errors_deg["full"] < errors_deg["stock"] / 2
    assert manifest["joints"]["hinge"]["sign"] == 1
    assert "Pendulum calibration" in (tmp_path / "out/report.html").read_text(encoding="utf-8")

    log = read_log(other)
    _, columns = predict(tmp_path / "out", log)
    commands_rad, readings_rad = (log.channels[f"hinge_{kind}"].values for kind in ("cmd", "pos"))
    error_rad = np.abs(columns["hinge_pos"] - readings_rad).mean()
    assert error_rad < np.abs(commands_rad - readings_rad).mean() / 5
