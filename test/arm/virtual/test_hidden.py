import numpy as np
import pytest

from sim2real_calib.arm.lerobot_calibration import ArmCalibration
from sim2real_calib.arm.virtual.arm import VirtualArm
from sim2real_calib.arm.virtual.hidden import HiddenArm
from sim2real_calib.errors import InputError


def load(tmp_path, text):
    (tmp_path / "arm.yaml").write_text(text)
    return HiddenArm.load(tmp_path / "arm.yaml")


def test_a_seed_names_one_arm():
    assert HiddenArm.load("7") == HiddenArm.from_seed(7) != HiddenArm.from_seed(8)


def test_yaml_round_trip(tmp_path):
    hidden = HiddenArm.from_seed(5)
    assert load(tmp_path, hidden.to_yaml()) == hidden


def test_a_file_changes_only_what_it_names(tmp_path):
    hidden = load(tmp_path, "seed: 3\nsupply_v: 5\njoints: {elbow_flex: {sign: -1}}")
    drawn = HiddenArm.from_seed(3)
    assert (hidden.supply_v, hidden.column("sign").tolist()) == (5, [1, 1, -1, 1, 1, 1])
    assert hidden.changed(supply_v=drawn.supply_v, joints={"elbow_flex": {"sign": 1}}) == drawn


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "'name: value' lines"),
        ("supply_v: [", "cannot use the virtual arm"),
        ("seed: -1", "seed must be"),
        ("volts: 5", "'volts' is not one of supply_v"),
        ("supply_v: .nan", "supply_v must be a number from 3.0 to 15.0"),
        ("p_gain: 16.5", "p_gain must be a whole number"),
        ("joints: {elbow: {sign: 1}}", "'elbow' is not one of shoulder_pan"),
        ("joints: {gripper: 3}", "expected values for some of offset_rad"),
        ("joints: {gripper: {sign: 0}}", "sign must be 1 or -1"),
        ("joints: {wrist_flex: {offset_rad: -1}}", "beyond the stops of wrist_flex"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        load(tmp_path, text)


def test_drawn_arms_are_calibrated_as_owners_arms_are(owners_files):
    sound = [text for number, text in enumerate(owners_files) if number not in (21, 22)]
    owners = [ArmCalibration.from_json(text, "an owner's file") for text in sound]
    drawn = [HiddenArm.from_seed(seed).calibration() for seed in range(300)]
    travels_ticks, owners_ticks = (
        [each.max_ticks - each.min_ticks for each in arms] for arms in (drawn, owners)
    )
    for share in 0.25, 0.5, 0.75:
        expected_ticks = np.quantile(owners_ticks, share, axis=0, method="lower")
        # The lower quartile of the rolls lies on the edge between swept and whole turns.
        joints = [0, 1, 2, 3, 5] if share == 0.25 else slice(None)
        assert np.quantile(travels_ticks, share, axis=0)[joints] == pytest.approx(
            expected_ticks[joints], rel=0.04
        )
    assert np.mean([each.roll_was_swept for each in drawn]) == pytest.approx(7 / 25, abs=0.07)


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 50])
def test_a_drawn_arm_rests_on_the_stops_of_lift_and_elbow(seed):
    arm = VirtualArm(HiddenArm.from_seed(seed))
    arm.advance_to(1.0)
    ticks = [arm.get(servo, "Present_Position") for servo in (1, 2)]
    assert ticks == pytest.approx(
        [arm.calibration.min_ticks[1], arm.calibration.max_ticks[2]], abs=6
    )
    assert arm.model_rad == pytest.approx(arm.hidden.rest_model_rad, abs=0.02)
    assert np.degrees(arm.model_rad[1:3]) == pytest.approx([-105.25, 90.75], abs=2)
    assert np.degrees(arm.hidden.joints["elbow_flex"].offset_rad) == pytest.approx(-6, abs=2.5)
