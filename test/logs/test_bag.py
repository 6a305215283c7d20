import shutil
from contextlib import closing
from functools import partial

import numpy as np
import pytest
from rosbags.highlevel import AnyReader

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arm.virtual.arm import VirtualArm
from sim2real_calib.arm.virtual.hidden import HiddenArm
from sim2real_calib.errors import InputError
from sim2real_calib.excitation.simulate import SimulatedRun, record_virtual
from sim2real_calib.logs.rosbag import topics
from sim2real_calib.logs.rosbag.reader import read_bag, read_topics, to_recording
from sim2real_calib.logs.rosbag.topics import JointSample
from sim2real_calib.logs.rosbag.writer import BagWriter, Rosbag2Storage

HIDDEN = HiddenArm.from_seed(0)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    bag = tmp_path_factory.mktemp("recorded") / "bag"
    return bag, record_virtual(HIDDEN, bag, "short")


def assert_same(one, other):
    assert (one.segments, one.registers, one.notes) == (
        other.segments,
        other.registers,
        other.notes,
    )
    for name, channel in other.channels.items():
        np.testing.assert_array_equal(one.channels[name].time_s, channel.time_s)
        np.testing.assert_array_equal(one.channels[name].values, channel.values)


def test_a_bag_holds_the_whole_recording(recorded):
    bag, original = recorded
    recording = read_bag(bag)
    assert_same(recording, original)
    assert recording.supply_v == HIDDEN.supply_v
    assert recording.registers["elbow_flex"]["P_Coefficient"] == HIDDEN.p_gain
    assert recording.notes == ()


def test_stamps_are_those_of_the_wire_to_the_cycle():
    arm = VirtualArm(HIDDEN)
    run = SimulatedRun(arm, "short")
    wire = [(arm.get(2, "Goal_Position"), arm.get(2, "Present_Position")) for _ in run][1:-1]
    channels = run.recording().channels
    for name, ticks in zip(("cmd", "pos"), np.transpose(wire), strict=True):
        channel = channels[f"elbow_flex_{name}"]
        expected_rad = arm.calibration.to_rad(ticks[:, np.newaxis])[:, 2]
        np.testing.assert_array_equal(channel.values[: len(wire)], expected_rad)
        assert channel.time_s[: len(wire)] == pytest.approx(0.01 * np.arange(len(wire)))


def test_segments_lie_where_their_commands_are(recorded):
    _, recording = recorded
    channel = recording.channels["shoulder_pan_cmd"]
    first, second = (
        np.interp(segment.start_s + np.arange(0, 1.4, 0.01), channel.time_s, channel.values)
        for segment in recording.segments
        if segment.role == "repeat"
    )
    assert np.ptp(first[:25]) == 0  # The pause at its start.
    assert np.ptp(first) > 0.1
    assert first == pytest.approx(second, abs=0.003)


def test_another_reader_accepts_the_bag(recorded):
    with AnyReader([recorded[0]]) as reader:
        messages = [
            (c.topic, reader.deserialize(data, c.msgtype)) for c, _, data in reader.messages()
        ]
        assert len(messages) == reader.message_count
    assert {topic for topic, _ in messages} == {f"/{topic.name}" for topic in topics.RECORDED}
    assert tuple(dict(messages)["/joint_states"].name) == JOINTS


@pytest.mark.parametrize("share", [0.5, 0.7, 0.9])
def test_a_bag_cut_short_is_read_up_to_the_cut(recorded, tmp_path, share):
    bag, original = recorded
    data = (bag / "bag_0.mcap").read_bytes()
    (tmp_path / "bag_0.mcap").write_bytes(data[: int(share * len(data))])
    recording = read_bag(tmp_path)
    kept, whole = (r.channels["elbow_flex_pos"].values for r in (recording, original))
    assert len(kept) > (share - 0.1) * len(whole)
    np.testing.assert_array_equal(kept, whole[: len(kept)])
    assert "cut short" in recording.notes[0]


def test_a_killed_writer_loses_a_fifth_of_a_second_at_most(tmp_path):
    with closing(BagWriter(tmp_path / "bag")) as writer:
        for stamp_ns in range(0, 2_990_000_001, 10_000_000):
            writer.write(topics.STATES, JointSample(stamp_ns, np.zeros(6)).encode(), stamp_ns)
        on_disk, _ = read_topics(tmp_path / "bag")
    assert on_disk["/joint_states"].count >= 300 - 20


def test_a_stopped_run_names_its_cause_and_leaves_out_its_last_moments(tmp_path):
    run = SimulatedRun(VirtualArm(HIDDEN), "short")
    for _ in run:
        if run.bus.now() > 7:
            run.bridge.run.interrupt(False)
    run.write_bag(tmp_path / "bag")
    recording = read_bag(tmp_path / "bag")
    assert recording.notes == ("The run stopped early: The run was interrupted.",)
    assert recording.segments[-1].end_s == pytest.approx(5.5, abs=0.05)


@pytest.mark.parametrize("joints", [JOINTS, JOINTS[::-1], ("wheel",)])
def test_another_nodes_joint_states_are_left_out(recorded, joints):
    bag, original = recorded
    found, _ = read_topics(bag)
    messages = {topic: found[f"/{topic.name}"].messages for topic in topics.RECORDED}
    stamp_ns = JointSample.decode(messages[topics.STATES][100]).stamp_ns + 1
    rival = JointSample(stamp_ns, np.ones(len(joints)), joints=joints)
    messages[topics.STATES].append(rival.encode())
    assert_same(to_recording("bag", messages), original)


def test_another_nodes_diagnostics_are_left_out(recorded):
    bag, original = recorded
    found, _ = read_topics(bag)
    messages = {topic: found[f"/{topic.name}"].messages for topic in topics.RECORDED}
    for values in ({"force_n": 3}, {"voltage_v": 24}):
        report = topics.encode_diagnostics(0, [topics.Diagnostic("gripper", values)])
        messages[topics.DIAGNOSTICS] += 1000 * [report]
    assert to_recording("bag", messages).supply_v == original.supply_v


def test_what_a_run_noted_is_a_note_of_its_recording(recorded):
    bag, original = recorded
    found, _ = read_topics(bag)
    messages = {topic: found[f"/{topic.name}"].messages for topic in topics.RECORDED}
    status = {"phase": "parked", "notes": ["The roll met its stop."]}
    messages[topics.RUN_STATUS].append(topics.encode_document(status))
    assert to_recording("bag", messages).notes == (*original.notes, "The roll met its stop.")


def test_an_existing_bag_is_never_overwritten(recorded):
    bag, original = recorded
    with pytest.raises(InputError, match="never overwritten"):
        BagWriter(bag)
    assert_same(read_bag(bag), original)


def test_a_bag_without_motion_leaves_nothing_behind(tmp_path):
    BagWriter(tmp_path / "out" / "bag").close()
    assert not any(tmp_path.iterdir())


def test_a_later_format_is_refused(recorded, monkeypatch):
    monkeypatch.setattr(topics, "FORMAT", 0)
    with pytest.raises(InputError, match="has bag format 1"):
        read_bag(recorded[0])


@pytest.mark.parametrize(
    ("name", "cause"),
    [("a.mcap", "damaged or empty"), ("a.db3", "damaged or empty"), ("a.txt", "not a bag")],
)
def test_other_files_are_refused(tmp_path, name, cause):
    shutil.copy(__file__, tmp_path / name)
    with pytest.raises(InputError, match=cause):
        read_bag(tmp_path)


@pytest.mark.parametrize("storage_id", ["mcap", "sqlite3"])
def test_rosbag2_py_writes_the_same_recording(recorded, tmp_path, storage_id):
    pytest.importorskip("rosbag2_py")
    bag, original = recorded
    found, _ = read_topics(bag)
    storage = partial(Rosbag2Storage, storage_id=storage_id)
    with closing(BagWriter(tmp_path / "copy", storage)) as writer:
        for topic in topics.RECORDED:
            for stamp_ns, data in enumerate(found[f"/{topic.name}"].messages, 1):
                writer.write(topic, data, stamp_ns)
    assert_same(read_bag(tmp_path / "copy"), original)
