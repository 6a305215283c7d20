"""Fits of real arms, judged on the motion that they hold out themselves.

The runs on which the benchmarks score are not used here.
"""

import json

import pytest

from sim2real_calib.calibrate import calibrate


def fit(shared, out, *folders):
    logs = [log for name in folders for log in sorted((shared / "recordings" / name).glob("*.csv"))]
    calibrate(logs, out)
    manifest = json.loads((out / "calibration.json").read_bytes())
    return manifest, manifest["held_out"]["error_deg"]


@pytest.mark.parametrize("touching", [[], ["arm_a/touching"]])
def test_arm_a(shared, tmp_path, touching):
    manifest, errors_deg = fit(shared, tmp_path, "arm_a/fit", *touching)
    assert errors_deg["drop_in"]["arm"] < errors_deg["stock"]["arm"] / 5
    assert errors_deg["full"]["arm"] < errors_deg["stock"]["arm"] / 7
    left_out = [bool(log["left_out"]) for log in manifest["logs"]]
    assert left_out == [False] * 5 + [True] * 5 * len(touching)


def test_arm_b_which_has_no_gripper_and_passes_the_stock_limits(shared, tmp_path):
    manifest, errors_deg = fit(shared, tmp_path, "arm_b")
    assert errors_deg["drop_in"]["arm"] < errors_deg["stock"]["arm"] / 5
    assert errors_deg["full"]["arm"] < errors_deg["stock"]["arm"] / 7
    gripper = manifest["joints"]["gripper"]
    assert not any(entry["identified"] for entry in gripper["parameters"].values())
