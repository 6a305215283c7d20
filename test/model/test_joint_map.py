import json
import subprocess
import sys
import tarfile
from dataclasses import replace
from pathlib import PurePath

import numpy as np
import pytest
from lerobot.motors import Motor, MotorCalibration, MotorNormMode, SerialMotorsBus

from sim2real_calib.arm.lerobot_calibration import ArmCalibration, JointCalibration
from sim2real_calib.arm.so101 import JOINTS, SERVO_IDS, SO101
from sim2real_calib.arm.sts3215 import RAD_PER_TICK
from sim2real_calib.errors import InputError
from sim2real_calib.fit.prior import conventional_offsets_rad, known_half_ranges_rad
from sim2real_calib.logs.csv_log import write_csv
from sim2real_calib.logs.read import read_log
from sim2real_calib.logs.recording import arm_motion
from sim2real_calib.logs.screening import FRAME_REGISTERS
from sim2real_calib.logs.windows import cut
from sim2real_calib.model.joint_map import JointMap
from sim2real_calib.model.stored_motion import store_motion

SHUT_RAD = np.radians(-10)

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


def load(folder, arm, use_degrees=True):
    (file := folder / "lerobot.json").write_text(arm.to_json())
    return JointMap.load(PurePath(folder), PurePath(file), use_degrees=use_degrees)


def changed(arm, joint, **fields):
    entries = zip(JOINTS, arm.joints, strict=True)
    return ArmCalibration(tuple(replace(e, **fields) if j == joint else e for j, e in entries))


def assert_shut_is_shut(joints):
    assert joints.to_action([0, 0, 0, 0, 0, SHUT_RAD])["gripper.pos"] == pytest.approx(0, abs=0.2)
    assert joints.to_model_rad(np.zeros(6))[-1] == pytest.approx(SHUT_RAD, abs=0.004)


@pytest.fixture
def folder_of(calibrated, tmp_path):
    """Return a function that stores a log's frame as a fit would, without the time of a fit."""

    def store(*paths):
        logs = [read_log(path) for path in paths]
        motions = [arm_motion(log) for log in logs]
        manifest = json.loads((calibrated / "calibration.json").read_text())
        keys = ("name", "registers", "assumed_ranges", "zero_at_half_turn")
        entry = manifest["logs"][0]
        manifest["logs"] = [entry | {key: getattr(log, key) for key in keys} for log in logs]
        offsets_rad = conventional_offsets_rad(SO101, motions, known_half_ranges_rad(logs))
        for joint, offset_rad in zip(JOINTS, offsets_rad, strict=True):
            manifest["joints"][joint]["offset"] = offset_rad
        (tmp_path / "calibration.json").write_text(json.dumps(manifest))
        store_motion(tmp_path / "motion.npz", logs, cut(logs, motions, len(logs)))
        return tmp_path

    return store


def write_log(path, units, gripper):
    """Write a sweep of ``arm_with(0)``, with the gripper in a unit and from a zero of its own."""
    arm, time_s = arm_with(0), np.arange(600) / 30
    waves = np.sin(time_s[:, None] * np.linspace(0.9, 1.4, 6)) ** 3
    ticks = arm.to_ticks(0.7 * waves * arm.half_range_rad)
    share = (ticks - arm.min_ticks) / (arm.max_ticks - arm.min_ticks)
    values = {
        "radians": arm.to_rad(ticks),
        "degrees": (ticks - arm.zero_ticks) * 360 / 4095,
        "normalised": 200 * share - 100,
        "ticks": ticks,
        "radians from shut": (ticks - arm.min_ticks) * RAD_PER_TICK,
        "percent": 100 * share,
        "share": share,
        "still percent": 0 * share + 50,
    }
    columns = {f"{j}_pos": values[units][:, i] for i, j in enumerate(JOINTS[:5])}
    columns |= {"gripper_pos": values[gripper][:, 5]} if gripper else {}
    columns |= {name.replace("pos", "cmd"): np.roll(x, -3) for name, x in columns.items()}
    write_csv(path, time_s, columns)
    return path


@pytest.mark.parametrize(
    ("units", "gripper"),
    [
        *(("radians", each) for each in ("radians", "radians from shut", "share", None)),
        *(("degrees", each) for each in ("degrees", "percent")),
        *(("normalised", each) for each in ("percent", "still percent")),
        ("ticks", "ticks"),
    ],
)
def test_shut_is_shut_and_zero_is_mid_range_in_every_unit(folder_of, tmp_path, units, gripper):
    arm = arm_with(0)
    joints = load(folder_of(write_log(tmp_path / "log.csv", units, gripper)), arm)
    assert_shut_is_shut(joints)
    logged_rad = (arm.zero_ticks - 2048) * RAD_PER_TICK * (units == "ticks")
    assert joints.to_model_rad(np.zeros(6))[:5] == pytest.approx(logged_rad[:5])


@pytest.mark.parametrize(
    "log", ["arm_a/fit/chirp_sweep.csv", "arm_a/as_published/wave_motion", "arm_b/circle.csv"]
)
def test_shut_is_shut_after_real_logs(folder_of, shared, log):
    assert_shut_is_shut(load(folder_of(shared / "recordings" / log), arm_with(0)))


def test_shut_is_shut_if_only_some_logs_give_the_range(folder_of, tmp_path):
    logs = [write_log(tmp_path / f"{each}.csv", "degrees", each) for each in ("degrees", "percent")]
    assert_shut_is_shut(load(folder_of(*logs), arm_with(0)))


@pytest.mark.parametrize("field", ["homing_offset", "range_min", "range_max"])
def test_another_file_than_the_one_in_the_servos_is_refused(
    calibrated, hidden_arm, tmp_path, field
):
    (tmp_path / "calibration.json").write_bytes((calibrated / "calibration.json").read_bytes())
    arm = hidden_arm.calibration()
    assert_shut_is_shut(load(tmp_path, arm))
    own = getattr(arm.joints[2], field)
    with pytest.raises(InputError, match=f": elbow_flex has {field} {own + 1} instead of {own}\\."):
        load(tmp_path, changed(arm, "elbow_flex", **{field: own + 1}))


def test_a_file_with_other_ranges_than_the_logs_show_is_refused(folder_of, tmp_path):
    folder = folder_of(write_log(tmp_path / "log.csv", "normalised", "percent"))
    with pytest.raises(InputError, match="elbow_flex spans 2231 ticks instead of 2211"):
        load(folder, changed(arm_with(0), "elbow_flex", range_min=880))
    (folder / "motion.npz").write_text("cut short")
    with pytest.raises(InputError, match="damaged"):
        load(folder, arm_with(0))


def test_a_released_folder_takes_only_its_own_file(shared, tmp_path):
    with tarfile.open(shared / "released/format-1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    registers = read_log(tmp_path / "arm/bag").registers
    arm = ArmCalibration(
        tuple(
            JointCalibration(i, 0, *(registers[joint][name] for name in FRAME_REGISTERS))
            for i, joint in zip(SERVO_IDS, JOINTS, strict=True)
        )
    )
    assert_shut_is_shut(load(tmp_path / "arm", arm))
    with pytest.raises(InputError, match="is not the LeRobot calibration"):
        load(tmp_path / "arm", arm_with(0))


def test_importing_it_needs_nothing_heavy():
    code = "import sys, sim2real_calib.model.joint_map; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"lerobot", "mujoco", "numba"} & {*modules}
