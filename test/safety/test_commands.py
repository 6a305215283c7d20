import numpy as np
import pytest

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.logs.rosbag.topics import NS_PER_S, JointSample
from sim2real_calib.safety.guard import BadCommandError, CommandQueue

NOW_NS = 1000 * NS_PER_S


@pytest.fixture
def queue():
    return CommandQueue(np.zeros(6), np.full(6, 2.0))


def test_commands_wait_for_their_stamps_and_are_interpolated(queue):
    for ahead_ns, angle in (100, 0.25), (200, 0.75), (150, 1.0):  # The last one was overtaken.
        queue.push(JointSample(NOW_NS + ahead_ns, np.full(6, angle)), NOW_NS)
    assert queue.target_rad(NOW_NS) is None
    assert [queue.target_rad(NOW_NS + ns)[0] for ns in (100, 150, 200, 900)] == [
        0.25,
        0.5,
        0.75,
        0.75,
    ]
    assert queue.dropped == "stamped out of order"


def test_joints_may_come_in_any_order_and_without_a_stamp(queue):
    queue.push(JointSample(0, np.arange(6) / 8, joints=JOINTS[::-1]), NOW_NS)
    assert (8 * queue.target_rad(NOW_NS)).tolist() == [5, 4, 3, 2, 1, 0]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (JointSample(0, np.array([0, 0, np.nan, 0, 0, 0])), "elbow_flex is not finite"),
        (JointSample(0, np.zeros(5)), "one position for each"),
        (JointSample(0, np.zeros(6), joints=(*JOINTS[:5], "jaw")), "one position for each"),
        (JointSample(NOW_NS + 60 * NS_PER_S, np.zeros(6)), "60.0 s ahead"),
        (JointSample(0, np.full(6, 45.0)), "beyond the limits of shoulder_pan"),
        (JointSample(0, np.eye(6)[1] * 1.5), "shoulder_lift would jump by 1.5 rad"),
    ],
)
def test_a_broken_command_is_refused(queue, command, cause):
    with pytest.raises(BadCommandError, match=cause):
        queue.push(command, NOW_NS)
    assert not queue


def test_a_stale_command_is_dropped(queue):
    queue.push(JointSample(NOW_NS - NS_PER_S, np.zeros(6)), NOW_NS)
    assert not queue
    assert queue.dropped == "stale by 1.0 s"
