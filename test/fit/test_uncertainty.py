import numpy as np
import pytest
from msgspec.structs import asdict

from sim2real_calib.arm.robot import JointFrames
from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.calibrate import calibrate, check_inputs
from sim2real_calib.errors import InputError
from sim2real_calib.fit.alignment import POSES_RAD, Alignment
from sim2real_calib.logs.read import read_log
from sim2real_calib.manifest import load_servo_manifest
from sim2real_calib.model.calibration import Calibration, load_samples
from sim2real_calib.model.priors import read_assumptions
from sim2real_calib.model.replay import predict


def entries(folder, name):
    manifest = load_servo_manifest(folder)
    owners = [manifest] if name in manifest.parameters else manifest.joints.values()
    rows = [asdict(owner.parameters[name]) for owner in owners]
    return {key: np.array([row[key] for row in rows]) for key in rows[0]}


def test_offsets_that_gravity_hides_keep_the_convention_with_honest_bounds(calibrated, hidden_arm):
    offsets, true_rad = entries(calibrated, "offset"), hidden_arm.column("offset_rad")
    assert offsets["value"][[0, 4]].tolist() == [0, 0]
    # Half as much again, so that no test hangs on the one case in twenty that an interval misses.
    assert (np.abs(offsets["value"] - true_rad) < 0.75 * (offsets["high"] - offsets["low"])).all()
    assert np.degrees(offsets["high"] - offsets["low"])[1:3].max() < 8


def test_samples_are_joint_and_match_the_intervals(calibrated):
    samples, offsets = load_samples(calibrated), entries(calibrated, "offset")
    width_rad = 2 * 1.96 * samples["offset"].std(axis=0)
    assert width_rad[1:4] == pytest.approx((offsets["high"] - offsets["low"])[1:4], rel=0.25)
    # Without a load, only the ratios of the roll's values show.
    assert np.corrcoef(samples["stiffness"][:, 4], samples["damping"][:, 4])[0, 1] > 0.6
    assert load_servo_manifest(calibrated).sloppy_directions


def test_the_band_holds_the_arm_about_nine_times_in_ten(calibrated, virtual_motion, save_log):
    _, columns = predict(calibrated, read_log(save_log(virtual_motion)), band=True)
    low, high = (
        np.column_stack([columns[f"{j}_{end}"] for j in JOINTS]) for end in ("low", "high")
    )
    assert (
        0.82 < np.mean((low <= virtual_motion.readings) & (virtual_motion.readings <= high)) < 0.97
    )


def test_an_alignment_settles_what_motion_cannot(hidden_arm, virtual_motion, save_log, tmp_path):
    signs, shifts_rad = np.array([-1, 1, 1, 1, -1, 1.0]), np.array([0.2, 0, 0, 0, 2.5, 0])
    true_rad = hidden_arm.column("offset_rad") - signs * shifts_rad
    readings_rad = signs * (np.nan_to_num(POSES_RAD, nan=1.5) - true_rad)
    (path := tmp_path / "poses.json").write_text(Alignment.from_readings(readings_rad).to_json())
    calibrate(
        [save_log(virtual_motion.mapped(JointFrames(signs, shifts_rad).arm_to_model))],
        tmp_path / "o",
        alignment=path,
    )

    found, manifest = Calibration.load(tmp_path / "o"), load_servo_manifest(tmp_path / "o")
    assert found.signs.tolist() == signs.tolist()
    assert found.offsets_rad == pytest.approx(true_rad, abs=np.radians(1))
    assert entries(tmp_path / "o", "offset")["identified"].all()
    assert all(joint.sign_identified for joint in manifest.joints.values())
    assert manifest.held_out.error_deg["drop_in"]["arm"] < 0.3


def test_two_halves_in_turn_agree_with_the_whole(virtual_motion, save_log, tmp_path):
    middle_s = np.median(virtual_motion.time_s)
    first = save_log(virtual_motion.between(0, middle_s), "first.csv")
    second = save_log(virtual_motion.between(middle_s, np.inf), "second.csv")
    calibrate([first], tmp_path / "half")
    calibrate([first, second], tmp_path / "whole")
    first.unlink()
    calibrate([second], tmp_path / "both", prior=tmp_path / "half")
    for name in ("offset", "payload", "stiffness", "friction", "delay"):
        whole, both = (entries(tmp_path / folder, name) for folder in ("whole", "both"))
        assert (np.abs(whole["value"] - both["value"]) <= whole["high"] - whole["low"]).all()
    assert all(log.fitted_s > 20 for log in load_servo_manifest(tmp_path / "both").logs)


def test_a_users_assumptions_bind_the_fit(virtual_motion, save_log, tmp_path):
    (path := tmp_path / "mine.yaml").write_text(
        "payload: {value: 5e-2, sigma: 0}\nwrist_roll.stiffness: {value: 20, sigma: 0.1}\n"
    )
    calibrate([save_log(virtual_motion.between(0, 40))], tmp_path / "o", assume=path)
    assert entries(tmp_path / "o", "payload")["value"] == pytest.approx(0.05)
    stiffness = entries(tmp_path / "o", "stiffness")["value"]
    assert stiffness[4] == pytest.approx(20, abs=1)
    assert stiffness[1] < 15
    assert check_inputs(tmp_path / "next", prior=tmp_path / "o").assumptions == read_assumptions(
        path
    )
    assert load_servo_manifest(tmp_path / "o").parameters["payload"].at_prior


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("weight: {value: 1, sigma: 0}", "'weight' is not one of"),
        ("elbow_flex.payload: {value: 0.1, sigma: 0}", "not a joint with a payload"),
        ("payload: 0.05", "two numbers"),
        ("payload: {value: 0,05, sigma: 0}", "two numbers"),
        ("payload: {value: 50, sigma: 1}", "between -0.04 and 1.0 kg"),
        ("payload: [", "cannot use"),
    ],
)
def test_unusable_assumptions_are_named(tmp_path, text, cause):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_assumptions(tmp_path / "mine.yaml")
