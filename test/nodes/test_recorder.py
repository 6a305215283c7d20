"""The recorder among other publishers. The test stands in for the bridge."""

import json

import numpy as np
import pytest
from diagnostic_msgs.msg import DiagnosticArray
from rclpy.qos import DurabilityPolicy, QoSProfile
from sensor_msgs.msg import JointState
from std_msgs.msg import String

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.logs.rosbag import topics
from sim2real_calib.logs.rosbag.reader import read_topics
from sim2real_calib.logs.rosbag.topics import (
    Diagnostic,
    JointSample,
    encode_diagnostics,
    encode_document,
)

TYPES = {
    topics.JOINT_STATE: JointState,
    topics.DIAGNOSTIC_ARRAY: DiagnosticArray,
    topics.STRING: String,
}
REPORT = encode_diagnostics(0, [Diagnostic(joint, {"voltage_v": 12}) for joint in JOINTS])
READING = JointSample(0, *np.zeros((3, 6))).encode()


@pytest.fixture
def publish(graph, tmp_path):
    """Start a recorder, and return a function that publishes to it."""
    graph.start("recorder", out=str(tmp_path))
    qos = QoSProfile(depth=1000, durability=DurabilityPolicy.TRANSIENT_LOCAL)
    publishers = {
        topic: graph.node.create_publisher(TYPES[topic.type], topic.name, qos)
        for topic in topics.RECORDED
    }
    graph.until(lambda: all(each.get_subscription_count() for each in publishers.values()))

    def publish(topic, data):
        publishers[topic].publish(data)

    publish(topics.DESCRIPTION, encode_document({"format": 1}))
    reports = graph.node.create_timer(0.1, lambda: publish(topics.DIAGNOSTICS, REPORT))
    graph.until(graph.latched("recording").copy)
    reports.cancel()
    return publish


def test_it_keeps_the_whole_run_and_closes_while_others_publish(graph, publish, tmp_path):
    def chatter():
        publish(topics.DIAGNOSTICS, encode_diagnostics(0, [Diagnostic("camera", {"fps": 30})]))
        publish(topics.STATES, JointSample(0, np.zeros(6)).encode())
        publish(topics.PLAN, topics.encode_text("Fetch the cup."))

    recordings = graph.latched("recording")
    graph.node.create_timer(0.1, chatter)
    chatter()
    for _ in range(300):
        publish(topics.STATES, READING)
        publish(topics.SENT_COMMANDS, JointSample(0, np.zeros(6)).encode())
    publish(topics.RUN_STATUS, encode_document({"phase": "parked", "cause": ""}))
    graph.until(lambda: any(json.loads(text)["state"] == "complete" for text in recordings))
    assert graph.status("recorder") == 0
    found, _ = read_topics(tmp_path / "bag")
    assert found["/joint_states"].count == found["/sent_commands"].count == 300
    assert not any(b"camera" in data for data in found["/diagnostics"].messages)
    assert "/plan" not in found


def test_it_heeds_sigterm_while_readings_keep_coming(graph, publish):
    graph.node.create_timer(0.05, lambda: publish(topics.STATES, READING))
    graph.processes["recorder"].terminate()
    graph.until(lambda: graph.processes["recorder"].poll() is not None)
    assert graph.status("recorder") == 0
