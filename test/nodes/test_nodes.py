"""The nodes as processes, over DDS."""

import json
import os
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path
from queue import SimpleQueue

import mujoco
import pytest
import yaml
from rcl_interfaces.srv import DescribeParameters, ListParameters
from sensor_msgs.msg import JointState

from sim2real_calib.activity import Activity, ActivityConfig
from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arm.virtual.hidden import HiddenArm
from sim2real_calib.cli.demo import print_recovery
from sim2real_calib.cli.main import main
from sim2real_calib.errors import InputError
from sim2real_calib.logs.rosbag.reader import read_bag
from sim2real_calib.nodes import NODES
from sim2real_calib.nodes.group import config_folder, run_group


def phase(statuses):
    return json.loads(statuses[-1])["phase"] if statuses else None


def assert_config_lists_the_declared_parameters(graph, name):
    names = graph.call(f"{name}/list_parameters", ListParameters).result.names
    described = graph.call(f"{name}/describe_parameters", DescribeParameters, names=names)
    declared = {entry.name: entry.description for entry in described.descriptors}
    del declared["use_sim_time"], declared["start_type_description_service"]
    text = (config_folder() / f"{name}.yaml").read_text()
    assert declared.keys() == yaml.safe_load(text)["/**"]["ros__parameters"].keys()
    assert all(f"# {description}\n" in text for description in declared.values())


def test_the_four_nodes_calibrate_a_virtual_arm(graph, tmp_path, capsys):
    graph.start(*NODES, out=str(tmp_path), stay=True)
    statuses, recordings = graph.latched("run_status"), graph.latched("recording")
    graph.until(lambda: statuses and recordings)
    for name in NODES:
        assert_config_lists_the_declared_parameters(graph, name)
    assert phase(statuses) == "waiting"

    assert graph.call("start").success
    assert [graph.status(name) for name in NODES[:3]] == [0, 0, 0]
    recording = read_bag(tmp_path / "bag")
    assert recording.segments[-1].name == "return to rest"
    # No message was lost: only the reading that ends the run has no command.
    readings, commands = (len(recording.channels[f"gripper_{k}"].values) for k in ("pos", "cmd"))
    assert readings == commands + 1

    assert "°" in graph.until(graph.latched("calibration_summary").copy)[0]
    (mjcf,) = graph.until(graph.latched("calibrated_mjcf").copy)
    assert mjcf == (tmp_path / "so101.xml").read_text()
    assert mujoco.MjModel.from_xml_string(mjcf).nu == 6
    assert "never overwritten" in graph.call("calibrate").message

    print_recovery(HiddenArm.from_seed(0), tmp_path)
    table = capsys.readouterr().out
    assert "stiffness" in table
    assert "…" not in table


def test_any_publisher_can_command_and_the_stop_service_holds(graph, tmp_path):
    graph.start("bridge", "recorder", out=str(tmp_path), start=True)
    statuses, descriptions = graph.latched("run_status"), graph.latched("arm_description")
    graph.until(graph.latched("recording").copy)
    rest_rad = json.loads(graph.until(descriptions.copy)[0])["rest_rad"]
    publisher = graph.node.create_publisher(JointState, "joint_commands", 1)
    sent = []
    graph.node.create_subscription(JointState, "sent_commands", sent.append, 10)
    graph.node.create_timer(
        0.02, lambda: publisher.publish(JointState(name=JOINTS, position=rest_rad))
    )
    graph.until(lambda: len(sent) > 10)
    assert list(sent[-1].position) == pytest.approx(rest_rad)

    assert graph.call("stop").success
    graph.until(lambda: phase(statuses) == "holding")
    assert (graph.status("bridge"), graph.status("recorder")) == (1, 0)
    assert "emergency stop" in " ".join(read_bag(tmp_path / "bag").notes)


@pytest.mark.parametrize("victim", ["bridge", "recorder"])
def test_the_bag_survives_a_killed_node(graph, tmp_path, victim):
    graph.start(*NODES[:3], out=str(tmp_path), start=True, plan="full")  # It must not end first.

    def recorded():
        with suppress(InputError):
            return len(read_bag(tmp_path / "bag").channels["gripper_cmd"].values)
        return 0

    graph.until(lambda: recorded() > 50)
    before = recorded()
    graph.processes[victim].kill()
    graph.processes["recorder"].terminate()
    graph.status("recorder")
    assert recorded() >= before
    assert "The recording ends before the run did." in read_bag(tmp_path / "bag").notes
    for process in graph.processes.values():  # They would wait for the victim's acknowledgements.
        process.kill()


def test_a_second_arm_on_the_same_topics_cancels_the_run(graph, capfd):
    graph.node.create_publisher(JointState, "joint_states", 1)
    graph.start("bridge")
    assert graph.status("bridge") == 1
    assert "its own namespace. The arm was not moved." in capfd.readouterr().err


@pytest.mark.usefixtures("domain")
def test_one_failing_node_ends_the_others(tmp_path, capfd):
    (tmp_path / "so101.xml").write_text("an earlier calibration")
    assert run_group(f"/test_{os.getpid()}", {"virtual_arm": "0", "out": str(tmp_path)}) == 2
    assert "never overwritten" in capfd.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["an earlier calibration"]


def test_the_demo_refuses_a_folder_in_use(tmp_path, capsys):
    (tmp_path / "bag").mkdir()
    assert main(["demo", "--out", str(tmp_path)]) == 2
    assert "is in use" in capsys.readouterr().err


@pytest.mark.parametrize(("missing", "extra"), [("rclpy", "demo"), ("lerobot", "lerobot")])
def test_the_demo_names_the_extra_that_it_lacks(tmp_path, capsys, monkeypatch, missing, extra):
    monkeypatch.setitem(sys.modules, missing, None)
    assert main(["demo", "--out", str(tmp_path)]) == 1
    assert f'pip install ".[{extra}]"' in capsys.readouterr().err


def test_work_that_lasts_is_named_again(monkeypatch):
    monkeypatch.setattr("sim2real_calib.activity.ACTIVITY", ActivityConfig(repeat_every_s=0))
    lines = SimpleQueue()
    with closing(Activity(lines.put)) as activity:
        activity.begin("Fitting")
        assert lines.get_nowait() == "Fitting"
        assert lines.get(timeout=60).startswith("Fitting")


def test_the_launch_files_imports_need_nothing_from_pip():
    """`ros2 launch` runs in the system's interpreter, not in the nodes' environment."""
    subprocess.run(
        [sys.executable, "-S", "-c", "import sim2real_calib.nodes.arguments"],
        cwd=Path(__file__).parents[2],
        check=True,
    )
