import json
import subprocess
import sys

import numpy as np
import pytest
from lerobot.motors import Motor, MotorCalibration, MotorNormMode, SerialMotorsBus

from sim2real_calib.arm.calibration import ArmCalibration, JointCalibration
from sim2real_calib.arm.so101 import JOINTS, SERVO_IDS
from sim2real_calib.errors import InputError
from sim2real_calib.model.joint_map import JointMap

SIGNS = np.array([1, -1, 1, -1, 1, -1.0])
OFFSETS_RAD = np.array([0.2, -0.05, 0.1, 0.03, -1.1, 0.9])
RANGES = ((700, 3301), (850, 3200), (900, 3111), (880, 3190), (0, 4095), (2014, 3528))


def arm_with(drive_mode):
    entries = zip(SERVO_IDS, RANGES, strict=True)
    return ArmCalibration(tuple(JointCalibration(i, drive_mode, 0, *ends) for i, ends in entries))


def lerobot_bus(arm, use_degrees):
    """It is never connected: only its arithmetic is used."""
    body = MotorNormMode.DEGREES if use_degrees else MotorNormMode.RANGE_M100_100
    modes = [body] * 5 + [MotorNormMode.RANGE_0_100]
    motors = {JOINTS[i - 1]: Motor(i, "sts3215", modes[i - 1]) for i in SERVO_IDS}
    entries = {joint: MotorCalibration(**e) for joint, e in json.loads(arm.to_json()).items()}
    return SerialMotorsBus("unused", motors, entries)


@pytest.fixture
def joints():
    return JointMap(SIGNS, OFFSETS_RAD, arm_with(0), use_degrees=True)


@pytest.mark.parametrize("use_degrees", [True, False])
@pytest.mark.parametrize("drive_mode", [0, 1])
def test_it_agrees_with_lerobot_inside_and_beyond_the_range(use_degrees, drive_mode):
    arm = arm_with(drive_mode)
    bus = lerobot_bus(arm, use_degrees)
    joints = JointMap(SIGNS, OFFSETS_RAD, arm, use_degrees=use_degrees)
    for ticks in np.random.default_rng(0).integers(4096, size=(100, 6)):
        values = bus._normalize(dict(zip(SERVO_IDS, ticks.tolist(), strict=True)))
        observation = {f"{JOINTS[i - 1]}.pos": value for i, value in values.items()}
        assert joints.to_action(SIGNS * arm.to_rad(ticks) + OFFSETS_RAD) == pytest.approx(
            observation
        )

        action = 1.5 * np.array(list(values.values()))
        sent = list(bus._unnormalize(dict(zip(SERVO_IDS, action, strict=True))).values())
        sent_rad = SIGNS * arm.to_rad(np.array(sent)) + OFFSETS_RAD
        # LeRobot truncates to whole ticks.
        assert joints.to_model_rad(action) == pytest.approx(sent_rad, abs=0.00154)


def test_dicts_and_batches_make_the_round_trip(joints):
    model_rad = OFFSETS_RAD + np.random.default_rng(0).uniform(-1, 1, (4, 3, 6))
    values = joints.to_lerobot(model_rad)
    columns = {f"{joint}.pos": values[..., i] for i, joint in enumerate(JOINTS)}
    assert joints.to_model_rad(values) == pytest.approx(model_rad)
    assert joints.to_model_rad(columns) == pytest.approx(model_rad)
    observation = joints.to_action(model_rad[0, 0]) | {"camera": np.zeros((2, 2, 3))}
    assert joints.to_model_rad(observation) == pytest.approx(model_rad[0, 0])


@pytest.mark.parametrize(
    ("method", "values", "cause"),
    [
        ("to_model_rad", {"shoulder_pan.pos": 0}, "lacks shoulder_lift.pos"),
        ("to_model_rad", np.zeros((6, 1)), "last axis"),
        ("to_action", np.zeros((2, 6)), "6 finite angles"),
        ("to_action", [0, 0, 0, 0, 0, np.nan], "6 finite angles"),
    ],
)
def test_unusable_values_are_refused(joints, method, values, cause):
    with pytest.raises(InputError, match=cause):
        getattr(joints, method)(values)


def test_a_folder_gives_the_fitted_offsets(calibrated, hidden_arm, tmp_path):
    (tmp_path / "arm.json").write_text(hidden_arm.calibration().to_json())
    joints = JointMap.load(calibrated, tmp_path / "arm.json", use_degrees=False)
    fitted = json.loads((calibrated / "calibration.json").read_text())["joints"]
    offsets_rad = [fitted[joint]["offset"] for joint in JOINTS]
    assert joints.to_model_rad([0, 0, 0, 0, 0, 50]) == pytest.approx(offsets_rad)


def test_importing_it_needs_nothing_heavy():
    code = "import sys, sim2real_calib.model.joint_map; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"lerobot", "mujoco", "numba"} & {*modules}
