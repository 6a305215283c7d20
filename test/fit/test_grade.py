import json

import numpy as np
import pytest

from sim2real_calib.arm.robot import Joint, Robot
from sim2real_calib.arm.so101 import JOINTS
from sim2real_calib.errors import InputError
from sim2real_calib.estimation.parameters import Space
from sim2real_calib.fit.grade import grade, grade_recordings
from sim2real_calib.logs.read import read_log
from sim2real_calib.logs.recording import Motion
from sim2real_calib.model.priors import SERVO_PARAMETERS

OWN_HZ = np.array([0.31, 0.43, 0.59, 0.71, 0.83, 0.97])


def waves(amplitudes_rad, hz=OWN_HZ, duration_s=20, rate_hz=50):
    """Sines that the arm follows 50 ms late."""
    time_s = np.arange(0, duration_s, 1 / rate_hz)
    commands, readings = (
        np.multiply(amplitudes_rad, np.sin(2 * np.pi * np.outer(time_s - lag_s, hz)))
        for lag_s in (0, 0.05)
    )
    return Motion(time_s, commands, time_s, readings)


def says(result, *words):
    return any(all(word in sentence for word in words) for sentence in result.advice)


def test_the_default_plan_lacks_nothing(virtual_bag):
    result = grade_recordings([read_log(virtual_bag)])
    assert result.advice == ()
    assert result.conditioning["speeds"] < 10
    assert (result.information["offset"].bits[1:4] > 2).all()


def test_the_forecast_is_near_the_fits_own_uncertainty(virtual_bag, calibrated):
    forecast = grade_recordings([read_log(virtual_bag)]).information["offset"].deviation
    ratios = np.load(calibrated / "posterior.npz")["offset"].std(axis=0)[1:4] / forecast[1:4]
    assert ((ratios > 1 / 4) & (ratios < 4)).all()


def test_standing_still_tells_nothing_however_long():
    result = grade([waves(0, duration_s=300)])
    assert result.information["delay"].bits.max() < 0.1
    assert result.information["armature"].bits.max() < 0.1
    assert says(result, "Move all joints further")
    json.dumps(result.to_document(), allow_nan=False)


def test_joints_that_carry_no_weight_show_no_offsets():
    result = grade([waves([0.4, 0, 0, 0, 0.4, 0.4])])
    assert result.information["offset"].bits.max() < 1
    assert result.information["delay"].bits[0] > 1
    assert says(result, "Move shoulder_lift, elbow_flex and wrist_flex further")
    assert says(result, "Sweep", "offset of shoulder_lift, elbow_flex and wrist_flex")


def test_joints_in_step_spoil_the_conditioning():
    apart, in_step = grade([waves(0.3)]), grade([waves(0.3, [0.5, 0.5, *OWN_HZ[2:]])])
    assert apart.conditioning["commands"] == pytest.approx(1, abs=0.5)
    assert min(in_step.conditioning.values()) > 1000
    assert says(in_step, "Give shoulder_pan and shoulder_lift separate frequencies")
    assert not says(apart, "separate frequencies")


def test_a_blocked_joint_is_saturated_while_its_goal_is_far_off():
    values = Space(SERVO_PARAMETERS).medians
    motion = waves([2 * values["torque_limit"][0] / values["stiffness"][0], 0, 0, 0, 0, 0])
    motion.readings[:] = 0
    result = grade([motion])
    # A sine spends two thirds of its time beyond half its amplitude.
    assert result.saturated_share == pytest.approx([2 / 3, 0, 0, 0, 0, 0], abs=0.03)
    assert says(result, "Move shoulder_pan more gently")


def test_a_softer_servo_has_a_wider_dead_band():
    values = Space(SERVO_PARAMETERS).medians
    soft = values | {"stiffness": values["stiffness"] / 5}
    assert not says(grade([waves(0.15)], values), "further")
    assert says(grade([waves(0.15)], soft), "further")


def test_the_rate_of_a_log_hardly_matters():
    slow, fast = (grade([waves(0.3, rate_hz=rate_hz)]) for rate_hz in (50, 200))
    assert slow.information["offset"].bits == pytest.approx(fast.information["offset"].bits, abs=1)


def test_a_joint_without_readings_is_named_and_left_out():
    motion = waves([0.3] * 5 + [0])
    motion.readings[:, -1] = np.nan
    result = grade([motion])
    assert result.conditioning["commands"] < 2
    assert [sentence for sentence in result.advice if JOINTS[-1] in sentence] == [
        "There are no readings of gripper."
    ]


@pytest.mark.parametrize("gravity_loaded", [True, False])
def test_advice_for_one_servo_names_only_that_servo(gravity_loaded, tmp_path):
    axis = "0 1 0" if gravity_loaded else "0 0 1"
    (path := tmp_path / "rig.xml").write_text(
        f"""<mujoco><worldbody><body>
        <joint name="hinge" axis="{axis}"/><geom pos="0.1 0 0" size="0.02"/><site name="tip"/>
        </body></worldbody><actuator><position joint="hinge" kp="17"/></actuator></mujoco>"""
    )
    robot = Robot("Rig", (Joint("hinge", gravity_loaded),), path, "tip")
    result = grade([waves(0.01, hz=[0.3])], robot=robot)
    assert says(result, "Move hinge further")
    assert says(result, "Sweep", "the offset of hinge") == gravity_loaded
    assert says(result, "Sweep") == gravity_loaded
    assert not any(says(result, word) for word in ("lift", "elbow", "wrist", "Add"))


def test_a_moment_of_motion_is_refused():
    with pytest.raises(InputError, match="nothing to grade"):
        grade([waves(0.3, duration_s=0.5)])
