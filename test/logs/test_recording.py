from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from sim2real_calib.arm.robot import Joint, Robot
from sim2real_calib.cli.logs import describe
from sim2real_calib.errors import InputError
from sim2real_calib.logs.recording import Recording, Segment, arm_motion
from sim2real_calib.logs.screening import screen
from sim2real_calib.logs.windows import Exclusion, cut

HINGE, JAW = Joint("hinge"), Joint("jaw", jaws_rad=(0, 1))


def test_lists_make_the_same_motion_as_they_hold(motion):
    rows = (motion.time_s.tolist(), motion.commands.tolist(), motion.readings.tolist())
    found = arm_motion(Recording.from_arrays(*rows))
    np.testing.assert_equal(vars(found), vars(motion))


def test_a_log_keeps_its_values_when_the_arrays_are_reused(motion):
    readings = motion.readings.copy()
    recording = Recording.from_arrays(motion.time_s, motion.commands, readings)
    readings[:] = 0
    np.testing.assert_equal(arm_motion(recording).readings, motion.readings)


@pytest.mark.parametrize("leave_out", [lambda x: x[:, :5], lambda x: x * [1, 1, 1, 1, 1, np.nan]])
def test_the_gripper_may_be_left_out(motion, leave_out):
    arm = motion.mapped(leave_out)
    found = arm_motion(Recording.from_arrays(arm.time_s, arm.commands, arm.readings))
    np.testing.assert_equal(found.readings, motion.readings * [1, 1, 1, 1, 1, np.nan])


def test_nan_is_a_sample_that_was_not_taken(motion):
    commands, readings = motion.commands.copy(), motion.readings.copy()
    commands[7, 1] = readings[9, 2] = np.nan
    found = arm_motion(Recording.from_arrays(motion.time_s, commands, readings))
    assert found.commands[7, 1] == commands[6, 1]
    np.testing.assert_equal(found.readings, readings)


@pytest.mark.parametrize(
    ("argument", "spoil", "cause"),
    [
        (0, lambda t: t[1:], r"shape \(500, 6\), but needs 499 rows"),
        (0, lambda t: t[:, None], "one rising series"),
        (0, lambda t: t % 5, "one rising series"),
        (0, lambda t: 1000 * t, "Time must be in seconds"),
        (1, np.transpose, r"shape \(6, 500\).* each of shoulder_pan, "),
        (1, lambda x: [*x[1:], x[0, :3]], "cannot make the log 'mine'"),
        (2, lambda x: x[:, :4], r"shape \(500, 4\)"),
        (2, lambda x: x * [1, 1, np.nan, 1, 1, 1], "mine has no values for elbow_flex_pos"),
        (2, np.degrees, "shoulder_pan_pos reaches 34.* Convert commands and positions to radians"),
    ],
)
def test_unusable_arrays_are_refused_with_their_cause(motion, argument, spoil, cause):
    arrays = [motion.time_s, motion.commands, motion.readings]
    arrays[argument] = spoil(arrays[argument])
    with pytest.raises(InputError, match=cause):
        screen([Recording.from_arrays(*arrays, name="mine")], 1)


@pytest.mark.parametrize("joints", [(HINGE,), (JAW, HINGE)])
def test_a_log_of_any_robot_is_described_screened_and_cut(motion, joints):
    robot = Robot("rig", joints, Path("rig.xml"), "tip")
    own = motion.mapped(lambda x: x[:, : len(joints)])
    log = Recording.from_arrays(own.time_s, own.commands, own.readings, robot=robot)
    log = replace(log, nominal_fps=50)
    lines = describe(log)
    assert any(line.split()[:1] == ["hinge"] and "100 ms" in line for line in lines)
    assert lines[-1].startswith("Usable")
    window = cut(*screen([log], 1), 1)[0]
    counted = window.counted([Exclusion(0, 0, 99, "stall", grasp=True)])
    assert np.isnan(counted).all(axis=0).tolist() == [joint == JAW for joint in joints]


def test_a_segments_family_leaves_out_the_detail():
    assert {Segment(name, 0, 1, "fit").family for name in ("chirp", "chirp: gripper")} == {"chirp"}
