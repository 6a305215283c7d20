import mujoco
import numpy as np
import pytest

from sim2real_calib.arm.so101 import ELBOW, ROLL
from sim2real_calib.arm.sts3215 import RAD_PER_TICK
from sim2real_calib.arm.virtual.motor import truth


def push(arm, joint, torque_nm):
    """Lean on a link for half a second, and return its angle."""
    arm.data.qfrc_applied[joint] = torque_nm
    arm.advance_to(arm.time_s + 0.5)
    return arm.model_rad[joint]


def test_a_limp_arm_stays_in_its_rest_pose(arm):
    arm.advance_to(5.0)
    assert arm.model_rad == pytest.approx(arm.hidden.rest_model_rad, abs=0.01)


def test_a_limp_arm_falls_from_a_raised_pose(raised_arm):
    arm = raised_arm()
    height_m = arm.data.site("gripperframe").xpos[2]
    arm.power_cycle()
    arm.advance_to(3.0)
    assert arm.data.site("gripperframe").xpos[2] < height_m - 0.1


def test_friction_sticks_below_its_limit_and_slips_above(raised_arm):
    arm = raised_arm(joint_values={"friction_nm": 0.2, "load_friction": 0})
    arm.put(ROLL, "Torque_Enable", 0)
    stuck_rad = push(arm, ROLL, 0.18)
    arm.advance_to(arm.time_s + 10)
    assert arm.model_rad[ROLL] == pytest.approx(stuck_rad, abs=RAD_PER_TICK / 2)
    assert push(arm, ROLL, 0.22) > stuck_rad + 0.03


@pytest.mark.parametrize("backlash_rad", [0, 0.02])
def test_the_encoder_sees_the_backlash(raised_arm, backlash_rad):
    arm = raised_arm(joint_values={"backlash_rad": backlash_rad})
    arm.jam(ROLL)
    ticks = []
    for torque_nm in -0.05, 0.05:
        push(arm, ROLL, torque_nm)
        ticks.append(arm.get(ROLL, "Present_Position"))
    assert ticks[1] - ticks[0] == pytest.approx(backlash_rad / RAD_PER_TICK, abs=1)


@pytest.mark.parametrize("supply_v", [5, 12])
def test_the_stated_stiffness_is_the_one_that_a_push_meets(raised_arm, supply_v):
    arm = raised_arm(supply_v=supply_v, joint_values={"friction_nm": 0.02, "load_friction": 0})
    near_rad, far_rad = push(arm, ROLL, 0.3), push(arm, ROLL, 1.3)
    stiffness_nm_rad = truth(arm.hidden)["wrist_roll"].stiffness_nm_rad
    assert 1 / (far_rad - near_rad) == pytest.approx(stiffness_nm_rad, rel=0.05)


@pytest.mark.parametrize("sign", [1, -1])
def test_readings_map_to_the_model_by_sign_and_offset(raised_arm, sign):
    arm = raised_arm("elbow_flex", {"sign": sign, "offset_rad": 0.1})
    arm.put(ELBOW, "Goal_Position", arm.calibration.to_ticks(np.full(6, 0.4))[ELBOW].item())
    arm.advance_to(2.0)
    ticks = np.array([arm.get(servo, "Present_Position") for servo in range(6)])
    reported_rad = arm.calibration.to_rad(ticks)[ELBOW]
    assert reported_rad == pytest.approx(0.4, abs=0.1)
    assert arm.model_rad[ELBOW] == pytest.approx(sign * reported_rad + 0.1, abs=RAD_PER_TICK)


def test_the_payload_hangs_at_the_tool_tip(raised_arm):
    bare, loaded = raised_arm(), raised_arm(payload_kg=0.1)
    for arm in bare, loaded:
        arm.place(np.zeros(6))
        mujoco.mj_forward(arm.model, arm.data)
    lever_m = bare.data.site("gripperframe").xpos[0] - bare.data.xanchor[ELBOW, 0]
    extra_nm = loaded.data.qfrc_bias[ELBOW] - bare.data.qfrc_bias[ELBOW]
    assert abs(extra_nm) == pytest.approx(0.1 * 9.81 * lever_m, rel=1e-3)
