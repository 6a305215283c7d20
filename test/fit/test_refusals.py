"""The refusals and notes that only rare logs and files reach."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from sim2real_calib.arm.so101 import JOINTS, MJCF_PATH
from sim2real_calib.calibrate import fit_recordings
from sim2real_calib.cli.main import main
from sim2real_calib.errors import InputError
from sim2real_calib.fit.grade import grade_recordings
from sim2real_calib.logs.options import ReadOptions
from sim2real_calib.logs.read import read_log
from sim2real_calib.logs.recording import Channel, Recording, Segment
from sim2real_calib.logs.screening import screen
from sim2real_calib.logs.windows import WINDOWS, Exclusion
from sim2real_calib.model.base import BaseModel
from sim2real_calib.results.folder import StoredFit


def waves(duration_s=10.0, rate_hz=50, phase=0.0, **changes):
    """Return a log whose joints lag their commands, with some channels changed or left out."""
    time_s = np.arange(0, duration_s, 1 / rate_hz)
    values = {
        f"{joint}_{kind}": 0.5 * np.sin((1 + index / 3) * (time_s - lag_s) + phase)
        for index, joint in enumerate(JOINTS)
        for kind, lag_s in (("cmd", 0), ("pos", 0.07))
    }
    values |= {name: change and change(values[name]) for name, change in changes.items()}
    return Recording("log", {n: Channel(time_s, v) for n, v in values.items() if v is not None})


def with_gain(log, gain):
    names = ("Homing_Offset", "Min_Position_Limit", "Max_Position_Limit", "D_Coefficient")
    registers = dict.fromkeys(names, 0) | {"P_Coefficient": gain}
    return replace(log, registers=dict.fromkeys(JOINTS, registers))


def resumed_days_later(log):
    def moved(channel):
        return Channel(channel.time_s + 2e5 * (channel.time_s > 5), channel.values)

    return replace(log, channels={name: moved(each) for name, each in log.channels.items()})


@pytest.mark.parametrize(
    ("logs", "validate", "cause"),
    [
        ([waves(**dict.fromkeys(waves().channels, np.zeros_like))], [], "nothing can be fitted"),
        ([waves(elbow_flex_pos=None)], [], "no values for elbow_flex_pos"),
        ([waves(elbow_flex_cmd=lambda v: 100 * v)], [], "which no joint can"),
        ([waves(0.01)], [], "only one time stamp"),
        ([resumed_days_later(waves())], [], "more than 24 hours"),
        ([waves()], [waves(1.2, phase=1)], "too short to score"),
        ([with_gain(waves(), 16), with_gain(waves(phase=1), 32)], [], "another P_Coefficient"),
    ],
)
def test_logs_that_cannot_be_fitted_are_refused_before_the_search(logs, validate, cause):
    with pytest.raises(InputError, match=cause):
        fit_recordings(logs, validate, base=BaseModel.load(), progress=pytest.fail)


@pytest.mark.parametrize(
    ("changes", "note"),
    [
        ({"gripper_pos": None}, "has only gripper_cmd"),
        ({"wrist_roll_pos": lambda v: (v + 6) % (2 * np.pi) - np.pi}, "seam at 4095/0: wrist_roll"),
        ({"elbow_flex_pos": np.zeros_like}, "does not follow the command: elbow_flex"),
    ],
)
def test_a_joint_that_cannot_be_fitted_is_named_and_left_out(changes, note):
    (recording,), (motion,) = screen([waves(**changes)], 1)
    assert any(note in each for each in recording.notes)
    joint = next(iter(changes)).removesuffix("_pos")
    assert np.isnan(motion.readings).all(axis=0).tolist() == [each == joint for each in JOINTS]


def test_a_log_that_is_all_contact_is_refused_with_its_joint(monkeypatch):
    held = [Exclusion(0, 0, 10, "stall", "elbow_flex")]
    monkeypatch.setattr("sim2real_calib.fit.problem.ArmProblem.find_contacts", lambda *_: held)
    with pytest.raises(InputError, match="all the motion looks like contact, at elbow_flex"):
        fit_recordings([waves()], base=BaseModel.load())


def test_a_pause_between_segments_is_not_graded_as_motion():
    segments = (Segment("before", 1, 6, "fit"), Segment("after", 16, 21, "fit"))
    grade = grade_recordings([replace(waves(22), segments=segments)])
    assert grade.duration_s == pytest.approx(2 * (5 + WINDOWS.lead_in_s), abs=0.3)


def test_a_gripper_that_reads_well_below_zero_is_no_share_of_its_range(virtual_motion, save_log):
    readings = virtual_motion.readings.copy()
    readings[:, -1] = 0.5 * (readings[:, -1] - readings[:, -1].min()) - 0.4
    log = read_log(save_log(replace(virtual_motion, readings=readings)))
    # As any angle is, it is rescaled so that a step is one tick.
    assert log.channels["gripper_pos"].values == pytest.approx(2 * readings[:, -1], abs=1e-3)


def test_read_options_take_strings(virtual_motion, save_log):
    assert ReadOptions(command_topics="/goal").command_topics == ("/goal",)
    with pytest.raises(InputError, match=r"none\.json"):
        read_log(save_log(virtual_motion), ReadOptions(lerobot_calibration="none.json"))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"wrist_roll"', '"roll"', "must have the hinges"),
        ("</actuator>", '<motor joint="gripper"/></actuator>', "one actuator for each joint"),
    ],
)
def test_a_model_of_another_arm_is_refused(tmp_path, old, new, cause):
    (path := tmp_path / "own.xml").write_text(MJCF_PATH.read_text().replace(old, new))
    with pytest.raises(InputError, match=cause):
        BaseModel.load(path)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--seed", "-1"], "must not be negative"),
        (["--cost-curves"], "--cost-curves needs --parameters"),
        (["--parameters", "p.yaml", "--prior", "old"], "--prior does not go with --parameters"),
        (["--model", "none.xml"], "no such file"),
        (["--prior", "none"], "cannot read the calibration"),
    ],
)
def test_options_are_refused_before_any_log_is_read(tmp_path, capsys, options, cause):
    assert main(["fit", "unread.csv", "--out", str(tmp_path), *options]) == 2
    assert cause in capsys.readouterr().err


def test_a_folder_whose_files_disagree_is_refused(calibrated, tmp_path):
    folder = shutil.copytree(calibrated, tmp_path / "copy", ignore=shutil.ignore_patterns("bag"))
    manifest = json.loads((path := folder / "calibration.json").read_text())
    path.write_text(json.dumps(manifest | {"logs": []}))
    with pytest.raises(InputError, match="does not describe the logs"):
        StoredFit.load(folder)
    np.savez(folder / "motion.npz", other=[1])
    with pytest.raises(InputError, match="not a calibration's motion"):
        StoredFit.load(folder)
    manifest["joints"]["gripper"]["sign"] = 0
    path.write_text(json.dumps(manifest))
    with pytest.raises(InputError, match="each sign 1 or -1"):
        StoredFit.load(folder)
