"""The nodes with a history, over DDS."""

import json

import pytest
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus
from sensor_msgs.msg import JointState

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.excitation.simulate import record_virtual
from sim2real_calib.model.calibration import Calibration


def test_from_a_change_to_the_newly_published_model(graph, history, hidden_arm, tmp_path):
    """The calibration node's part in the two runs of recalibrate.launch.py."""
    late = hidden_arm.changed(joints={joint: {"delay_s": 0.06} for joint in JOINTS})
    record_virtual(late, bag := tmp_path / "probe" / "bag", "short")
    shared = {"history": str(history.root), "stay": True}
    old, models = history.current, graph.latched("calibrated_mjcf")

    graph.start("calibration", task="check", out=str(tmp_path / "probe"), **shared)
    graph.until(models.copy)
    graph.announce(bag)
    assert graph.status("calibration") == 0
    check = json.loads((tmp_path / "probe" / "check.json").read_text())
    assert check["verdict"] == "changed"
    assert "delay" in check["summary"]

    graph.start("calibration", out=str(new := history.new_folder()), **shared)
    graph.until(lambda: models[-1] != (old / "so101.xml").read_text())
    assert history.current == new
    assert models[-1] == (new / "so101.xml").read_text()
    assert Calibration.load(new).values["delay"] == pytest.approx(0.06, abs=0.01)

    history.roll_back()
    graph.until(lambda: models[-1] == (old / "so101.xml").read_text())


def test_the_monitor_reports_and_never_commands(graph, history):
    rows, readings = [], {"joint_states": {}, "model_joint_states": {}}

    def on_diagnostics(message):
        rows.extend(row for row in message.status if row.name == "drift")

    graph.node.create_subscription(DiagnosticArray, "diagnostics", on_diagnostics, 100)
    graph.start("calibration", task="monitor", history=str(history.root))
    graph.start("bridge", rviz_calibration=str(history.root / "current"))
    graph.until(rows.copy)
    graph.until(lambda: "motion that can tell" in rows[-1].message)
    assert rows[-1].level == DiagnosticStatus.OK
    assert graph.node.count_publishers("joint_commands") == 0

    for topic, own in readings.items():
        graph.node.create_subscription(
            JointState, topic, lambda m, own=own: own.update({str(m.header.stamp): m.position}), 10
        )
    arm, model = readings.values()
    stamp = graph.until(lambda: arm.keys() & model.keys()).pop()
    offsets_rad = Calibration.load(history.current).offsets_rad
    assert list(model[stamp]) == pytest.approx(arm[stamp] + offsets_rad)


@pytest.mark.parametrize("mistake", ["history", "model"])
def test_what_a_fit_would_refuse_is_refused_before_the_node_is_ready(
    graph, calibrated, tmp_path, capfd, mistake
):
    given, cause = {
        "history": (calibrated, "is a calibration"),
        "model": (calibrated / "so101.xml", "already calibrated"),
    }[mistake]
    graph.start("calibration", out=str(tmp_path), **{mistake: str(given)})
    assert graph.status("calibration") == 2
    messages = capfd.readouterr().err
    assert cause in messages
    assert "waits for a recording" not in messages
