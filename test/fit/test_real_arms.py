"""The accuracy on real arms that the README promises."""

import json

import pytest

from benchmarks.data import arm_rms, full_errors_deg, gripper_rms, mjcf_errors_deg, real_logs
from sim2real_calib.calibrate import calibrate

pytestmark = pytest.mark.usefixtures("shared")


@pytest.mark.parametrize("touching", [False, True])
def test_arm_a(tmp_path, touching):
    calibrate(real_logs("arm_a/fit") + touching * real_logs("arm_a/touching"), tmp_path)
    full = full_errors_deg(tmp_path, real_logs("arm_a/check"))
    assert arm_rms(mjcf_errors_deg(tmp_path, real_logs("arm_a/check"))) < 0.35
    assert arm_rms(full) < 0.28
    assert gripper_rms(full) < 0.545
    logs = json.loads((tmp_path / "calibration.json").read_text())["logs"]
    assert [bool(log["left_out"]) for log in logs] == [False] * 5 + touching * [True] * 5


def test_arm_b_which_has_no_gripper_and_passes_the_stock_limits(tmp_path):
    *fitted, scored = real_logs("arm_b")
    calibrate(fitted, tmp_path)
    assert arm_rms(full_errors_deg(tmp_path, [scored])) < 0.6
    assert arm_rms(mjcf_errors_deg(tmp_path, [scored])) < 0.8
    gripper = json.loads((tmp_path / "calibration.json").read_text())["joints"]["gripper"]
    assert not any(entry["identified"] for entry in gripper["parameters"].values())
