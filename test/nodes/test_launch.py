"""The installed launch files and executables, through `ros2` itself."""

import json
import os
import signal
import subprocess

import mujoco
import pytest
from ament_index_python import get_packages_with_prefixes
from diagnostic_msgs.msg import DiagnosticArray
from rcl_interfaces.srv import GetParameters

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.logs.rosbag.reader import read_bag
from sim2real_calib.model.calibration import Calibration
from sim2real_calib.nodes import NODES

pytest.importorskip("launch_ros", reason="needs ROS 2's launch_ros, which has no wheel")
if "sim2real_calib" not in get_packages_with_prefixes():
    pytest.skip("needs the package built by colcon, and sourced", allow_module_level=True)

IN_A_GROUP = """<launch><group>
  <push_ros_namespace namespace="{namespace}"/>
  <include file="$(find-pkg-share sim2real_calib)/launch/recalibrate.launch.py">
    <arg name="history" value="{history}"/><arg name="config" value="{config}"/>
    <arg name="plan" value="short"/><arg name="start" value="true"/>
  </include>
</group></launch>"""

TWO_ARMS = """<launch>
  <arg name="use_rviz" default="false"/>
  <include file="$(find-pkg-share sim2real_calib)/launch/calibrate.launch.py">
    <arg name="namespace" value="{namespace}/left"/><arg name="virtual" value="true"/>
    <arg name="start" value="false"/>
  </include>
  <include file="$(find-pkg-share sim2real_calib)/launch/calibrate.launch.py">
    <arg name="namespace" value="{namespace}/right"/><arg name="payload" value="0.1"/>
    <arg name="virtual" value="$(var virtual)"/><arg name="start" value="false"/>
  </include>
</launch>"""

ARM_ON_A_PEDESTAL = """<include file="$(find-pkg-share sim2real_calib)/launch/calibrate.launch.py">
  <arg name="namespace" value="{namespace}/left"/><arg name="table_height_m" value="-0.2"/>
  <arg name="virtual" value="true"/><arg name="start" value="false"/>
</include>"""

ARM_ON_THE_TABLE = """<include file="$(find-pkg-share sim2real_calib)/launch/calibrate.launch.py">
  <arg name="namespace" value="{namespace}/right"/>
  <arg name="virtual" value="true"/><arg name="start" value="false"/>
</include>"""


@pytest.fixture
def ros2(graph):
    """Return a function that starts `ros2` as a terminal would, in a process group of its own."""

    def start(*words):
        graph.processes["ros2"] = subprocess.Popen(["ros2", *words], process_group=0)

    return start


@pytest.fixture
def config(tmp_path):
    """Return a function that writes a parameter file."""

    def write(nodes="/**", **parameters):
        section = {"ros__parameters": parameters}
        (path := tmp_path / "config.yaml").write_text(json.dumps({nodes: section}))
        return path

    return write


@pytest.fixture
def launch(ros2, graph):
    def start(name, **arguments):
        words = [f"{k}:={v}" for k, v in {"namespace": graph.namespace, **arguments}.items()]
        ros2("launch", "sim2real_calib", f"{name}.launch.py", *words)

    return start


def press_ctrl_c(graph):
    os.killpg(graph.processes["ros2"].pid, signal.SIGINT)


def test_one_launch_calibrates_an_arm_beside_other_diagnostics(graph, launch, tmp_path):
    publisher = graph.node.create_publisher(DiagnosticArray, "diagnostics", 10)
    graph.node.create_timer(0.5, lambda: publisher.publish(DiagnosticArray()))
    launch("calibrate", virtual="true", plan="short", out=tmp_path / "my arm")
    graph.until(lambda: graph.processes["ros2"].poll() is not None)
    assert graph.status("ros2") == 0
    assert read_bag(tmp_path / "my arm" / "bag").segments[-1].name == "return to rest"
    assert mujoco.MjModel.from_xml_path(str(tmp_path / "my arm" / "so101.xml")).nu == 6


def test_ctrl_c_parks_the_arm_and_keeps_the_bag(graph, launch, tmp_path, capfd):
    statuses = graph.latched("run_status")
    launch("calibrate", virtual="true", out=tmp_path / "out")
    graph.until(lambda: any(json.loads(text)["phase"] == "moving" for text in statuses))
    press_ctrl_c(graph)
    assert graph.status("ros2") == 1
    assert "parked" in capfd.readouterr().out
    assert "interrupted" in " ".join(read_bag(tmp_path / "out" / "bag").notes)


def test_arguments_outrank_the_config(graph, launch, config, tmp_path):
    own = config("/**/bridge", start=True, rate_hz=50)
    launch("calibrate", virtual="true", start="false", out=tmp_path / "out", config=own)
    start, rate = graph.call(
        "bridge/get_parameters", GetParameters, names=["start", "rate_hz"]
    ).values
    assert (start.bool_value, rate.integer_value) == (False, 50)
    assert json.loads(graph.until(graph.latched("run_status").copy)[-1])["phase"] == "waiting"
    press_ctrl_c(graph)
    assert graph.status("ros2") == 1


def test_a_misspelt_limit_starts_no_node(graph, launch, config, tmp_path, capfd):
    launch("calibrate", virtual="true", out=tmp_path / "out", config=config(table_hieght_m=0.1))
    assert graph.status("ros2") == 1
    output = capfd.readouterr().out
    assert "Did you mean table_height_m?" in output
    assert "process started" not in output


@pytest.mark.parametrize("name", ["calibrate", "recalibrate"])
def test_limits_apply_and_are_shown(graph, launch, tmp_path, capfd, name):
    folder = {"out" if name == "calibrate" else "history": tmp_path / "out"}
    limits = {"keep_in_m": "[-0.5, 0.6, -0.6, 0.6, 1]", "table_height_m": -1, "payload_kg": 0.12}
    launch(name, virtual="true", start="false", plan="short", **folder, **limits)
    arm = json.loads(graph.until(graph.latched("arm_description").copy)[0])
    assert [arm[key] for key in limits] == [[-0.5, 0.6, -0.6, 0.6, 1], -1, 0.12]
    output = []
    graph.until(lambda: output.append(capfd.readouterr().out) or "To begin" in "".join(output))
    assert "payload 0.12 kg; keep-in box back -0.5" in "".join(output)
    press_ctrl_c(graph)
    assert graph.status("ros2") == 1


@pytest.mark.parametrize("name", ["calibrate", "recalibrate", "monitor"])
def test_an_unknown_argument_starts_no_node(graph, launch, tmp_path, capfd, name):
    folder = {"out" if name == "calibrate" else "history": tmp_path / "out"}
    launch(name, modell="mine.xml", **folder)
    assert graph.status("ros2") == 1
    output = capfd.readouterr().out
    assert "Did you mean model?" in output
    assert "process started" not in output
    assert not (tmp_path / "out").exists()


def test_two_included_launches_get_a_folder_each(graph, ros2, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "robot.launch.xml").write_text(TWO_ARMS.format(namespace=graph.namespace))
    sides = [graph.latched(f"{side}/recording") for side in ("left", "right")]
    ros2("launch", path, "use_rviz:=true")
    graph.until(lambda: all(sides))
    left, right = (json.loads(texts[0]) for texts in sides)
    assert left["state"] == right["state"] == "open"
    assert left["bag"] != right["bag"]
    press_ctrl_c(graph)
    assert graph.status("ros2") == 1
    assert "Did you mean payload_kg?" in capfd.readouterr().out
    assert list(tmp_path.iterdir()) == [path]


def test_an_include_never_inherits_another_arms_limit(graph, ros2, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    text = f"<launch>{ARM_ON_A_PEDESTAL}{ARM_ON_THE_TABLE}</launch>"
    (path := tmp_path / "robot.launch.xml").write_text(text.format(namespace=graph.namespace))
    ros2("launch", path)
    assert graph.status("ros2") == 1
    assert "would inherit table_height_m from an earlier one" in capfd.readouterr().out


def test_grouped_includes_share_only_the_parents_limits(graph, ros2, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = f"<launch><group>{ARM_ON_A_PEDESTAL}</group><group>{ARM_ON_THE_TABLE}</group></launch>"
    (path := tmp_path / "robot.launch.xml").write_text(text.format(namespace=graph.namespace))
    sides = [graph.latched(f"{side}/arm_description") for side in ("left", "right")]
    ros2("launch", path, "payload_kg:=0.1")
    graph.until(lambda: all(sides))
    arms = [json.loads(texts[0]) for texts in sides]
    assert [(arm["table_height_m"], arm["payload_kg"]) for arm in arms] == [(-0.2, 0.1), (0, 0.1)]
    press_ctrl_c(graph)
    assert graph.status("ros2") == 1


def test_a_failing_node_fails_the_launch(graph, launch, tmp_path, capfd):
    launch("calibrate", out=tmp_path / "out")
    assert graph.status("ros2") == 1
    assert "give the arm's port" in capfd.readouterr().out
    assert not (tmp_path / "out").exists()


def test_an_included_recalibration_fits_a_changed_arm(graph, ros2, config, history, hidden_arm):
    late = hidden_arm.changed(joints={joint: {"delay_s": 0.06} for joint in JOINTS})
    (arm := history.root.with_name("arm.yaml")).write_text(late.to_yaml())
    own, old = config(virtual_arm=str(arm)), history.current
    (path := history.root.with_name("robot.launch.xml")).write_text(
        IN_A_GROUP.format(namespace=graph.namespace, history=history.root, config=own)
    )
    recordings = graph.latched("recording")
    ros2("launch", path)
    graph.until(lambda: len({json.loads(text)["bag"] for text in recordings}) == 2)
    assert graph.status("ros2") == 0
    assert history.current != old
    assert Calibration.load(history.current).values["delay"] == pytest.approx(0.06, abs=0.01)


def test_the_monitor_listens_until_ctrl_c(graph, launch, history):
    messages = []
    graph.node.create_subscription(DiagnosticArray, "diagnostics", messages.append, 10)
    launch("monitor", history=history.root, state_topic="readings")
    (row,) = graph.until(messages.copy)[0].status
    assert f"{graph.namespace}/readings" in row.message
    press_ctrl_c(graph)
    assert graph.status("ros2") == 0


@pytest.mark.parametrize("name", NODES)
def test_each_node_runs_alone(graph, ros2, tmp_path, name):
    words = ["-r", f"__ns:={graph.namespace}", "-p", f"out:={tmp_path}", "-p", "virtual_arm:=0"]
    ros2("run", "sim2real_calib", name, "--ros-args", *words)
    assert graph.call(f"{name}/get_parameters", GetParameters, names=["use_sim_time"]).values
    press_ctrl_c(graph)
    assert graph.status("ros2") == (name == "bridge")  # Its run was cancelled.
