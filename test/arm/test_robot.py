import pytest

from sim2real_calib.arm.robot import MAX_JOINTS, Joint, Robot
from sim2real_calib.arm.so101 import GRIPPER, SO101
from sim2real_calib.errors import InputError
from sim2real_calib.model import lanes


def hinges(count):
    return [Joint(f"hinge_{number}") for number in range(count)]


def robot(joints, **poses_rad):
    return Robot("Rig", tuple(joints), SO101.mjcf_path, "tip", poses_rad)


@pytest.mark.parametrize(
    ("joints", "cause"),
    [
        ([], "1 to 16 joints, not 0"),
        (hinges(17), "1 to 16 joints, not 17"),
        (hinges(2) + hinges(1), "more than one joint named hinge_0"),
        ([SO101.joints[GRIPPER]], "needs another joint"),
        ([*SO101.joints, Joint("thumb", jaws_rad=(0, 1))], "may have one gripper"),
        ([Joint("hinge", stops_rad=(1, -1))], "stops of hinge"),
    ],
)
def test_impossible_joints_are_refused(joints, cause):
    with pytest.raises(InputError, match=cause):
        robot(joints)


def test_a_pose_needs_every_joint():
    with pytest.raises(InputError, match="one angle for each joint"):
        robot(hinges(2), home=(0,))


def test_the_longest_robot_fills_the_lanes():
    assert len(robot(hinges(MAX_JOINTS)).joints) == lanes.WIDTH
