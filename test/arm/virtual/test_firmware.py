import numpy as np
import pytest

from sim2real_calib.arm.so101 import ROLL
from sim2real_calib.arm.sts3215 import RAD_PER_TICK, Alarm


def step_response(arm, ticks, duration_ms):
    """Return the roll's travel and its Present_Load, indexed by milliseconds since the goal."""
    start_s, start = arm.time_s, arm.get(ROLL, "Present_Position")
    arm.put(ROLL, "Goal_Position", start + ticks)
    rows = []
    for ms in range(duration_ms + 1):
        arm.advance_to(start_s + ms / 1000)
        rows.append((arm.get(ROLL, "Present_Position") - start, arm.get(ROLL, "Present_Load")))
    return np.array(rows).T


def test_duty_follows_the_published_bench_step(raised_arm):
    arm = raised_arm(p_gain=32, d_gain=0)
    arm.jam(ROLL)  # The bench's shaft had moved by one tick at most.
    _, load = step_response(arm, 1024, 55)
    duty = -load[[14, 28, 41, 55]]
    # Within one tick of error, which is worth 8‰, of both the published law and the measurement.
    assert duty == pytest.approx([24, 80, 176, 312], abs=8)
    assert duty == pytest.approx([32, 96, 184, 312], abs=8)


@pytest.mark.parametrize(("register", "rad_s2"), [(254, 39), (50, 7.7)])
def test_the_profile_accelerates_as_measured(raised_arm, register, rad_s2):
    arm = raised_arm(p_gain=4, d_gain=0, acceleration=register)
    arm.jam(ROLL)
    _, load = step_response(arm, 1024, 120)
    target_ticks = -load[120] - 16 + 1  # At P=4, duty is the error plus start-up less dead zone.
    assert 2 * target_ticks * RAD_PER_TICK / 0.12**2 == pytest.approx(rad_s2, rel=0.03)


def test_a_delay_shifts_the_response_by_whole_milliseconds(raised_arm):
    _, prompt = step_response(raised_arm(d_gain=0), 300, 100)
    _, late = step_response(raised_arm(d_gain=0, joint_values={"delay_s": 0.013}), 300, 113)
    assert prompt.any()
    assert late[13:].tolist() == prompt.tolist()


def test_turning_the_torque_on_holds_the_pose(arm):
    before_rad = arm.model_rad
    for servo in range(6):
        arm.put(servo, "Torque_Enable", 1)
    arm.advance_to(1.0)
    assert arm.model_rad == pytest.approx(before_rad, abs=RAD_PER_TICK)


def test_goals_are_clamped_to_the_position_limits(raised_arm):
    arm = raised_arm()
    arm.put(ROLL, "Max_Position_Limit", 2300)
    arm.put(ROLL, "Goal_Position", 3000)
    arm.advance_to(2.0)
    assert arm.get(ROLL, "Present_Position") == pytest.approx(2300, abs=15)


def test_a_stall_trips_the_overload_after_two_seconds(raised_arm):
    arm = raised_arm(supply_v=5)
    arm.jam(ROLL)
    _, load = step_response(arm, 1000, 2500)
    assert (load[2000], load[2500]) == (-1000, -200)
    assert arm.get(ROLL, "Status") == Alarm.OVERLOAD


def test_heat_cuts_the_drive_until_five_degrees_below_the_limit(raised_arm):
    arm = raised_arm()
    arm.jam(ROLL)
    step_response(arm, 100, 200)
    for celsius, drives in (69, True), (72, False), (67, False), (63, True):
        arm.drives["temperature_c"][ROLL] = celsius
        arm.advance_to(arm.time_s + 0.1)
        assert (arm.get(ROLL, "Present_Load") != 0) == drives


@pytest.mark.parametrize(("lock", "stored_gain"), [(1, 16), (0, 99)])
def test_eeprom_writes_act_at_once_but_last_only_if_unlocked(raised_arm, lock, stored_gain):
    arm = raised_arm()
    arm.put(ROLL, "Lock", lock)
    arm.put(ROLL, "P_Coefficient", 99)
    assert (arm.get(ROLL, "P_Coefficient"), arm.eeprom_writes) == (99, 1)
    arm.power_cycle()
    assert arm.get(ROLL, "P_Coefficient") == stored_gain
    assert (arm.get(ROLL, "Lock"), arm.get(ROLL, "Torque_Enable")) == (1, 0)
