import numpy as np
import pytest

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.logs.topics import NS_PER_S, JointSample
from sim2real_calib.safety.commands import BadCommandError, CommandQueue

NOW_NS = 1000 * NS_PER_S


def test_commands_wait_for_their_stamps_and_are_interpolated():
    queue = CommandQueue()
    for ahead_ns, angle in (100, 1.0), (200, 3.0), (150, 9.0):  # The last one was overtaken.
        queue.push(JointSample(NOW_NS + ahead_ns, np.full(6, angle)), NOW_NS)
    assert queue.target_rad(NOW_NS) is None
    assert [queue.target_rad(NOW_NS + ns)[0] for ns in (100, 150, 200, 900)] == [1, 2, 3, 3]


def test_joints_may_come_in_any_order_and_without_a_stamp():
    queue = CommandQueue()
    queue.push(JointSample(0, np.arange(6.0), joints=JOINTS[::-1]), NOW_NS)
    assert queue.target_rad(NOW_NS).tolist() == [5, 4, 3, 2, 1, 0]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (JointSample(0, np.array([0, 0, np.nan, 0, 0, 0])), "elbow_flex is not finite"),
        (JointSample(0, np.zeros(5)), "one position for each"),
        (JointSample(0, np.zeros(6), joints=(*JOINTS[:5], "jaw")), "one position for each"),
        (JointSample(NOW_NS - 60 * NS_PER_S, np.zeros(6)), "-60 s off"),
    ],
)
def test_a_broken_command_is_refused(command, cause):
    with pytest.raises(BadCommandError, match=cause):
        CommandQueue().push(command, NOW_NS)
