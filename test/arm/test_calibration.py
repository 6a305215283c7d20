import json

import numpy as np
import pytest

from sim2real_calib.arm.lerobot_calibration import ArmCalibration, find_calibration
from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arm.sts3215 import RAD_PER_TICK
from sim2real_calib.errors import InputError


def text(**elbow):
    entries = {
        joint: {"id": i, "drive_mode": 0, "homing_offset": -90, "range_min": 900, "range_max": 3101}
        for i, joint in enumerate(JOINTS, 1)
    }
    entries["elbow_flex"] |= elbow
    return json.dumps(entries)


def test_zero_is_the_middle_of_every_range():
    calibration = ArmCalibration.from_json(text(), "arm")
    np.testing.assert_allclose(calibration.to_rad(np.full(6, 900)), -1100.5 * RAD_PER_TICK)
    np.testing.assert_allclose(calibration.half_range_rad, 1100.5 * RAD_PER_TICK)


def test_every_tick_survives_a_round_trip():
    calibration = ArmCalibration.from_json(text(), "arm")
    ticks = np.tile(np.arange(4096)[:, None], 6)
    np.testing.assert_array_equal(calibration.to_ticks(calibration.to_rad(ticks)), ticks)


@pytest.mark.parametrize("number", [1, 2, 3])
def test_real_files_survive_a_round_trip(shared, number):
    path = shared / f"recordings/calibration/follower_{number}.json"
    assert json.loads(ArmCalibration.load(path).to_json()) == json.loads(path.read_text())


def test_the_old_format_is_named(shared):
    with pytest.raises(InputError, match="old format"):
        ArmCalibration.load(shared / "recordings/calibration/old_format.json")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_is_skipped(tmp_path, encoding):
    (tmp_path / "arm.json").write_text(text(), encoding=encoding)
    assert ArmCalibration.load(tmp_path / "arm.json") == ArmCalibration.from_json(text(), "arm")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\x80\x81", "not JSON"),
        ("[]", "not a LeRobot calibration"),
        (text().replace("gripper", "jaw"), "lacks gripper"),
        (text(range_min="900"), "elbow_flex needs a whole number"),
        (text(id=4), "elbow_flex has id 4"),
        (text(drive_mode=2), "elbow_flex has drive_mode 2"),
        (text(homing_offset=2114), "elbow_flex has homing_offset 2114"),
        (text(range_max=900), "elbow_flex has the range 900..900"),
        (text(range_max=4161), "elbow_flex has the range 900..4161"),
    ],
    ids=lambda value: value[-24:],
)
def test_bad_content_is_explained(content, message):
    with pytest.raises(InputError, match=message):
        ArmCalibration.from_json(content, "arm")


def test_a_missing_file_is_explained(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        ArmCalibration.load(tmp_path / "arm.json")


@pytest.mark.parametrize(
    ("variable", "folder"),
    [
        ("HOME", ".cache/huggingface/lerobot/calibration/robots/so_follower"),
        ("XDG_CACHE_HOME", "huggingface/lerobot/calibration/robots/so_follower"),
        ("HF_HOME", "lerobot/calibration/robots/so_follower"),
        ("HF_LEROBOT_HOME", "calibration/robots/so_follower"),
        ("HF_LEROBOT_CALIBRATION", "robots/so101_follower"),
    ],
)
def test_an_arm_id_is_found_by_lerobots_rules(tmp_path, monkeypatch, variable, folder):
    for name in "XDG_CACHE_HOME", "HF_HOME", "HF_LEROBOT_HOME", "HF_LEROBOT_CALIBRATION":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, str(tmp_path))
    path = tmp_path / folder / "left.json"
    path.parent.mkdir(parents=True)
    path.touch()

    assert find_calibration("left") == path
    with pytest.raises(InputError, match=r"'right'.*Calibrated arms: left"):
        find_calibration("right")
