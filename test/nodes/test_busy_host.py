"""The nodes on a host that stalls, and in a graph that has other publishers."""

import json
import signal
import time

import pytest
from sensor_msgs.msg import JointState

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.logs.rosbag.reader import read_bag
from sim2real_calib.nodes import NODES


def listen(graph, topic):
    messages = []
    graph.node.create_subscription(JointState, topic, messages.append, 2000)
    return messages


def test_the_arm_waits_for_the_calibration_node_and_survives_each_nodes_stall(graph, tmp_path):
    graph.start(*NODES[:3], out=str(tmp_path), start=True, await_calibration=True)
    statuses = graph.latched("run_status")
    commands, readings = listen(graph, "joint_commands"), listen(graph, "joint_states")
    graph.until(graph.latched("recording").copy)
    readings.clear()
    graph.until(lambda: len(readings) > 200)
    assert not commands

    graph.start("calibration", out=str(tmp_path))
    graph.until(lambda: len(commands) > 50)
    graph.processes["calibration"].terminate()  # Its fit is tested elsewhere.
    for name in NODES[:3]:
        graph.processes[name].send_signal(signal.SIGSTOP)
        time.sleep(1)
        graph.processes[name].send_signal(signal.SIGCONT)
        commands.clear()
        graph.until(lambda: len(commands) > 150)
    assert [graph.status(name) for name in NODES[:3]] == [0, 0, 0]
    graph.until(lambda: json.loads(statuses[-1])["phase"] == "parked")
    assert any(json.loads(status)["paused"] for status in statuses)
    assert read_bag(tmp_path / "bag").segments[-1].name == "return to rest"


@pytest.mark.parametrize("moving", [False, True])
def test_a_stray_publisher_of_readings_ends_the_run_and_every_node(graph, tmp_path, capfd, moving):
    def publish_strays():
        publisher = graph.node.create_publisher(JointState, "joint_states", 1)
        stray = JointState(name=JOINTS, position=[0.0] * 6)
        graph.node.create_timer(0.02, lambda: publisher.publish(stray))

    if not moving:
        publish_strays()
    sent = listen(graph, "sent_commands")
    # Discovery takes its own time, so a run that starts at once may move before it sees the stray.
    graph.start_group(virtual_arm="0", start=moving, out=str(tmp_path))
    if moving:
        graph.until(lambda: len(sent) > 50)
        publish_strays()
    assert graph.until(graph.processes["group"].poll) == 1
    ending = "The arm is parked" if moving else "The arm was not moved"
    assert f"joint_states. Give each arm its own namespace. {ending}" in capfd.readouterr().err
    assert (tmp_path / "bag").exists() == moving
