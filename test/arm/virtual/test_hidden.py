import pytest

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
