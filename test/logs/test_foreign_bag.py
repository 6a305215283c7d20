import sqlite3
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import yaml

from scenarios import formats
from scenarios.formats import EPOCH_NS, driver, stream, write_mcap, write_sqlite
from sim2real_calib.arm.robot import JointFrames
from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.errors import InputError
from sim2real_calib.logs.options import ReadOptions
from sim2real_calib.logs.read import read_log
from sim2real_calib.logs.rosbag.reader import read_topics
from sim2real_calib.logs.rosbag.topics import ARRAY, CONTROLLER_STATE, JOINT_STATE, TRAJECTORY


@pytest.fixture
def bag(tmp_path):
    return lambda *parts: write_mcap(tmp_path / "a.mcap", sorted(m for p in parts for m in p))


def states(motion, topic="/joint_states", **options):
    return stream(topic, JOINT_STATE, motion.time_s, motion.readings, **options)


def test_counts_match_the_metadata_of_rosbag2s_own_bags(shared):
    paths = list((shared / "recordings" / "bags").rglob("metadata.yaml"))
    assert len(paths) == 10
    for path in paths:
        listed = yaml.safe_load(path.read_bytes())["rosbag2_bagfile_information"]
        found, damaged = read_topics(path.parent)
        assert not damaged
        assert {name: topic.count for name, topic in found.items()} == {
            each["topic_metadata"]["name"]: each["message_count"]
            for each in listed["topics_with_message_count"]
            if each["message_count"]
        }
        with pytest.raises(InputError, match=r"no joint states|not of an SO-101"):
            read_log(path.parent)


@pytest.mark.parametrize("epochs_ns", [(None, None), (5, 5), (5, None), (EPOCH_NS, 9 * 10**9)])
def test_zero_stamps_and_other_clocks(motion, bag, check_reads_as, epochs_ns):
    commands = stream("/cmd", JOINT_STATE, motion.time_s, motion.commands, epoch_ns=epochs_ns[1])
    check_reads_as(bag(states(motion, epoch_ns=epochs_ns[0]), commands), motion)


def test_an_array_in_another_order_is_matched_by_its_motion(motion, bag, check_reads_as):
    commands = stream("/commands", ARRAY, motion.time_s, motion.commands[:, np.argsort(JOINTS)])
    assert "commands elbow_flex, gripper" in check_reads_as(bag(states(motion), commands), motion)


def test_a_controllers_state_beats_its_input_and_joins_the_grippers(motion, bag, check_reads_as):
    time_s, arm = motion.time_s, motion.commands[:, :5]
    # Up to its reference's accelerations, it is laid out as a JointState is.
    reported = stream("/arm/controller_state", JOINT_STATE, time_s, arm, JOINTS[:5])
    path = bag(
        states(motion),
        [(ns, topic, CONTROLLER_STATE, data + bytes(64)) for ns, topic, _, data in reported],
        stream("/arm/joint_trajectory", TRAJECTORY, time_s, 0 * arm, JOINTS[:5]),
        stream("/gripper/commands", ARRAY, time_s, motion.commands[:, 5:]),
        [(EPOCH_NS, "/camera", "sensor_msgs/msg/Image", b"not to be decoded")],
    )
    check_reads_as(path, motion)


@pytest.mark.parametrize(("speeds", "quarter"), [(np.empty(0), 0.25), (np.zeros(6), 0.15625)])
def test_a_trajectory_is_interpolated_until_the_next_replaces_it(motion, bag, speeds, quarter):
    def trajectory(time_s, *points):
        return formats.message(time_s, "/arm", TRAJECTORY, formats.header(0), JOINTS, list(points))

    first = trajectory(
        0, formats.point(np.zeros(6), 0, speeds), formats.point(np.ones(6), 4, speeds)
    )
    second = trajectory(3, formats.point(np.full(6, -0.5)))
    goal = read_log(bag(states(motion), [first, second])).channels["elbow_flex_cmd"]
    assert np.interp([1, 2, 3.5], goal.time_s, goal.values) == pytest.approx([quarter, 0.5, -0.5])


def test_several_arms_need_a_choice(motion, bag, check_reads_as):
    other = motion.mapped(JointFrames(-np.ones(6), np.zeros(6)).arm_to_model)
    path = bag(driver(motion, ARRAY, space="/left"), driver(other, ARRAY, space="/right"))
    with pytest.raises(InputError, match="--state-topic: /left/joint_states, /right/joint_states"):
        read_log(path)
    check_reads_as(path, motion, ReadOptions(arm="left"))
    check_reads_as(path, other, ReadOptions(state_topic="right/joint_states"))


def test_a_leader_is_neither_the_state_nor_unasked_the_command(motion, bag, check_reads_as):
    path = bag(states(motion), states(replace(motion, readings=motion.commands), "/leader/js"))
    with pytest.raises(InputError, match=r"no commands for the arm.*/leader/js.*--command-topic"):
        read_log(path)
    check_reads_as(path, motion, ReadOptions(command_topics=("/leader/js",)))


def test_several_command_topics_need_a_choice(motion, bag):
    with pytest.raises(InputError, match="--command-topic: /arm/commands, /cmd"):
        read_log(bag(driver(motion), stream("/cmd", ARRAY, motion.time_s, motion.commands)))


@pytest.mark.parametrize("page_bytes", [512, 65536])
def test_sqlite_pages_of_any_size_give_whole_messages_only(motion, tmp_path, page_bytes):
    file = write_sqlite(tmp_path / "a", driver(motion)) / "a.db3"
    with closing(sqlite3.connect(file)) as database:
        database.executescript(f"PRAGMA page_size = {page_bytes}; VACUUM")
    whole, damaged = read_topics(file)
    assert (whole["/joint_states"].count, damaged) == (len(motion.time_s), [])
    file.write_bytes(file.read_bytes()[: -8 * 4096])
    kept = read_topics(file)[0]["/joint_states"].messages
    assert kept == whole["/joint_states"].messages[: len(kept)]


@pytest.mark.parametrize("storage", ["mcap", "sqlite"])
def test_a_file_cut_short_keeps_its_whole_messages(motion, tmp_path, storage):
    write = write_mcap if storage == "mcap" else write_sqlite
    path = write(tmp_path / ("a.mcap" if storage == "mcap" else "a"), driver(motion))
    file = path if path.is_file() else path / "a.db3"
    file.write_bytes(file.read_bytes()[: int(0.9 * file.stat().st_size)])
    recording = read_log(file)
    kept = recording.channels["elbow_flex_pos"].values
    assert 0.75 * len(motion.time_s) < len(kept) < len(motion.time_s)
    np.testing.assert_array_equal(kept, motion.readings[: len(kept), 2])
    assert "cut short" in recording.notes[0]
