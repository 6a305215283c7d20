import numpy as np
import pytest

from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arm.virtual.stepped import play
from sim2real_calib.calibrate import calibrate
from sim2real_calib.drift.check import DriftCheck, DriftFinding
from sim2real_calib.drift.history import History
from sim2real_calib.drift.recalibrate import Watch, check_motion, refit
from sim2real_calib.logs.recording import Motion, Recording
from sim2real_calib.logs.rosbag.foreign import JointMessage
from sim2real_calib.model.calibration import Calibration


def test_only_the_same_change_three_times_is_drift():
    watch, log = Watch(30), Recording("log", {})
    heavy, rough = (
        DriftCheck([DriftFinding(kind, None, kind)]) for kind in ("payload", "friction")
    )
    for check in (heavy, heavy, rough, heavy, DriftCheck(), heavy):
        assert not watch.score(log, check)
        assert not watch.drift
    refits = [len(watch.score(log, heavy)) for _ in range(6)]
    assert refits == [0, 3, 0, 0, 0, 7]
    assert watch.status == "The arm has changed. payload"


def test_a_lasting_change_is_refitted_from_ordinary_motion(
    calibrated, hidden_arm, save_log, tmp_path
):
    history, watch = History(tmp_path), Watch(10)
    history.offer(calibrated, [])
    before = history.current
    angles = np.outer(np.arange(2100) / 50, [1.1, 1.7, 2.3, 2.9, 3.1, 1.3])
    commands_rad = [0, -0.5, -0.6, 0.2, 0, 0] + 0.3 * np.sin(angles) + 0.05 * np.sin(3.3 * angles)
    log = play(hidden_arm.changed(payload_kg=0.12), commands_rad, 50)
    names = tuple(f"{joint}_joint" for joint in JOINTS[::-1])  # Another driver's names and order.
    for time_s, sent_rad, read_rad in zip(*vars(log).values(), strict=True):
        stamp_ns = round(1e9 * (1 + time_s))
        watch.add("pos", JointMessage(stamp_ns, names, tuple(read_rad[::-1])), 0)
        watch.add("cmd", JointMessage(0, (), tuple(sent_rad)), stamp_ns)
        if taken := watch.take():
            due = watch.score(taken, check_motion(before, taken, print))
    assert [finding.kind for finding in watch.drift] == ["payload"]

    assert "is now current" in refit(history, due, watch.drift, None, print)
    old, new = map(Calibration.load, (before, history.current))
    assert new.values["payload"] == pytest.approx(0.12, abs=0.015)
    assert new.offsets_rad == pytest.approx(old.offsets_rad, abs=0.03)

    later = play(hidden_arm.changed(payload_kg=0.12), 0.9 * commands_rad[:700], 50)
    time_s, sent_rad, read_rad = vars(later).values()
    log = save_log(Motion(time_s, sent_rad, time_s, read_rad))
    calibrate([log], tmp_path / "next", prior=history.current)
    assert Calibration.load(tmp_path / "next").values["payload"] == pytest.approx(0.12, abs=0.015)
