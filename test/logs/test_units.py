from dataclasses import replace

import numpy as np
import pytest

from scenarios.formats import (
    ARM,
    MODEL_NAMES,
    every_format,
    in_units,
    write_data_set,
    write_sage,
    write_table,
)
from sim2real_calib.arm.lerobot_calibration import ArmCalibration
from sim2real_calib.arm.robot import JointFrames
from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.arm.sts3215 import RAD_PER_TICK
from sim2real_calib.errors import InputError
from sim2real_calib.logs.options import ReadOptions
from sim2real_calib.logs.read import read_log
from sim2real_calib.logs.recording import arm_motion
from sim2real_calib.logs.screening import screen


def changed(motion, change):
    return replace(motion, commands=change(motion.commands), readings=change(motion.readings))


def with_calibration(tmp_path, arm=ARM, units=None, **gripper):
    arm = ArmCalibration((*arm.joints[:-1], replace(arm.joints[-1], **gripper)))
    (tmp_path / "arm.json").write_text(arm.to_json())
    return ReadOptions(units=units, lerobot_calibration=tmp_path / "arm.json")


def test_every_format_unit_and_joint_order_reads_alike(motion, tmp_path, check_reads_as):
    for path in every_format(tmp_path, motion).values():
        check_reads_as(path, motion)


@pytest.mark.parametrize(("units", "decimals"), [("degrees", 2), ("normalised", 2), ("radians", 3)])
def test_rounded_values_keep_their_unit(motion, tmp_path, units, decimals):
    rounded = changed(in_units(motion, units), lambda values: values.round(decimals))
    found = arm_motion(read_log(write_table(tmp_path / "a.csv", rounded)))
    np.testing.assert_allclose(found.readings, motion.readings, atol=RAD_PER_TICK / 2)


def test_the_steps_give_each_range(motion, tmp_path):
    recording = read_log(write_table(tmp_path / "a.csv", in_units(motion, "normalised")))
    assert [*recording.half_ranges_rad.values()] == pytest.approx(ARM.half_range_rad)
    assert "-100..100, from the encoder's step" in recording.notes[0]


@pytest.mark.parametrize("decimals", [0, 1])
def test_values_without_steps_inside_100_need_their_unit(motion, tmp_path, decimals):
    coarse = changed(in_units(motion, "normalised"), lambda values: values.round(decimals))
    log = write_table(tmp_path / "a.csv", coarse)
    with pytest.raises(InputError, match="--units degrees or --units normalised"):
        read_log(log)
    with pytest.raises(InputError, match="Give --lerobot-calibration"):
        read_log(log, ReadOptions(units="normalised"))
    found = arm_motion(read_log(log, with_calibration(tmp_path, units="normalised")))
    np.testing.assert_allclose(found.readings, motion.readings, atol=0.016)


def test_options_that_contradict_the_steps_are_refused(motion, tmp_path):
    log = write_table(tmp_path / "a.csv", in_units(motion, "normalised"))
    with pytest.raises(InputError, match="in normalised units, not degrees"):
        read_log(log, ReadOptions(units="degrees"))
    with pytest.raises(InputError, match="gripper a range of 1480 ticks, and the file 1500"):
        read_log(log, with_calibration(tmp_path, range_min=2000, range_max=3500))


def test_a_gripper_in_percent_beside_degrees_takes_its_range_from_the_file(motion, tmp_path):
    held = changed(in_units(motion, "degrees"), lambda x: np.c_[x[:, :5], np.linspace(50, 50, 500)])
    held.readings[-1, -1] = 100
    options = with_calibration(tmp_path, range_min=2014, range_max=3528)
    values = (
        read_log(write_data_set(tmp_path / "a", [held]), options).channels["gripper_pos"].values
    )
    assert values[[0, -1]] == pytest.approx([0, 757 * RAD_PER_TICK])


def test_a_gripper_that_counts_to_pi_is_a_share_of_its_range(motion, tmp_path, check_reads_as):
    log = changed(
        motion, lambda x: np.c_[x[:, :5], (1 + x[:, 5] / ARM.half_range_rad[5]) * np.pi / 2]
    )
    assert "0..3.14" in check_reads_as(write_table(tmp_path / "a.csv", log), motion)


@pytest.mark.parametrize("direction", [1, -1])
def test_the_old_zero_is_converted(motion, tmp_path, check_reads_as, direction):
    new = motion.mapped(
        JointFrames(np.ones(6), np.array([0, -512, 512, 0, 0, 0]) * RAD_PER_TICK).arm_to_model
    )
    old = new.mapped(
        JointFrames(
            np.array([1, -direction, 1, 1, 1, 1]), np.r_[0, direction, 1, 0, 0, 0] * np.pi / 2
        ).arm_to_model
    )
    assert "old zero" in check_reads_as(write_table(tmp_path / "a.csv", old), new)


def test_a_joint_that_crosses_the_seam_is_named_and_not_fitted(motion, tmp_path):
    wrapped = changed(in_units(motion, "ticks"), lambda x: (x + np.r_[0, 0, 0, 0, 2040, 0]) % 4096)
    (recording,), (found,) = screen([read_log(write_table(tmp_path / "a.csv", wrapped))], 1)
    assert "seam at 4095/0: wrist_roll." in " ".join(recording.notes)
    assert np.isnan(found.readings).all(axis=0).tolist() == [j == "wrist_roll" for j in JOINTS]
    assert np.abs(np.diff(found.commands[:, 4])).max() < 0.1


def test_a_gripper_without_commands_is_named(motion, tmp_path):
    log = write_table(tmp_path / "a.csv", motion)
    log.write_text(log.read_text().replace("gripper_cmd", "other"))
    (recording,), _ = screen([read_log(log)], 1)
    assert recording.notes == ("The gripper is not fitted, because the log has only gripper_pos.",)


def test_a_missing_column_is_named_as_the_log_would_name_it(motion, tmp_path):
    log = write_table(tmp_path / "a b.csv", motion, MODEL_NAMES)
    log.write_text(log.read_text().replace("Elbow_pos", "other"))
    with pytest.raises(InputError, match=r"^[^:]*a b\.csv: it has no values for elbow_pos$"):
        read_log(log)


@pytest.mark.parametrize("separator", [";", "\t", ", "])
def test_a_sage_run_may_have_been_through_a_spreadsheet(
    motion, tmp_path, check_reads_as, separator
):
    path = write_sage(tmp_path / "run", motion) / "control.csv"
    header, *lines = [separator.join(line.split(",", 2)) for line in path.read_text().splitlines()]
    path.write_text("\n".join([header.title(), 2 * separator, *lines]))
    check_reads_as(path.parent, motion)


def test_ticks_beyond_a_turn_are_refused(motion, tmp_path):
    ticks = in_units(motion, "ticks")
    ticks.readings[-1, 0] = 4161
    with pytest.raises(InputError, match="Phase bit 4"):
        read_log(write_table(tmp_path / "a.csv", ticks))


def test_what_was_assumed_is_stated_as_fields(motion, tmp_path):
    ticks = write_table(tmp_path / "a.csv", in_units(motion, "ticks"))
    assert read_log(ticks).zero_at_half_turn
    assert not read_log(ticks, with_calibration(tmp_path)).zero_at_half_turn

    still_roll = motion.mapped(lambda angles: angles * [1, 1, 1, 1, 0, 1])
    shares = write_table(tmp_path / "b.csv", in_units(still_roll, "normalised"))
    assert read_log(shares).assumed_ranges == ("wrist_roll",)
    assert read_log(shares, with_calibration(tmp_path)).assumed_ranges == ()
