import json
from dataclasses import replace

import mujoco
import numpy as np
import pytest

from sim2real_calib.arm.robot import JointFrames
from sim2real_calib.arm.so101 import JOINTS, MJCF_PATH
from sim2real_calib.arm.sts3215 import RAD_PER_TICK
from sim2real_calib.arm.virtual.motor import truth
from sim2real_calib.fit.pipeline import fit_recordings
from sim2real_calib.fit.score import errors_deg
from sim2real_calib.logs.read import read_log
from sim2real_calib.logs.recording import Channel, Motion
from sim2real_calib.model.base import BaseModel
from sim2real_calib.model.calibration import Calibration
from sim2real_calib.model.replay import replay_mjcf


def fit(*paths, **options):
    return fit_recordings([read_log(path) for path in paths], base=BaseModel.load(), **options)


def column(hidden, field):
    return np.array([getattr(joint, field) for joint in truth(hidden).values()])


def test_the_virtual_arms_hidden_values_are_recovered(calibrated, hidden_arm):
    values = Calibration.load(calibrated).values
    offsets_rad = column(hidden_arm, "offset_rad")
    assert values["offset"][1:4] == pytest.approx(offsets_rad[1:4], abs=np.radians(2.5))
    assert values["payload"] == pytest.approx(0.05, abs=0.01)
    assert values["delay"] == pytest.approx(column(hidden_arm, "delay_s"), abs=0.004)
    assert values["acceleration"] == pytest.approx(39, rel=0.08)
    for name, field, tolerance in (
        ("stiffness", "stiffness_nm_rad", 0.12),
        ("damping", "damping_nms_rad", 0.12),
        ("armature", "armature_kgm2", 0.35),
        ("friction", "friction_nm", 0.35),
    ):
        assert values[name][:5] == pytest.approx(column(hidden_arm, field)[:5], rel=tolerance)


def test_held_out_error_falls_to_the_encoders_step(calibrated):
    errors = json.loads((calibrated / "calibration.json").read_text())["held_out"]["error_deg"]
    assert errors["full"]["arm"] < 0.1 < 2 < errors["stock"]["arm"]
    assert errors["drop_in"]["arm"] < 0.25


def test_an_error_of_one_bus_cycle_in_the_stamps_shows_in_the_delay(virtual_bag, calibrated):
    shift_s = 0.01
    recording = read_log(virtual_bag)
    channels = {
        name: Channel(channel.time_s + shift_s * name.endswith("_pos"), channel.values)
        for name, channel in recording.channels.items()
    }
    result = fit_recordings([replace(recording, channels=channels)], base=BaseModel.load())
    later_s = result.calibration.values["delay"] - Calibration.load(calibrated).values["delay"]
    assert later_s.mean() == pytest.approx(shift_s, abs=0.003)


def plain_mjcf_motion(virtual_motion, limit_nm=3.35):
    spec = mujoco.MjSpec.from_file(str(MJCF_PATH))
    spec.option.disableflags |= mujoco.mjtDisableBit.mjDSBL_CONTACT
    for joint, actuator in zip(spec.joints, spec.actuators, strict=True):
        actuator.set_to_position(kp=20, kv=0)
        actuator.delay, actuator.nsample, actuator.interp = 0.024, 16, 1
        actuator.forcerange = -limit_nm, limit_nm
        joint.damping[0], joint.frictionloss, joint.armature = 0.9, 0.2, 0.035
        joint.solimp_friction[:2], joint.solref_friction[0] = 0.9999, 0.004
    motion = virtual_motion.mapped(
        JointFrames(np.ones(6), np.array([0, 0, 0, 0, 0, 0.8])).arm_to_model
    )
    angles_rad = np.round(replay_mjcf(spec.compile(), motion) / RAD_PER_TICK) * RAD_PER_TICK
    return replace(motion, readings=angles_rad)


def test_saturation_is_fitted_rather_than_taken_for_contact(virtual_motion, save_log):
    result = fit(save_log(plain_mjcf_motion(virtual_motion, limit_nm=1.4)))
    assert result.drop_in["torque_limit"][1:3] == pytest.approx(1.4, rel=0.2)
    assert sum(each.end_s - each.start_s for each in result.exclusions) < 2


def test_a_frozen_joint_and_glitches_do_not_spoil_the_others(virtual_motion, save_log):
    readings = virtual_motion.readings.copy()
    readings[:, 4], readings[[700, 701, 2000], 1] = 0.1, 3.0
    result = fit(save_log(replace(virtual_motion, readings=readings)))
    dropped, astray = result.recordings[0].notes
    assert dropped.endswith("3.")
    assert astray.endswith("wrist_roll.")
    assert errors_deg(result.scores, "full")["arm"] < 0.15
    assert not any(interval.identified[4:5].any() for interval in result.intervals.values())
    assert result.spec.joint("shoulder_lift").range[1] < 2


def test_a_log_in_which_only_one_joint_moves_can_be_fitted(virtual_motion, save_log):
    only_roll = np.eye(6)[4]
    result = fit(
        save_log(
            virtual_motion.between(0, 40).mapped(JointFrames(only_roll, np.zeros(6)).arm_to_model)
        )
    )
    assert result.signs.identified == [False] * 6
    assert errors_deg(result.scores, "full")["wrist_roll"] < 0.2


def test_a_plain_mjcf_is_recovered_by_the_drop_in(virtual_motion, save_log):
    result = fit(save_log(plain_mjcf_motion(virtual_motion)))
    assert errors_deg(result.scores, "drop_in")["arm"] < 0.1
    assert errors_deg(result.scores, "full")["arm"] < 0.15
    assert result.drop_in["stiffness"][1:3] == pytest.approx(20, rel=0.15)
    assert result.drop_in["friction"][1:3] == pytest.approx(0.2, rel=0.2)


@pytest.mark.parametrize("joint", ["shoulder_lift", "elbow_flex"])
def test_a_reversed_joint_is_found(virtual_motion, save_log, joint):
    signs = np.where(np.array(JOINTS) == joint, -1.0, 1.0)
    result = fit(save_log(virtual_motion.mapped(JointFrames(signs, np.zeros(6)).arm_to_model)))
    assert result.signs.values.tolist() == signs.tolist()
    assert result.signs.identified[JOINTS.index(joint)]
    assert errors_deg(result.scores, "drop_in")["arm"] < 0.3


def test_commands_in_another_scale_are_modelled(virtual_motion, save_log):
    scales = np.array([0.9, 1, 1.05, 1, 1, 1])
    result = fit(save_log(replace(virtual_motion, commands=virtual_motion.commands / scales)))
    assert result.calibration.values["goal_scale"] == pytest.approx(scales, abs=0.01)
    assert errors_deg(result.scores, "drop_in")["arm"] < 0.3


def test_a_blocked_joint_and_dropped_samples_are_left_out(virtual_motion, save_log):
    time_s, readings = virtual_motion.time_s, virtual_motion.readings.copy()
    # An obstacle cuts off the elbow's highest swings.
    stop_rad = np.quantile(readings[:, 2], 0.99) - 0.2
    blocked_s = time_s[readings[:, 2] > stop_rad + 0.15]
    readings[:, 2] = readings[:, 2].clip(max=stop_rad)
    kept = np.abs(time_s - 30) > 0.25
    commands = virtual_motion.commands_at(time_s[kept])
    result = fit(save_log(Motion(time_s[kept], commands, time_s[kept], readings[kept])))

    (gap,) = (each for each in result.exclusions if each.kind == "dropped samples")
    contacts = [each for each in result.exclusions if each is not gap]
    assert (gap.start_s, gap.end_s) == pytest.approx((29.75, 30.25), abs=0.02)
    assert {contact.joint for contact in contacts} == {"elbow_flex"}
    assert all(any(c.start_s < t < c.end_s for c in contacts) for t in blocked_s)
    assert errors_deg(result.scores, "full")["arm"] < 0.2


def test_the_result_does_not_depend_on_the_number_of_threads(virtual_motion, save_log):
    log = save_log(virtual_motion.between(0, 40))
    one, three = (fit(log, threads=threads) for threads in (1, 3))
    assert one.spec.to_xml() == three.spec.to_xml()
    for name, value in one.calibration.values.items():
        assert np.array_equal(value, three.calibration.values[name])
